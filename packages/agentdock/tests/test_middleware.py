import asyncio
from copy import deepcopy
from dataclasses import dataclass, replace

import pytest

from agentdock import (
    AgentDock,
    AgentDockError,
    ImagePart,
    InvalidArgumentError,
    Message,
    Middleware,
    ModelReply,
    RefusedError,
    TextPart,
    ToolCall,
    ToolContext,
    ToolError,
    Usage,
    tool,
)
from agentdock_contracts import reduce_agent_events
from agentdock_models import ModelError, ScriptedModel
from support.agents import approve, call, codes, collect

REFUND = call("refund", {"order_id": "A17", "amount": 25})
LOOKUP = call("lookup", {"order_id": "A17"})


def using(**methods):
    """A middleware whose methods are these functions."""
    return type("Custom", (Middleware,), {name: staticmethod(each) for name, each in methods.items()})()


def says(text):
    return ModelReply(content=[TextPart(text=text)])


def streamed(events):
    return "".join(event.part.text for event in events if event.type == "message.part.delta")


async def hang(*_):
    await asyncio.Event().wait()


async def explode(*_):
    raise KeyError("sk-secret")


async def leave(*_):
    raise SystemExit


async def return_an_object(*_):
    return object()


async def test_the_first_middleware_is_the_outermost(dock, desk):
    order = []

    @dataclass
    class Named(Middleware):
        name: str

        async def check_prompt(self, prompt, run):
            return [TextPart(text=f"{prompt[0].text} {self.name}")]

        async def around(self, kind, work):
            order.append(f"{self.name}>{kind}")
            value = await work
            order.append(f"{self.name}<{kind}")
            return value

        async def wrap_run(self, run, call_next):
            await self.around("run", call_next())

        async def wrap_model(self, request, run, call_next):
            return await self.around("model", call_next(request))

        async def wrap_tool(self, call, run, call_next):
            return await self.around("tool", call_next())

    agent = dock([LOOKUP, "Done."], *desk.tools, middleware=[Named("a"), Named("b")])
    result = await agent.run("Go", session_id="s")

    inside = [f"a>{kind} b>{kind} b<{kind} a<{kind}" for kind in ("model", "tool", "model")]
    assert " ".join(order) == f"a>run b>run {' '.join(inside)} b<run a<run"
    assert result.messages[0].text == "Go a b"


async def test_a_changed_request_is_sent_and_the_transcript_stays(dock):
    other = ScriptedModel(["Hello.", "Again."])

    async def wrap_model(request, run, call_next):
        note = Message(role="system", content=[TextPart(text=f"Plan: {run.context}")])
        return await call_next(request.replace(messages=[*request.messages, note], model=other))

    agent = dock([], middleware=[using(wrap_model=wrap_model)])
    for plan in ("gold", "silver"):
        await agent.run("Hi.", plan, session_id="s")

    assert [message.text for message in other.requests[1].messages] == [
        "Hi.",
        "Hello.",
        "Hi.",
        "Plan: silver",
    ]
    assert "Plan" not in (await agent.get_session("s")).model_dump_json()


async def test_an_answer_in_the_models_place_streams_and_costs_nothing(dock):
    async def wrap_model(request, run, call_next):
        return says("We open at nine.")

    agent = dock([], middleware=[using(wrap_model=wrap_model)])
    run = await agent.stream("When?", session_id="s", usage_limits={"max_cost": 1})

    assert streamed(await collect(run)) == "We open at nine."
    assert (await run.result()).usage == Usage()
    assert [step.model for step in await agent.get_run_steps(run.run_id)] == [None]


@pytest.mark.parametrize("stream", [True, False])
async def test_each_call_counts_once_and_only_the_returned_reply_stays(dock, stream):
    seen = []

    async def wrap_model(request, run, call_next):
        await call_next(request, stream=stream)
        seen.append(run.usage.output_tokens)
        return await call_next(request, stream=stream)

    replies = [["A draft.", Usage(output_tokens=3)], ["The answer.", Usage(output_tokens=5)]]
    agent = dock(replies, middleware=[using(wrap_model=wrap_model)])
    run = await agent.stream("Hi.", session_id="s")
    events, result = await collect(run), await run.result()

    assert ("draft" in streamed(events), seen) == (stream, [3])
    assert [message.text for message in reduce_agent_events(events).messages] == ["The answer."]
    assert (result.usage.requests, result.usage.output_tokens, result.steps_completed) == (2, 8, 1)
    assert await collect(agent.events(run.run_id, session_id="s")) == events


