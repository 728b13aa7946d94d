import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from langgraph_sdk import get_client

from support.launching import AgentdockServer

PROJECT = Path(__file__).with_name("project")


class Gates:
    """The test's side of `hold` in project/held.py."""

    def __init__(self, folder):
        self.folder = folder

    def entries(self, word):
        """The id of the process, for each time that the gate was reached."""
        path = self.folder / f"{word}.entered"
        return [int(line) for line in path.read_text().split()] if path.exists() else []

    async def reached(self, word):
        async with asyncio.timeout(120):
            while not self.entries(word):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        return self.entries(word)[0]

    def open(self, word="all"):
        (self.folder / f"{word}.open").touch()


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path)


@pytest.fixture
async def launch(gates):
    """Starts `agentdock-server` on the project, with an SDK `client`. List a database's fixture first."""

    async def launch(*arguments, **environment):
        server = AgentdockServer(PROJECT, *arguments, GATES=gates.folder, **environment)
        stack.callback(server.close)
        await asyncio.to_thread(server.start)
        server.client = await stack.enter_async_context(get_client(url=server.url, api_key=None))
        return server

    async with AsyncExitStack() as stack:
        yield launch
