"""Agent Protocol servers as real processes on loopback: ours, and the two that it is compared with."""

import os
import shutil
import signal
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

from .databases import MissingServerError, Server

TOOLS = Path(__file__).parents[2] / ".tools"
_QUIET = {
    "DO_NOT_TRACK": "1",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "NO_PROXY": "127.0.0.1",
}


class ProtocolServer(Server):
    """Serves a copy of the folder `project`, which has a langgraph.json."""

    program = "env"
    health = "/ok"

    def __init__(self, project, *options, **environment):
        command = self._binary()
        if not command.exists():
            raise MissingServerError(f"{command} is missing. `make peers` installs it.")
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self._project, self._options, self._environment = project, options, _QUIET | environment

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _prepare(self):
        shutil.copytree(self._project, self.folder, dirs_exist_ok=True)

    def _arguments(self):
        settings = [f"{name}={value}" for name, value in self._environment.items()]
        return [*settings, self._binary(), *self._options, "--host", "127.0.0.1", "--port", self.port]

    def _is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(self.url + self.health, timeout=5):
            return True

    def _binary(self):
        raise NotImplementedError


class AgentdockServer(ProtocolServer):
    health = "/ready"

    def pause(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def wake(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def _binary(self):
        # The benchmarks run in an environment of their own, which has no server.
        beside = Path(sys.executable).with_name("agentdock-server")
        return beside if beside.exists() else TOOLS.parent / ".venv/bin/agentdock-server"


class LangGraphDev(ProtocolServer):
    def __init__(self, project, *options, jobs=4, **environment):
        fixed = ("dev", "--no-browser", "--no-reload", "--n-jobs-per-worker", jobs)
        super().__init__(project, *fixed, *options, **environment)

    def _binary(self):
        return TOOLS / "langgraph-dev/bin/langgraph"


class Aegra(ProtocolServer):
    health = "/health"

    def __init__(self, project, *options, **environment):
        super().__init__(
            project, "aegra_api.main:app", *options, AEGRA_CONFIG="langgraph.json", **environment
        )

    def _binary(self):
        return TOOLS / "aegra/bin/uvicorn"