async def test_text_that_is_held_back_is_neither_streamed_nor_stored(dock, sqlite):
    async def outer(request, run, call_next):
        reply = await call_next(request, stream=False)
        return replace(reply, content=[TextPart(text=reply.content[0].text.replace("4242", "****"))])

    async def inner(request, run, call_next):
        return await call_next(request)

    middleware = [using(wrap_model=outer), using(wrap_model=inner)]
    run = await dock(["Card 4242."], middleware=middleware, checkpoint=sqlite.open()).stream(
        "?", session_id="s"
    )

    assert streamed(await collect(run)) == "Card ****."
    assert b"Card 4242" not in sqlite.dump()


async def test_a_middleware_may_fall_back_after_text_has_streamed(dock):
    async def wrap_model(request, run, call_next):
        try:
            return await call_next(request)
        except ModelError:
            return await call_next(request.replace(model=ScriptedModel(["Whole."])))

    run = await dock([["Half a ", ModelError("Down.")]], middleware=[using(wrap_model=wrap_model)]).stream(
        "Hi.", session_id="s"
    )
    assert [message.text for message in reduce_agent_events(await collect(run)).messages] == ["Whole."]
    assert (await run.result()).usage.requests == 2


async def test_calls_at_once_dont_mix_their_text(dock):
    async def wrap_model(request, run, call_next):
        models = [ScriptedModel([f"{word} " * 20]) for word in ("one", "two")]
        return (await asyncio.gather(*[call_next(request.replace(model=each)) for each in models]))[1]

    run = await dock([], middleware=[using(wrap_model=wrap_model)]).stream("Hi.", session_id="s")
    events = await collect(run)
    assert streamed(events) == "one " * 20 + "two " * 20
    assert [message.text for message in reduce_agent_events(events).messages] == ["two " * 20]


async def test_a_tool_that_wasnt_offered_cant_run_in_any_process(dock, desk, sqlite):
    async def wrap_model(request, run, call_next):
        return await call_next(
            request.replace(tools=[each for each in request.tools if each.name != "lookup"])
        )

    model = ScriptedModel([[REFUND, LOOKUP], "Done."])
    first = dock(model, *desk.tools, middleware=[using(wrap_model=wrap_model)], checkpoint=sqlite.open())
    waiting = await first.run("Go.", session_id="s")
    second = dock(model, *desk.tools, checkpoint=sqlite.open())
    result = await second.resume(waiting.run_id, approve(waiting), session_id="s")

    assert (codes(result), desk.effects) == (["tool_unknown"], [("refund", "A17", 25)])
    steps = await second.get_run_steps(waiting.run_id)
    assert [step.tools for step in steps] == [["refund", "slow"], ["lookup", "refund", "slow"]]


async def test_a_made_up_reply_gets_call_ids_of_its_own(dock, desk):
    async def wrap_model(request, run, call_next):
        if len(request.messages) > 3:
            return says("Done.")
        return ModelReply(content=[ToolCall(tool_call_id="same", name="lookup", input={"order_id": "A"})] * 2)

    result = await dock([], *desk.tools, middleware=[using(wrap_model=wrap_model)]).run("Go.", session_id="s")
    assert len({each.tool_call_id for each in result.tool_results}) == 4


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (explode, "Custom raised KeyError."),
        (leave, "Custom raised SystemExit."),
        (hang, "Custom took more than 0.05 s."),
        (return_an_object, "Custom returned"),
    ],
)
@pytest.mark.parametrize("method", ["wrap_model", "wrap_run"])
async def test_a_faulty_middleware_fails_the_run_and_the_session_goes_on(dock, method, fault, cause):
    async def once(*arguments):
        *request, run, call_next = arguments
        return await (fault() if run.context == "break" else call_next(*request))

    agent = dock(["Fine."], middleware=[Middleware(), using(**{method: once})])
    result = await agent.run("Hi.", "break", session_id="s", middleware_timeout=0.05)

    assert (result.error_code, cause in result.error) == ("middleware_failed", True)
    assert (await agent.run("Hi.", session_id="s")).text == "Fine."


