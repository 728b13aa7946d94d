import asyncio
import sys
from dataclasses import dataclass
from datetime import date, datetime, timedelta

import pytest

from agentdock import InvalidArgumentError, InvalidResumeError, ToolCall, ToolContext, tool
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_models import ScriptedModel
from agentdock_toolkit import create_agent
from agentdock_toolkit.advanced import HookNotWaitingError, define_hook, get_hook_registry
from support.agents import approve, call, until


@dataclass
class Purchase:
    amount: int


@dataclass
class Slot:
    day: date


def buying(**options):
    hook = define_hook(
        name="purchase", description="Approve it", payload=Purchase, **{"answer": bool} | options
    )

    @tool
    async def buy(amount: int, ctx: ToolContext) -> str:
        """Buy."""
        return repr(await hook.wait(ctx, Purchase(amount)))

    return buy


BUY = call("buy", {"amount": 5000})


def outputs(result):
    return [each.output for each in result.tool_results]


async def waiting(dock, *tools, first=BUY, **options):
    agent = dock([first, "Done."], *tools, **options)
    result = await agent.run("Go.", session_id="s", principal="ann")
    assert result.status == "waiting_for_approval"
    hooks = get_hook_registry(agent)
    return agent, hooks, await hooks.list()


async def test_a_hook_is_listed_and_its_typed_answer_reaches_the_tool(dock):
    _, hooks, [hook] = await waiting(dock, buying(answer=Slot))
    assert (hook.name, hook.description, hook.payload) == ("purchase", "Approve it", {"amount": 5000})
    assert (hook.answer_schema["required"], hook.principal, hook.expires_at) == (["day"], "ann", None)
    assert await hooks.list("another") == []
    result = await hooks.resume(hook.id, Slot(date(2027, 3, 1)), decided_by="bo")
    assert (result.text, outputs(result)) == ("Done.", ["Slot(day=datetime.date(2027, 3, 1))"])
    assert result.decisions[0].decided_by == "bo"
    assert await hooks.list() == []


async def test_an_answer_of_the_wrong_type_is_refused_and_the_hook_waits_as_before(dock):
    _, hooks, [hook] = await waiting(dock, buying(timeout="1h", default=False))
    for wrong in ("yes", 1, None, object()):
        with pytest.raises(InvalidArgumentError, match=r"valid boolean|no JSON form"):
            await hooks.resume(hook.id, wrong)
        assert await hooks.list() == [hook]
    assert outputs(await hooks.resume(hook.id, False)) == ["False"]


async def test_a_rejection_tells_the_model_why(dock):
    _, hooks, [hook] = await waiting(dock, buying())
    result = await hooks.reject(hook.id, "Too dear.")
    assert [error.message for error in result.tool_errors] == ["purchase was rejected. Too dear."]
    for gone in (hook.id, "nonsense", "no:such"):
        with pytest.raises(HookNotWaitingError):
            await hooks.resume(gone, True)


@pytest.mark.parametrize(
    "reason",
    [
        "The hook's time ran out.",
        "Another hook was answered, and this one still waits.",
        "The request expired before it was approved.",
    ],
)
async def test_a_rejection_is_one_whatever_its_reason_says(dock, reason):
    _, hooks, [hook] = await waiting(dock, buying(timeout="1h", default=True))
    result = await hooks.reject(hook.id, reason)
    assert [error.message for error in result.tool_errors] == [f"purchase was rejected. {reason}"]


async def test_a_process_whose_clock_is_ahead_fires_no_timeout_early(dock, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=1)

    _, hooks, listed = await waiting(dock, buying(timeout="1h", default=True))
    monkeypatch.setattr(sys.modules[type(hooks).__module__], "datetime", Tomorrow)
    await hooks.expire()
    assert await hooks.list() == listed


async def test_a_client_that_knows_nothing_of_hooks_can_answer(dock):
    agent = dock([BUY, "Done."], buying())
    result = await agent.run("Go.", session_id="s")
    result = await agent.resume(result.run_id, approve(result, input={"answer": "no"}), session_id="s")
    assert "wrong type" in result.approval_requests[0].warning
    assert outputs(await agent.resume(result.run_id, approve(result), session_id="s")) == ["True"]


