"""A LangGraph graph's checkpoints, as releases stored them."""

from langgraph.types import Command

from support.agents import collect
from support.recordings import assert_whole

from .recorders.saver import RUN_ID, VALUES, read, shop, thread


async def test_a_thread_opens_whole_and_resumes_without_repeating_a_finished_task(stored):
    facts, effects = await stored.restore("saver"), []
    graph = shop(stored.open(), effects)
    assert_whole(await read(graph), facts["shown"])

    state = await graph.ainvoke(Command(resume="yes"), thread("order 1"))
    assert state == {"given": VALUES, "log": ["take", "pack", "ship"], "answers": ["yes"]}
    assert effects == ["ship"]


async def test_checkpoints_are_found_by_metadata_run_and_thread(stored):
    await stored.restore("saver")
    saver = shop(stored.open(), []).checkpointer

    async def threads(**options):
        found = await collect(saver.alist(None, **options))
        return {each.config["configurable"]["thread_id"] for each in found}

    assert (await threads(), await threads(filter={"user": "ann"})) == ({"order 1", "order 2"}, {"order 1"})
    await saver.adelete_for_runs([RUN_ID])
    assert await threads() == {"order 1"}
    await saver.adelete_thread("order 1")
    assert not await threads()