@pytest.mark.parametrize("fault", [explode, hang, return_an_object])
async def test_a_faulty_check_of_a_prompt_stores_nothing(dock, fault):
    agent = dock([], middleware=[using(check_prompt=fault)])
    with pytest.raises(AgentDockError, match="The middleware Custom"):
        await agent.run("Hi.", session_id="s", middleware_timeout=0.05)
    assert await agent.get_session("s") is None


@pytest.mark.parametrize(
    "changes", [{"messages": ["Hi."]}, {"model": "gpt"}, {"tools": [tool(lambda: 1, name="foreign")]}]
)
async def test_a_wrong_request_is_refused(dock, changes):
    async def wrap_model(request, run, call_next):
        return await call_next(request.replace(**changes))

    result = await dock(["No."], middleware=[using(wrap_model=wrap_model)]).run("Hi.", session_id="s")
    assert result.error_code == "middleware_failed"


async def test_the_time_of_the_model_and_of_a_tool_isnt_the_middlewares(dock):
    async def passes(*arguments):
        *first, _, call_next = arguments
        return await call_next(*[each for each in first if not isinstance(each, ToolCall)])

    @tool
    async def wait() -> None:
        await asyncio.sleep(1.2)

    middleware = [using(wrap_run=passes, wrap_model=passes, wrap_tool=passes)]
    agent = dock(ScriptedModel([call("wait"), "Done."], delay=0.6), wait, middleware=middleware)
    result = await agent.run("Go.", session_id="s", middleware_timeout=0.5)
    assert (result.text, codes(result)) == ("Done.", [])


async def test_calling_on_for_ever_ends(dock):
    async def wrap_model(request, run, call_next):
        while True:
            await call_next(request, stream=False)

    agent = dock(lambda request: "Again.", middleware=[using(wrap_model=wrap_model)])
    assert (await agent.run("Hi.", session_id="a")).usage.requests == 100
    limited = await agent.run("Hi.", session_id="b", usage_limits={"max_requests": 3})
    assert (limited.error_code, limited.usage.requests) == ("agent_usage_limit", 3)


@pytest.mark.parametrize("method", ["wrap_run", "wrap_model", "wrap_tool"])
async def test_a_stop_reaches_a_middleware_that_waits(dock, desk, method):
    entered = asyncio.Event()

    async def wait(*_):
        entered.set()
        await hang()

    agent = dock([LOOKUP], *desk.tools, middleware=[using(**{method: wait})])
    run = await agent.stream("Go.", session_id="s")
    await entered.wait()
    assert (await agent.stop(run.run_id), (await run.result()).status) == (True, "cancelled")


async def test_a_middleware_that_gives_up_on_a_run_fails_it(dock, desk):
    async def wrap_run(run, call_next):
        task = asyncio.ensure_future(call_next())
        await desk.entered.wait()
        task.cancel()
        raise RefusedError("It took too long.")

    result = await dock([call("slow")], *desk.tools, middleware=[using(wrap_run=wrap_run)]).run(
        "Go.", session_id="s"
    )
    assert (result.status, result.error, codes(result)) == ("failed", "It took too long.", ["tool_cancelled"])


async def test_a_fault_after_the_end_doesnt_change_the_result(dock):
    async def wrap_run(run, call_next):
        await call_next()
        await explode()

    assert (
        await dock(["Done."], middleware=[using(wrap_run=wrap_run)]).run("Go.", session_id="s")
    ).text == "Done."


async def test_what_wrap_tool_returns_is_stored_streamed_and_shown(dock, sqlite):
    @dataclass
    class Card:
        number: str

    @tool(requires_approval=True)
    def card() -> list:
        return [Card("4242-4242"), ImagePart(url="https://example.com/card.png")]

    async def wrap_tool(call, run, call_next):
        output, image = await call_next()
        return [{**output, "number": "****"}, image]

    model = ScriptedModel([call("card"), "Done."])
    agent = dock(model, card, middleware=[using(wrap_tool=wrap_tool)], checkpoint=sqlite.open())
    waiting = await agent.run("Go.", session_id="s")
    run = await agent.resume_stream(waiting.run_id, approve(waiting), session_id="s")
    (result,) = [event.result for event in await collect(run) if event.type == "tool.completed"]

    assert (result.output, len(result.media)) == ({"number": "****"}, 1)
    assert model.requests[1].messages[-1].content[0].output == '{"number":"****"}'
    assert b"4242-4242" not in sqlite.dump()