async def test_of_many_answers_one_wins(dock, sqlite):
    buy = buying(answer=int)
    _, _, [hook] = await waiting(dock, buy, checkpoint=sqlite.open())
    registries = [get_hook_registry(dock(["Done."], buy, checkpoint=sqlite.open())) for _ in range(4)]
    answers = [hooks.resume(hook.id, answer) for answer, hooks in enumerate(registries)]
    outcomes = await asyncio.gather(*answers, return_exceptions=True)
    [(answer, won)] = [each for each in enumerate(outcomes) if not isinstance(each[1], HookNotWaitingError)]
    assert outputs(won) == [str(answer)]


ANSWERER = """
import asyncio, sys
from agentdock import AgentDock, ToolContext, tool
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_models import ScriptedModel
from agentdock_toolkit.advanced import define_hook, get_hook_registry

hook = define_hook(name="purchase", answer=bool)

@tool
async def buy(amount: int, ctx: ToolContext) -> str:
    return f"{await hook.wait(ctx, {'amount': amount})} for {ctx.context}"

async def main():
    checkpoint = SqliteCheckpoint(path=sys.argv[1])
    async with AgentDock(ScriptedModel(["Bought."]), tools=[buy], checkpoint=checkpoint) as agent:
        hooks = get_hook_registry(agent, context_for=lambda principal, namespace: principal)
        [waiting] = await hooks.list()
        await hooks.resume(waiting.id, True)

asyncio.run(main())
"""


async def test_another_process_answers_after_the_first_has_closed(dock, tmp_path):
    path = tmp_path / "agent.sqlite"
    agent, _, _ = await waiting(dock, buying(), checkpoint=SqliteCheckpoint(path=path))
    await agent.close()
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", ANSWERER, path)
    assert await process.wait() == 0
    *_, told, said = (await dock([], checkpoint=SqliteCheckpoint(path=path)).get_session("s")).messages
    assert (told.content[0].output, said.text) == ("True for ann", "Bought.")


async def finished(agent, hook):
    async def has_ended():
        return (await agent.get_run(hook.run_id)).status == "completed"

    await until(has_ended)
    return await agent.recover(hook.run_id, session_id="s")


async def test_an_open_registry_fires_a_timeout_with_its_default(dock):
    agent, _, [hook] = await waiting(dock, buying(answer=int, timeout="300ms", default=7))
    async with get_hook_registry(agent, poll_interval="1h"):
        result = await finished(agent, hook)
    assert outputs(result) == ["7"]
    assert result.decisions[0].decided_at >= hook.expires_at


async def test_a_timeout_that_fell_due_with_no_process_fires_once_at_the_next_start(dock, sqlite):
    buy = buying(timeout="50ms", default=False)
    agent, _, _ = await waiting(dock, buy, checkpoint=sqlite.open())
    await agent.close()
    await asyncio.sleep(0.06)
    registries = [get_hook_registry(dock(["Done."], buy, checkpoint=sqlite.open())) for _ in range(2)]
    first, second = await asyncio.gather(*[hooks.expire() for hooks in registries])
    assert [outputs(result) for result in first + second] == [["False"]]


async def test_nothing_fires_early(dock):
    _, hooks, listed = await waiting(dock, buying(timeout="1h", default=False))
    assert (await hooks.expire(), await hooks.list()) == ([], listed)


async def test_a_late_answer_is_refused_and_a_hook_with_no_default_fails_its_call(dock):
    agent, hooks, [hook] = await waiting(dock, buying(timeout="20ms"))
    await asyncio.sleep(0.03)
    with pytest.raises(HookNotWaitingError, match="ran out"):
        await hooks.resume(hook.id, True)
    assert (await finished(agent, hook)).tool_errors[0].message == "Nobody answered purchase in time."


