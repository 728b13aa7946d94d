import os
import sys
import time

import pexpect
import pyte
import pytest


class Terminal:
    """The client in a pseudo-terminal, with the screen that a user would see."""

    def __init__(self, arguments, folder, rows, under, variables):
        environment = {**os.environ, "TERM": "xterm-256color", **variables}
        for name in ("COLUMNS", "LINES", "NO_COLOR"):
            environment.pop(name, None)
        program, *command = [*under, sys.executable, "-m", "agentdock_toolkit.cli", *arguments]
        self.process = pexpect.spawn(
            program, command, cwd=folder, env=environment, dimensions=(rows, 80), encoding="utf-8"
        )
        self.process.delaybeforesend = None
        self.screen = pyte.Screen(80, rows)
        self.screen.write_process_input = self.process.send
        self.raw = ""
        self._stream = pyte.Stream(self.screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text
            assert self._read() or condition(), self.text

    def see(self, text):
        self.until(lambda: text in self.text)

    def type(self, keys, *, at=">"):
        """Wait for a line that ends with `at`, and type there."""
        self.until(lambda: self.text.endswith(at))
        before = self.text
        self.process.send(keys)
        self.until(lambda: self.text != before or self.process.eof())

    def exit_code(self):
        self.until(self.process.eof)
        self.process.close()
        return self.process.exitstatus

    def _read(self):
        try:
            data = self.process.read_nonblocking(65536, timeout=0.05)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(data)
        return True


@pytest.fixture
def workspace(tmp_path, home, provider, monkeypatch):
    """The current folder, with the local provider as the model."""
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def terminal(workspace):
    """Starts the client with these arguments and environment variables, perhaps `under` another command."""
    started = []

    def start(*arguments, rows=70, under=(), **variables):
        started.append(Terminal(arguments, workspace, rows, under, variables))
        return started[-1]

    yield start
    for each in started:
        each.process.close(force=True)
