"""Settings and fixtures for every test in the workspace."""

import signal

from hypothesis import settings

pytest_plugins = [
    "support.agents",
    "support.databases",
    "support.offline",
    "support.projects",
    "support.provider",
    "support.serving",
    "support.receiver",
    "support.recordings",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A suite that is started in the background inherits an ignored SIGINT, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