async def test_hooks_of_parallel_calls_are_answered_one_by_one_or_at_once(dock):
    calls = [call("buy", {"amount": amount}) for amount in range(3)]
    agent, hooks, listed = await waiting(dock, buying(answer=str, timeout="1h"), first=calls)
    assert (await hooks.resume(listed[1].id, "b")).status == "waiting_for_approval"
    assert await hooks.list() == [listed[0], listed[2]]
    await asyncio.gather(hooks.resume(listed[0].id, "a"), hooks.resume(listed[2].id, "c"))
    assert outputs(await finished(agent, listed[0])) == ["'a'", "'b'", "'c'"]


async def test_a_tool_asks_several_questions_and_the_same_one_again(dock, sqlite):
    number, sure = define_hook(name="number", answer=int), define_hook(name="sure", answer=bool)

    @tool
    async def choose(ctx: ToolContext) -> int:
        while True:
            chosen = await number.wait(ctx, "Which?")
            if await sure.wait(ctx, chosen):
                return chosen

    await waiting(dock, choose, first=call("choose"), checkpoint=sqlite.open())
    for name, answer in [("number", 1), ("sure", False), ("number", 2), ("sure", True)]:
        hooks = get_hook_registry(dock(["Done."], choose, checkpoint=sqlite.open()))
        [hook] = await hooks.list(name)
        result = await hooks.resume(hook.id, answer)
    assert outputs(result) == [2]


async def test_an_answer_doesnt_carry_over_to_a_payload_that_changed(dock):
    hook, prices = define_hook(name="price", answer=bool), iter([10, 99])

    @tool
    async def pay(ctx: ToolContext) -> bool:
        return await hook.wait(ctx, next(prices))

    _, hooks, [asked] = await waiting(dock, pay, first=call("pay"))
    await hooks.resume(asked.id, True)
    assert [each.payload for each in await hooks.list()] == [99]


async def test_a_hook_never_decides_another_kind_of_request(dock):
    @tool
    def ask(ctx: ToolContext) -> bool:
        if not ctx.decisions:
            ctx.suspend(ToolCall(tool_call_id="q", name="confirm", input={}))
        return ctx.decisions[0].approved

    agent, hooks, [hook] = await waiting(dock, buying(), ask, first=[BUY, call("ask")])
    with pytest.raises(InvalidResumeError, match="not decided"):
        await hooks.resume(hook.id, False)
    other = approve(await agent.get_run(hook.run_id))[1]
    assert outputs(await hooks.resume(hook.id, False, others=[other])) == ["False", True]


async def test_a_child_agents_hook_is_answered_through_its_parent(dock):
    child = dock(
        lambda request: request.messages[-1].content[0].output if request.messages[1:] else BUY, buying()
    )
    buyer = child.as_tool(name="buyer", description="Buys.")
    _, hooks, [hook] = await waiting(dock, buyer, first=call("buyer", {"task": "Buy."}))
    with pytest.raises(InvalidArgumentError):
        await hooks.resume(hook.id, "yes")
    assert outputs(await hooks.resume(hook.id, True)) == ["True"]


async def test_the_toolkits_agent_has_hooks_too(tmp_path):
    model = ScriptedModel([BUY, "Done."])
    async with create_agent(name="bot", workspace_root=tmp_path, model=model, tools=[buying()]) as agent:
        await agent.run("Go.")
        hooks = get_hook_registry(agent)
        [hook] = await hooks.list()
        assert outputs(await hooks.resume(hook.id, True)) == ["True"]


async def test_the_toolkits_agent_fires_a_timeout_by_itself_with_the_context_built_again(toolkit_agent):
    hook = define_hook(name="purchase", answer=int, timeout="20ms", default=7)

    @tool
    async def buy(amount: int, ctx: ToolContext) -> list:
        return [await hook.wait(ctx, amount), ctx.context]

    agent = toolkit_agent([BUY, "Done."], tools=[buy], context_for=lambda principal, _: principal.title())
    waits = await agent.run("Go.", "Ann", principal="ann")

    async def has_ended():
        return await agent.open_run() is None

    await until(has_ended)
    assert outputs(await agent.recover(waits.run_id)) == [[7, "Ann"]]
    await agent.close()
    assert not [task for task in asyncio.all_tasks() if "_watch" in repr(task)]


