import asyncio
import signal

import pytest

from agentdock import AgentClosedError, close_on_signal
from support.agents import call, worker_options


class Server:
    def __init__(self):
        self.received = []

    def handle(self, number, frame):
        self.received.append(number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_hands_runs_over_inside_the_block_and_still_reaches_the_server(
    dock, desk, sqlite, number, request
):
    server = Server()
    original = signal.signal(number, server.handle)
    request.addfinalizer(lambda: signal.signal(number, original))
    agent = dock([call("slow")], *desk.tools, checkpoint=sqlite.open(), **worker_options())
    async with close_on_signal(agent, grace_period=0) as stopping:
        run = await agent.stream("Go.", session_id="s")
        await desk.entered.wait()
        assert signal.getsignal(number).__self__ is server
        signal.raise_signal(number)
        with pytest.raises(AgentClosedError, match="another process"):
            await run.result()
        assert (stopping.is_set(), server.received) == (True, [number])
    assert signal.getsignal(number) == server.handle


async def test_off_the_main_thread_the_end_of_the_block_closes_the_agent(dock):
    agent = dock(["Done."])

    async def lifespan():
        async with close_on_signal(agent):
            return await agent.run("Go.", session_id="s")

    assert (await asyncio.to_thread(asyncio.run, lifespan())).text == "Done."
    with pytest.raises(AgentClosedError):
        await agent.get_session("s")
