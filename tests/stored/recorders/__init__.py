"""Small applications that leave data of every kind behind. They use only public names.

Each has `record(database)`, which gives the facts and what is local to the recording (see
`support.recordings.write`). Its `read` serves both the recorder and the tests.
"""

CENTURY = 100 * 365 * 86_400
"""Seconds, for what must not have expired when a test opens it."""
