import os

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """The agents' home folder: a new one for each test, with none of the developer's settings."""
    for name in [name for name in os.environ if name.startswith("AGENT_SDK_")]:
        monkeypatch.delenv(name)
    for name in ("OPENROUTER_API_KEY", "OPENAI_API_KEY", "OLLAMA_ENABLED"):
        monkeypatch.delenv(name, raising=False)
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("AGENT_SDK_HOME", str(folder))
    return folder
