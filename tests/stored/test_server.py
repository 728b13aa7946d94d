"""The Agent Protocol server's records, as releases stored them with and without an authenticated user."""

import json

import pytest

from support.recordings import assert_whole
from support.serving import until

from .recorders.server import THREADS, read, served

pytestmark = pytest.mark.parametrize("user", [None, "ann"])


@pytest.fixture
async def facts(stored, user, receiver):
    return await stored.restore("server-with-auth" if user else "server", webhook=receiver.url)


async def finished_log(client, name):
    """The thread's log, once it has runs and all have succeeded."""

    async def succeeded():
        return {run["status"] for run in await client.runs.list(THREADS[name])} == {"success"}

    await until(succeeded, timeout=30)
    return (await client.threads.get_state(THREADS[name]))["values"]["log"]


async def test_records_open_whole_and_what_waited_for_an_answer_takes_it(stored, facts, user):
    async with served(stored, user) as client:
        shown = await read(client)
        # An agent's checkpoint ids are now padded, and its first state has a parent. The old id still works.
        agent, recorded = shown["threads"]["agent"], facts["shown"]["threads"]["agent"]
        by_old_id = await client.threads.get_state(
            THREADS["agent"], checkpoint_id=recorded["state"]["checkpoint_id"]
        )
        assert by_old_id == agent["state"]
        for state in (agent["state"], *agent["history"]):
            state["checkpoint_id"] = state["checkpoint"]["checkpoint_id"] = state["checkpoint_id"].lstrip("0")
            state["parent_checkpoint"] = state["parent_checkpoint_id"] = None
        assert_whole(shown, facts["shown"])

        answered = await client.runs.wait(THREADS["asking"], "nested", command={"resume": "yes"})
        assert answered["log"][-2:] == ["one", "yes"]

        client.gate.open("cancel")
        continued = await client.runs.wait(THREADS["cancelled"], "gate")
        assert continued["log"] == ["cancel", "before", "after"]

        (interrupt,) = facts["shown"]["threads"]["agent"]["state"]["interrupts"]
        approval = {interrupt["id"]: {"decisions": [{"type": "approve"}]}}
        done = await client.runs.wait(THREADS["agent"], "support", command={"resume": approval})
        assert [each["content"] for each in done["messages"][-2:]] == ["Refunded.", "Done."]
        assert client.refunds == [("A17", user)]


async def test_pending_runs_a_due_cron_and_an_undelivered_webhook_go_on_unasked(
    stored, facts, user, receiver
):
    async with served(stored, user) as client:
        client.gate.open("first", "second")
        assert await finished_log(client, "held") == ["first", "before", "after", "second", "before", "after"]
        for name in ("delayed", "scheduled"):
            (told,) = await finished_log(client, name)
            assert (told["tone"], told.get("langgraph_auth_user", {}).get("identity")) == ("dry", user)
        ((_, body),) = await until(lambda: receiver.requests)

    del facts["undelivered"]["webhook_sent_at"]
    assert_whole(json.loads(body), facts["undelivered"])
