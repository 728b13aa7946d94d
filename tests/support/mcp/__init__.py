"""An MCP server in a process of its own, over stdio or HTTP, in the present protocol or the older one."""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

from agentdock.mcp import McpServer
from support.agents import until

PROGRAM = Path(__file__).with_name("program.py")
TOKEN = "token-5f1c9e"


class Remote:
    """The server's side: its process, and what it noted."""

    def __init__(self, kind, folder):
        self.kind, self.log, self.process = kind, folder / "server.log", None
        self.log.touch()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"

    def connect(self, **options):
        if "stdio" in self.kind:
            return McpServer.stdio(sys.executable, PROGRAM, self.log, self.kind, **options)
        return McpServer.http(self.url, **{"headers": {"Authorization": f"Bearer {TOKEN}"}, **options})

    def offer(self, tools):
        """From now on the server lists these, exactly as they are."""
        self.log.with_suffix(".tools").write_text(json.dumps(tools))

    def noted(self, event):
        notes = map(json.loads, self.log.read_text().splitlines())
        return [note for note in notes if note["event"] == event]

    async def start(self, token=TOKEN):
        """The client starts a stdio server itself."""
        if "stdio" not in self.kind:
            self.stop()
            env = {"TOKEN": token, "LEGACY": "1" if self.kind == "legacy-http" else ""}
            command = [sys.executable, PROGRAM, self.log, str(self.port)]
            self.process = await asyncio.to_thread(subprocess.Popen, command, env=env)
            await until(self._listens, 60)

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        self.stop()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
