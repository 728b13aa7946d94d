"""A process that is alive but late: its event loop is blocked, or its database is out of reach."""

import asyncio
import signal
import time

import pytest

from agentdock import AgentDock, RunOrphanedError, tool
from agentdock_models import ScriptedModel
from support.agents import call, codes
from support.databases import Proxy
from support.databases.servers import HOST

from .deployment import SHORT, until
from .replicas import Replica
from .shop import Ledger, answer

TTL = 2


class BlockingLedger(Ledger):
    async def released(self):
        while not (self.folder / "released").exists():
            time.sleep(0.02)  # noqa: ASYNC251


@pytest.fixture
async def blocked(site):
    """A replica whose run "b" blocks the loop in a tool, while its run "a" waits for the model."""
    ledger = BlockingLedger(site.ledger.folder)
    replica = await Replica.start(site.database.url, site.provider.base_url, ledger, lease_ttl=TTL)
    runs = [replica.stream("o1 ponder", session_id="a", run_id="a")]
    await until(lambda: any(event.type == "message.part.delta" for event in replica.seen))
    runs.append(replica.run("o2 ship", session_id="b", run_id="b"))
    await site.effect("o2", "ship")
    yield replica, runs
    await replica.kill()


async def test_a_blocked_process_keeps_its_runs_and_they_are_only_late(site, blocked):
    await site.store.acquire("clock", "unrenewed", TTL * 1.2)

    async def lapsed():
        return await site.store.get("clock", "unrenewed") is None

    await until(lapsed)
    assert [await site.status(run_id) for run_id in "ab"] == ["running", "running"]

    site.ledger.release()
    site.provider.release()
    first, second = await asyncio.gather(*blocked[1])
    assert (first.status, second.status, second.text) == ("completed", "completed", answer("o2"))


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_a_blocked_process_that_is_then_frozen_loses_its_runs(site, blocked):
    blocked[0].send_signal(signal.SIGSTOP)
    await site.orphaned("a")
    await site.orphaned("b")


@pytest.mark.parametrize("database", ["postgres", "mongodb", "redis"], indirect=True)
async def test_a_run_goes_on_after_a_network_gap_longer_than_its_lease(site, unused_tcp_port):
    async with Proxy(site.database) as proxy:
        agent = site.local(proxy.open(), lease_ttl=SHORT)
        running = asyncio.create_task(agent.run("o1 ship", session_id="r", run_id="r"))
        await site.effect("o1", "ship")
        proxy.point_at(f"//{HOST}:{unused_tcp_port}")
        await proxy.drop_connections()
        await site.orphaned("r")
        site.ledger.release()
        proxy.point_at(site.database.url)

        assert (await running).text == answer("o1")


@pytest.mark.parametrize("waiting_in", ["tool", "authorize"])
async def test_a_blocked_loop_does_not_use_up_other_runs_time(sqlite, waiting_in, caplog):
    entered, unblocked = asyncio.Event(), asyncio.Event()

    async def wait_in(place):
        if place == waiting_in:
            entered.set()
            await unblocked.wait()
        return True

    async def authorize(call, context):
        return await wait_in("authorize")

    @tool(authorize=authorize)
    async def lookup() -> bool:
        """Look something up."""
        return await wait_in("tool")

    checkpoint = sqlite.open(outage_timeout=1.5)
    model = ScriptedModel([call("lookup", {}), "Done."])
    async with AgentDock(model, tools=[lookup], checkpoint=checkpoint, lease_ttl=1) as agent:
        running = asyncio.create_task(
            agent.run("Go", session_id="s", tool_timeout=1.5, authorization_timeout=1.5)
        )
        await entered.wait()
        reading = asyncio.create_task(checkpoint.store.get("c", "k"))
        await asyncio.sleep(0)
        time.sleep(1.6)  # noqa: ASYNC251
        assert await reading is None
        unblocked.set()

        assert codes(await running) == []
    assert "time.sleep(1.6)" in caplog.text


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
async def test_a_gap_before_a_new_sessions_first_write_is_not_called_a_takeover(site, unused_tcp_port):
    async with Proxy(site.database) as proxy:
        agent = site.local(proxy.open(), lease_ttl=SHORT)
        await agent.initialize()
        trap = proxy.trap("WITH head AS")
        running = asyncio.create_task(agent.run("o1", session_id="s"))
        assert await trap.catches(running)
        proxy.point_at(f"//{HOST}:{unused_tcp_port}")
        await proxy.drop_connections()
        table = f"{site.database.name}.agentdock_documents"
        await until(lambda: not site.database.execute(f"SELECT 1 FROM {table} WHERE leased_until > now()"))
        proxy.point_at(site.database.url)

        with pytest.raises(RunOrphanedError, match="before its first write"):
            await running