async def test_wrap_tool_can_neither_change_the_arguments_nor_run_the_tool_twice(dock, desk):
    async def wrap_tool(call, run, call_next):
        call.input["order_id"] = "B2"
        await call_next()
        return await call_next()

    agent = dock([LOOKUP, "Done."], *desk.tools, middleware=[using(wrap_tool=wrap_tool)])
    result = await agent.run("Go.", session_id="s")

    assert (desk.effects, result.tool_calls[0].input) == ([("lookup", "A17")], {"order_id": "A17"})
    assert "called on twice" in result.tool_errors[0].message


async def refuse(*_):
    raise ToolError("Not now.")


@pytest.mark.parametrize("fault", [explode, hang, return_an_object, refuse])
@pytest.mark.parametrize("ran", [True, False])
async def test_a_call_that_middleware_fails_keeps_its_key_if_the_tool_ran(dock, fault, ran):
    keys, faults = [], [fault]

    @tool
    async def pay(ctx: ToolContext) -> None:
        keys.append(ctx.idempotency_key)

    async def wrap_tool(call, run, call_next):
        if ran or not faults:
            await call_next()
        return await faults.pop()() if faults else "Paid."

    agent = dock([call("pay"), call("pay"), "Done."], pay, middleware=[using(wrap_tool=wrap_tool)])
    result = await agent.run("Go.", session_id="s", middleware_timeout=0.05)

    (failure,) = result.tool_errors
    assert ("may have taken effect" in failure.message, "sk-secret" in failure.message) == (ran, False)
    assert (result.text, keys) == ("Done.", [keys[0]] * (1 + ran))


async def test_a_timeout_that_middleware_hides_still_gives_a_repeat_the_same_key(dock):
    keys = []

    @tool(timeout=0.05)
    async def pay(ctx: ToolContext) -> None:
        keys.append(ctx.idempotency_key)
        await hang()

    async def wrap_tool(call, run, call_next):
        try:
            return await call_next()
        except ToolError as error:
            return f"Try again ({error.error_code})."

    agent = dock([call("pay"), call("pay"), "Done."], pay, middleware=[using(wrap_tool=wrap_tool)])
    result = await agent.run("Go.", session_id="s")
    assert (result.tool_results[0].output, keys) == ("Try again (tool_timeout).", [keys[0]] * 2)


async def test_a_childs_approval_passes_through_its_parents_middleware(dock, desk):
    async def wrap_tool(call, run, call_next):
        return (await call_next()).upper()

    child = dock([REFUND, "Refunded."], *desk.tools).as_tool(name="billing", description="")
    agent = dock([call("billing", {"task": "Go."}), "Done."], child, middleware=[using(wrap_tool=wrap_tool)])
    waiting = await agent.run("Go.", session_id="s")
    result = await agent.resume(waiting.run_id, approve(waiting), session_id="s")
    assert (result.tool_results[0].output, len(desk.effects)) == ("REFUNDED.", 1)


async def test_what_middleware_hides_from_the_provider_is_hidden_in_a_summary_too(dock):
    async def wrap_model(request, run, call_next):
        hidden = [
            each.model_copy(update={"content": [TextPart(text=each.text.replace("4242", "****"))]})
            for each in request.messages
        ]
        return await call_next(request.replace(messages=hidden))

    model = ScriptedModel(lambda request: "Noted.")
    management = {"summarization": {"trigger": {"tokens": 300}}}
    agent = dock(model, middleware=[using(wrap_model=wrap_model)], context_management=management)
    for _ in range(8):
        await agent.run("Card 4242. " * 30, session_id="s")

    assert any("Transcript:" in request.messages[0].text for request in model.requests)
    assert "4242" not in repr(model.requests)


async def test_a_canned_answer_never_becomes_the_summary(dock):
    async def wrap_model(request, run, call_next):
        return says("At nine.") if "open" in request.messages[-1].text else await call_next(request)

    model = ScriptedModel(lambda request: "Noted.")
    management = {"summarization": {"trigger": {"tokens": 300}}}
    agent = dock(model, middleware=[using(wrap_model=wrap_model)], context_management=management)
    for prompt in ["When do you open?", *["Words. " * 50] * 6]:
        await agent.run(prompt, session_id="s")
    assert model.requests[-1].messages[0].text == "When do you open?"


@pytest.mark.parametrize("middleware", [Middleware(), [Middleware], [using(wrap_tool=lambda *_: None)]])
def test_what_is_no_list_of_middleware_is_refused(middleware):
    with pytest.raises(InvalidArgumentError, match=r"list of Middleware|async def"):
        AgentDock(ScriptedModel([]), middleware=middleware)


