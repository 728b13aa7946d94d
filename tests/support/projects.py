"""A project folder, and the `agentdock-server` command run on it as real processes."""

import asyncio
import json
import os
import signal
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from textwrap import dedent

import pytest

COMMAND = Path(sys.executable).with_name("agentdock-server")

GRAPH = """
    import asyncio, operator, os, pathlib
    from typing import Annotated
    from typing_extensions import TypedDict
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        log: Annotated[list, operator.add]

    def build(node):
        return StateGraph(State).add_node("node", node).add_edge(START, "node").compile()

    async def greet(state):
        return {"log": ["hello"]}

    async def hold(state):
        "Leaves the file <word>.entered, and waits for the file <word>."
        word = pathlib.Path(state["log"][-1])
        word.with_suffix(".entered").touch()
        while not word.exists():
            await asyncio.sleep(0.02)
        return {"log": [os.getpid()]}

    graph, held = build(greet), build(hold)
"""


class Command:
    """One process. `client` is an SDK client of it, once it serves."""

    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def errors(self):
        return self._log.read_text()

    async def greeting(self):
        """The line that says that it has started."""
        line = (await asyncio.wait_for(self.process.stdout.readline(), 120)).decode().strip()
        assert line, self.errors
        self.url = line.partition(" at ")[2]
        return line

    async def stop(self):
        self.process.terminate()
        return await asyncio.wait_for(self.process.wait(), 120)


class Project:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._count = folder, stack, 0
        self.write("agent.py", GRAPH)
        self.configure()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else dedent(text).encode())

    def configure(self, **keys):
        graphs = {"agent": "./agent.py:graph", "held": "./agent.py:held"}
        self.write("langgraph.json", json.dumps({"dependencies": ["."], "graphs": graphs, **keys}))

    async def spawn(self, *arguments, env=(), cwd=None):
        self._count += 1
        log = self.folder.parent / f"{self._count}.log"
        with log.open("w") as errors:
            process = await asyncio.create_subprocess_exec(
                COMMAND,
                *arguments,
                cwd=cwd or self.folder,
                env={**os.environ, **dict(env)},
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        self._stack.push_async_callback(_end, process)
        return Command(process, log)

    async def serve(self, *arguments, **options):
        from langgraph_sdk import get_client

        command = await self.spawn(*arguments, *([] if "--port" in arguments else ["--port", "0"]), **options)
        await command.greeting()
        command.connect = lambda **options: self._closing(
            get_client(url=command.url, api_key=None, **options)
        )
        command.client = command.connect()
        return command

    async def refusal(self, *arguments):
        """What the command says as it fails."""
        command = await self.spawn(*arguments)
        assert await asyncio.wait_for(command.process.wait(), 120) != 0
        return command.errors

    def _closing(self, client):
        self._stack.push_async_callback(client.aclose)
        return client


async def _end(process):
    # Its own group, which holds the child that `dev` serves from.
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    await process.wait()


@pytest.fixture
async def project(tmp_path):
    """List a database's fixture before this one, so that the processes end first."""
    async with AsyncExitStack() as stack:
        yield Project(tmp_path / "my project", stack)