async def test_after_a_restart_an_overdue_hook_gets_its_default_before_the_next_prompt(toolkit_agent):
    buy = buying(answer=int, timeout="50ms", default=7)
    async with toolkit_agent([BUY], tools=[buy], session_id="s") as first:
        waits = await first.run("Go.")
    await asyncio.sleep(0.06)
    async with toolkit_agent(session_id="s") as without_the_tool:
        await asyncio.sleep(0.05)
        assert (await without_the_tool.open_run()).status == "waiting_for_approval"

    agent = toolkit_agent(ScriptedModel(["Bought.", "Hello."], delay=0.02), tools=[buy], session_id="s")

    assert (await agent.run("Hi.")).text == "Hello."
    assert outputs(await agent.recover(waits.run_id)) == ["7"]


async def test_a_registry_sees_one_namespace(dock):
    agent = dock([BUY, "Done."], buying())
    await agent.run("Go.", session_id="s", session_namespace="acme")
    acme, other = (get_hook_registry(agent, session_namespace=name) for name in ("acme", "other"))
    [hook] = await acme.list()
    assert await other.list() == []
    with pytest.raises(HookNotWaitingError):
        await other.resume(hook.id, True)
    assert outputs(await acme.resume(hook.id, True)) == ["True"]


@pytest.mark.parametrize(
    "options",
    [
        {"name": ""},
        {"default": False},
        {"timeout": "0s"},
        {"timeout": "9000w"},
        {"timeout": "1m", "answer": int, "default": "many"},
        {"answer": asyncio.Event},
    ],
)
def test_a_wrong_definition_is_refused(options):
    with pytest.raises(InvalidArgumentError):
        define_hook(**{"name": "purchase"} | options)


async def test_a_payload_of_the_wrong_type_is_refused():
    with pytest.raises(InvalidArgumentError, match="amount"):
        await define_hook(name="purchase", payload=Purchase).wait(
            ToolContext(context=None), {"amount": "lots"}
        )


async def has_completed(agent, run, namespace=None):
    return (await agent.get_run(run.run_id, session_namespace=namespace)).status == "completed"


async def test_an_open_registry_fires_timeouts_in_every_namespace(dock):
    agent = dock(
        lambda request: "Done." if request.messages[1:] else BUY, buying(timeout="50ms", default=False)
    )
    runs = {name: await agent.run("Go.", session_id="s", session_namespace=name) for name in ("acme", "bolt")}
    async with get_hook_registry(agent):
        for name, run in runs.items():
            await until(lambda name=name, run=run: has_completed(agent, run, name))


async def test_a_registry_leaves_the_timeouts_of_another_agents_namespace_alone(dock, sqlite):
    buy = buying(timeout="1ms", default=False)
    acme, bolt = (
        dock([BUY, "Done."], buy, checkpoint=sqlite.open(), defaults={"session_namespace": name})
        for name in ("acme", "bolt")
    )
    await acme.run("Go.", session_id="s")
    for other in (bolt, dock([], checkpoint=sqlite.open())):
        assert await get_hook_registry(other).expire() == []
    assert len(await until(get_hook_registry(acme).expire)) == 1


async def test_an_agent_that_continues_its_runs_fires_one_timeout_and_leaves_the_other_as_it_was(dock):
    soon = define_hook(name="soon", answer=int, timeout="200ms", default=7)

    @tool
    async def hurry(ctx: ToolContext) -> list:
        return [await soon.wait(ctx, None), ctx.context]

    worker = {"name": "shop", "context_for": lambda principal, _: principal}
    agent = dock([[BUY, call("hurry")], "Done."], buying(timeout="1h"), hurry, **worker)
    run = await agent.run("Go.", session_id="s", principal="ann")
    hooks = get_hook_registry(agent)

    async def one_is_left():
        return len(listed := await hooks.list()) == 1 and listed

    [hook] = await until(one_is_left)
    assert hook.expires_at == run.approval_requests[0].expires_at
    assert outputs(await hooks.resume(hook.id, True)) == ["True", [7, "ann"]]
