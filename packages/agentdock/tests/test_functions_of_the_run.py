import asyncio
import gc
import weakref

import pytest

from agentdock import (
    AgentDock,
    AgentDockError,
    InvalidArgumentError,
    MemoryCheckpoint,
    Middleware,
    ToolContext,
    tool,
)
from agentdock_models import ScriptedModel
from support.agents import approve, call, codes

REFUND = call("refund", {"order_id": "A17", "amount": 25})


async def test_each_tenant_has_its_own_model_tools_and_prompt(desk):
    lookup, refund, slow = desk.tools
    models = {"acme": ScriptedModel(["A."]), "globex": ScriptedModel([REFUND, "G."])}

    async def tools(run):
        return [refund] if run.session_namespace == "acme" else [lookup]

    defaults = {"system_prompt": lambda run: f"For {run.principal} of {run.session_namespace}."}
    async with AgentDock(lambda run: models[run.session_namespace], tools=tools, defaults=defaults) as agent:
        agent.register_tool(slow)
        runs = [agent.run("Hi.", session_id="s", session_namespace=name, principal="ann") for name in models]
        _, globex = await asyncio.gather(*runs)
        steps = await agent.get_run_steps(globex.run_id, session_namespace="globex")

    assert (codes(globex), desk.effects) == (["tool_unknown"], [])
    assert [each.name for each in models["acme"].requests[0].tools] == ["slow", "refund"]
    assert [(step.model, step.system_prompt, step.tools) for step in steps] == [
        ("scripted", "For ann of globex.", ["slow", "lookup"])
    ] * 2


async def test_another_process_asks_again_with_the_rights_of_the_moment(desk, sqlite):
    model, seen = ScriptedModel([REFUND, "Sorry."]), []

    def tools(run):
        seen.append((run.principal, run.metadata, run.usage.requests, run.model))
        return desk.tools if run.context == "support" else []

    def open_agent():
        defaults = {"system_prompt": lambda run: f"Role: {run.context}"}
        return AgentDock(lambda run: model, tools=tools, defaults=defaults, checkpoint=sqlite.open())

    async with open_agent() as first, open_agent() as second:
        waiting = await first.run("Go.", "support", session_id="s", principal="ann", metadata={"ticket": 7})
        result = await second.resume(waiting.run_id, approve(waiting), "guest", session_id="s")
        assert (await second.get_run(waiting.run_id)).metadata == {"ticket": 7}

    assert seen == [("ann", {"ticket": 7}, 0, model), ("ann", {"ticket": 7}, 1, model)]
    assert (codes(result), desk.effects) == (["tool_unknown"], [])
    assert [request.system_prompt for request in model.requests] == ["Role: support", "Role: guest"]


async def test_a_prompt_function_of_one_run_is_stored_as_its_text(dock, desk):
    agent = dock(model := ScriptedModel([REFUND, "Done."]), *desk.tools, defaults={"system_prompt": "Other."})
    waiting = await agent.run("Go.", session_id="s", system_prompt=lambda run: f"For {run.session_id}.")
    await agent.resume(waiting.run_id, approve(waiting), session_id="s")
    assert model.requests[1].system_prompt == "For s."


async def hang(run):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "fault", [lambda run: {}["sk-secret"], lambda run: 7, hang, lambda run: next(iter(()))]
)
@pytest.mark.parametrize("part", ["model", "tools", "system prompt"])
async def test_a_function_that_fails_stores_nothing_and_uses_no_approval(desk, part, fault):
    working = {"model": ScriptedModel([REFUND, "Done."]), "tools": desk.tools, "system prompt": "Hi."}

    def choose(name):
        return lambda run: fault(run) if name == part and run.context == "break" else working[name]

    defaults = {"system_prompt": choose("system prompt")}
    broken = {"context": "break", "session_id": "s", "middleware_timeout": 0.3 if fault is hang else 60}
    async with AgentDock(choose("model"), tools=choose("tools"), defaults=defaults) as agent:
        with pytest.raises(AgentDockError, match="The function for the run's") as caught:
            await agent.run("Go.", **broken)
        assert ("sk-secret" in str(caught.value), await agent.get_session("s")) == (False, None)

        waiting = await agent.run("Go.", session_id="s")
        with pytest.raises(AgentDockError, match="The function for the run's"):
            await agent.resume(waiting.run_id, approve(waiting), **broken)
        assert (await agent.resume(waiting.run_id, approve(waiting), session_id="s")).text == "Done."


async def test_a_model_made_for_a_run_isnt_kept_and_a_shared_one_is_closed():
    class Closing(ScriptedModel):
        closed = False

        async def close(self):
            self.closed = True

    shared, made = Closing(["Hi."]), weakref.WeakSet()

    def model(run):
        made.add(own := ScriptedModel(["Hi."]))
        return shared if run.session_id == "shared" else own

    async with AgentDock(model) as agent:
        for session_id in (*"abcdefgh", "shared"):
            await agent.run("Hi.", session_id=session_id)
        gc.collect()
        assert (len(made), shared.closed) == (0, False)
    assert shared.closed


async def test_metadata_reaches_middleware_tools_and_children_and_cant_be_changed(dock):
    seen = []

    class Meddle(Middleware):
        async def wrap_run(self, run, call_next):
            run.metadata["tags"].append("mine")
            await call_next()

    @tool
    def look(ctx: ToolContext) -> None:
        seen.append((ctx.principal, ctx.metadata))

    child = dock([call("look"), "Seen."], look).as_tool(name="child", description="")
    agent = dock([call("child", {"task": "Look."}), "Done."], child, middleware=[Meddle()])
    await agent.run("Go.", session_id="s", principal="ann", metadata={"tags": ["a"]})

    assert seen == [("ann", {"tags": ["a"]})]
    assert (await agent.list_runs()).items[0].metadata == {"tags": ["a"]}


@pytest.mark.parametrize("metadata", [["a"], {1: 2}, {"at": object()}, {"long": "x" * 20_000}])
async def test_metadata_is_a_small_json_object(dock, metadata):
    with pytest.raises(InvalidArgumentError, match="metadata"):
        await dock([]).run("Hi.", session_id="s", metadata=metadata)


async def test_each_tenants_window_decides_when_to_summarize():
    models = {size: ScriptedModel(lambda request: "Noted.", context_window=size) for size in (400, 100_000)}
    async with AgentDock(lambda run: models[run.context], context_management={"summarization": {}}) as agent:
        for size in [*models] * 6:
            await agent.run("Words. " * 50, size, session_id=str(size))
    assert [len(model.requests) > 6 for model in models.values()] == [True, False]


async def test_a_run_that_fails_before_its_first_append_leaves_no_metadata_that_deletion_would_miss(dock):
    bodies = []

    class Failing(MemoryCheckpoint):
        async def put(self, collection, key, content, **options):
            bodies.append(content.body)
            return await super().put(collection, key, content, **options)

        async def append(self, *arguments, **options):
            raise OSError("The disk is full.")

    with pytest.raises(AgentDockError):
        await dock([], checkpoint=Failing()).run(
            "Hi.", session_id="s", run_id="r81", metadata={"to": "ann@acme"}
        )

    assert [(b"r81" in body, b"ann@acme" in body) for body in bodies] == [(True, False)]
