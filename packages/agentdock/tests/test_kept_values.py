import sqlite3
from contextlib import closing

import pytest

from agentdock import InvalidArgumentError, ToolContext, tool
from support.agents import call, codes


@tool
async def count(ctx: ToolContext) -> int:
    return await ctx.keep("count", lambda number: (number or 0) + 1)


async def test_a_value_takes_every_change_outlasts_a_restart_and_goes_with_its_session(dock, database):
    async def counts(calls, session_id="s"):
        agent = dock([[call("count")] * calls, "Done."], count, checkpoint=database.open())
        return sorted(each.output for each in (await agent.run("Go.", session_id=session_id)).tool_results)

    assert (await counts(4), await counts(1), await counts(1, "other")) == ([1, 2, 3, 4], [5], [1])
    await dock([], checkpoint=database.open()).delete_session("s")
    assert await counts(1) == [1]


async def test_nothing_is_left_of_a_sessions_values_or_its_childrens(dock, sqlite):
    child = dock([call("count"), "Done."], count).as_tool(name="child", description="Counts.")
    checkpoint = sqlite.open()
    calls = [call("count"), call("child", {"task": "Count."})]
    agent = dock([calls, "Done."], count, child, checkpoint=checkpoint)
    await agent.run("Go.", session_id="s")

    def kept():
        with closing(sqlite3.connect(sqlite.url.removeprefix("sqlite:///"))) as db:
            return "\n".join(db.iterdump()).count("'kept'")

    assert kept() >= 2
    await agent.delete_session("s")
    assert kept() == 0


async def test_a_value_is_small_and_needs_a_run(dock):
    @tool
    async def hoard(ctx: ToolContext) -> str:
        return await ctx.keep("hoard", lambda _: "x" * 2**20)

    result = await dock([call("hoard"), "Done."], hoard).run("Go.", session_id="s")
    assert codes(result) == ["tool_execution_failed"]
    with pytest.raises(InvalidArgumentError, match="inside a run"):
        await count(ToolContext(context=None))