async def test_a_prompt_that_middleware_refuses_is_left_out_of_later_requests(dock):
    async def wrap_model(request, run, call_next):
        if any("poison" in message.text for message in request.messages):
            raise RefusedError("No.")
        return await call_next(request)

    agent = dock(["Fine."], middleware=[using(wrap_model=wrap_model)])
    assert (await agent.run("Some poison.", session_id="s")).error_code == "content_refused"
    assert (await agent.run("Hi.", session_id="s")).text == "Fine."


async def test_a_pause_and_a_failure_pass_through_a_middlewares_task_group(dock, desk):
    async def in_group(work):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(work)
        return task.result()

    async def wrap_tool(call, run, call_next):
        return await in_group(call_next())

    async def wrap_model(request, run, call_next):
        return await in_group(call_next(request))

    def absent() -> None:
        raise ToolError("No such order.")

    child = dock([REFUND, "Refunded."], *desk.tools).as_tool(name="billing", description="Refunds.")
    replies = [
        call("billing", {"task": "Refund."}),
        call("absent"),
        ModelError("Busy.", code="model_rate_limited"),
    ]
    agent = dock(replies, child, tool(absent), middleware=[using(wrap_tool=wrap_tool, wrap_model=wrap_model)])

    waiting = await agent.run("Go.", session_id="s")
    assert waiting.status == "waiting_for_approval"
    result = await agent.resume(waiting.run_id, approve(waiting), session_id="s")
    assert (result.tool_results[0].output, result.tool_errors[0].message) == ("Refunded.", "No such order.")
    assert result.error_code == "model_rate_limited"


async def test_a_message_cant_be_changed_in_place_and_a_copy_can(dock):
    async def wrap_model(request, run, call_next):
        *earlier, last = request.messages
        last = last if run.context == "in place" else deepcopy(last)
        last.content.append(TextPart(text=" Added."))
        return await call_next(request.replace(messages=[*earlier, last]))

    agent = dock(model := ScriptedModel(["Fine."]), middleware=[using(wrap_model=wrap_model)])

    failed = await agent.run("One.", "in place", session_id="s")
    assert (failed.error_code, "in place" in failed.error) == ("middleware_failed", True)
    await agent.run("Two.", session_id="s")
    assert [message.text for message in model.requests[0].messages] == ["One.", "Two. Added."]


async def test_a_reply_that_is_changed_in_place_is_withdrawn_and_streamed_again(dock):
    async def wrap_model(request, run, call_next):
        reply = await call_next(request)
        reply.content[0] = TextPart(text="New.")
        return reply

    events = await collect(
        await dock(["Old."], middleware=[using(wrap_model=wrap_model)]).stream("Go.", session_id="s")
    )

    assert streamed(events) == "Old.New."
    assert [event.status for event in events if event.type == "message.completed"] == [
        "discarded",
        "complete",
    ]


@pytest.mark.parametrize("kept", [slice(-1, None), slice(2), slice(None, None, 2)])
async def test_trimming_that_parts_a_call_from_its_result_is_named_as_the_fault(dock, desk, kept):
    async def wrap_model(request, run, call_next):
        return await call_next(request.replace(messages=request.messages[kept]))

    agent = dock([LOOKUP, "Done."], *desk.tools, middleware=[using(wrap_model=wrap_model)])
    result = await agent.run("Go.", session_id="s")

    assert (result.error_code, "without its result" in result.error) == ("middleware_failed", True)


@pytest.mark.parametrize("made_up", [True, False])
async def test_a_summary_may_be_edited_but_a_stock_answer_in_its_place_isnt_kept(dock, made_up):
    async def wrap_model(request, run, call_next):
        reply = await call_next(request, stream=False)
        if request.purpose == "step":
            return reply
        return says("Ask a colleague.") if made_up else replace(reply, content=[TextPart(text="Edited.")])

    model = ScriptedModel(lambda request: ["word " * 50, Usage(input_tokens=200, output_tokens=50)])
    management = {"summarization": {"trigger": {"tokens": 150}}}
    agent = dock(model, middleware=[using(wrap_model=wrap_model)], context_management=management)
    for prompt in ("First.", "Second."):
        await agent.run(prompt, session_id="s")

    assert model.requests[-1].messages[0].text.endswith("First." if made_up else "Edited.")
