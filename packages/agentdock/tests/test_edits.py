import asyncio

import pytest

from agentdock import InvalidArgumentError, RunConflictError, SessionExistsError, ToolContext, tool
from agentdock_models import ScriptedModel
from support.agents import approve, call, codes, ended, said, until, worker_options
from support.provider import Reply


def script(request):
    """`refund 25` calls that tool with that amount, and anything else is repeated."""
    last = request.messages[-1]
    name, _, amount = last.text.partition(" ")
    if last.role == "user" and name in [each.name for each in request.tools]:
        return call(name, {"task": amount} if name == "billing" else {"amount": int(amount)})
    return f"Re: {last.content[0].output if last.role == 'tool' else last.content[-1].text}"


class Bank:
    def __init__(self, **options):
        self.effects = []

        @tool(**options)
        async def refund(amount: int) -> str:
            self.effects.append(amount)
            return f"refund {len(self.effects)} of {amount}"

        self.refund = refund


def seen(model):
    return [message.text for message in model.requests[-1].messages]


@pytest.fixture(params=["warm", "restarted"])
def chat(request, dock, sqlite):
    """Gives an agent for the next call: always the same one, or one that has never seen the session."""
    made = []

    def agent(model, *tools, **options):
        if not made or request.param == "restarted":
            made.append(dock(model, *tools, checkpoint=sqlite.open(), **options))
        return made[-1]

    return agent


async def test_an_edit_goes_on_from_before_the_message_and_erases_nothing(chat):
    model = ScriptedModel(script)
    runs = [await chat(model).run(text, session_id="s") for text in ("One.", "Two.", "Three.")]
    await chat(model).run("Deux.", session_id="s", replacing=runs[1].messages[0].message_id)
    await chat(model).run("Trois.", session_id="s")

    assert seen(model) == ["One.", "Re: One.", "Deux.", "Re: Deux.", "Trois."]
    agent = chat(model)
    assert await said(agent) == ["One.", "Deux.", "Trois."]
    old = await agent.get_session("s", run_id=runs[2].run_id)
    assert old.messages == [message for run in runs for message in run.messages]
    history = (await agent.get_session_history("s")).checkpoints[::-1]
    ids = [each.checkpoint_id for each in history]
    assert [each.parent_checkpoint_id for each in history] == [None, ids[0], ids[1], ids[0], ids[3]]
    assert [len(each.messages) for each in history] == [2, 4, 6, 4, 6]


async def test_a_user_can_return_to_another_branch(chat):
    model = ScriptedModel(script)
    first, second = [await chat(model).run(text, session_id="s") for text in ("One.", "Two.")]
    await chat(model).run("Un.", session_id="s", replacing=first.messages[0].message_id)
    await chat(model).run("Three.", session_id="s", after_run=second.run_id)
    assert seen(model)[::2] == ["One.", "Two.", "Three."]
    await chat(model).run("Eins.", session_id="s", replacing=first.messages[0].message_id)
    await chat(model).run("Zwei.", session_id="s", replacing=second.messages[0].message_id)
    await chat(model).run("Drei.", session_id="s")
    assert seen(model)[::2] == await said(chat(model)) == ["One.", "Zwei.", "Drei."]


async def test_regenerating_after_a_refund_doesnt_refund_again(chat):
    bank, model = Bank(requires_approval=True), ScriptedModel(script)
    waiting = await chat(model, bank.refund).run("refund 25", session_id="s")
    result = await chat(model, bank.refund).resume(waiting.run_id, approve(waiting), session_id="s")
    for _ in range(3):
        result = await chat(model, bank.refund).run(
            "refund 25", session_id="s", replacing=result.messages[0].message_id
        )
        assert (result.text, bank.effects) == ("Re: refund 1 of 25", [25])
        assert 'refund {"amount":25} returned: refund 1 of 25' in seen(model)[0]

    other = await chat(model, bank.refund).run(
        "refund 30", session_id="s", replacing=result.messages[0].message_id
    )
    assert "refund 1 of 25" in other.approval_requests[0].warning
    # An edit replaces a run that waits, and what the first turn did is still on record.
    again = await chat(model, bank.refund).run(
        "refund 25", session_id="s", replacing=other.messages[0].message_id
    )
    assert (again.text, (await chat(model).get_run(other.run_id)).status) == (
        "Re: refund 1 of 25",
        "cancelled",
    )
    assert (await chat(model, bank.refund).run("refund 25", session_id="s")).status == "waiting_for_approval"


async def test_a_read_only_tool_runs_again_and_a_call_that_stays_isnt_on_record(dock):
    reads, bank = Bank(read_only=True), Bank()
    agent = dock(
        model := ScriptedModel(script), bank.refund, tool(reads.refund.function, name="look", read_only=True)
    )
    await agent.run("refund 1", session_id="s")
    looked = await agent.run("look 2", session_id="s")
    again = await agent.run("look 2", session_id="s", replacing=looked.messages[0].message_id)
    await agent.run("refund 1", session_id="s", replacing=again.messages[0].message_id)
    assert (reads.effects, bank.effects, "edited" in str(seen(model))) == ([2, 2], [1, 1], False)


async def test_a_call_whose_outcome_is_unknown_isnt_made_again(dock):
    keys = []

    @tool(timeout=0.05)
    async def refund(amount: int, ctx: ToolContext) -> None:
        keys.append(ctx.idempotency_key)
        await asyncio.sleep(60)

    agent = dock(script, refund)
    first = await agent.run("refund 1", session_id="s")
    assert codes(await agent.run("refund 1", session_id="s", replacing=first.messages[0].message_id)) == [
        "tool_timeout"
    ]
    assert len(keys) == 1


async def test_a_child_that_is_asked_in_other_words_doesnt_repeat_its_call(chat, dock):
    bank = Bank()
    child = dock(
        lambda request: call("refund", {"amount": 5}) if len(request.messages) == 1 else script(request),
        bank.refund,
    )
    billing, result = child.as_tool(name="billing", description=""), None
    for task in ("one way", "another way", "a third way"):
        replacing = result and result.messages[0].message_id
        result = await chat(script, billing).run(f"billing {task}", session_id="s", replacing=replacing)
        assert (result.text, bank.effects) == ("Re: Re: refund 1 of 5", [5])


@pytest.mark.parametrize("turn", [1, 8])
async def test_an_edit_meets_a_summary(chat, turn):
    bank, model = Bank(), ScriptedModel(script)
    summaries = {"trigger": {"tokens": 400}, "summary_model": ScriptedModel(lambda request: "Gist.")}

    def agent():
        return chat(model, bank.refund, context_management={"summarization": summaries})

    prompts = [f"Turn {number}. {'Words. ' * 20}" for number in range(8)]
    runs = [await agent().run(each, session_id="s") for each in [*prompts, "refund 7"]]
    assert "Gist." in seen(model)[0]
    await agent().run("Edited.", session_id="s", replacing=runs[turn].messages[0].message_id)
    assert ("Gist." in seen(model)[0], "Turn 1" in str(seen(model))) == (turn == 8, False)

    for each in [*prompts, "refund 7"]:
        result = await agent().run(each, session_id="s")
    assert (result.text, bank.effects) == ("Re: refund 1 of 7", [7])


async def test_a_call_in_the_background_goes_on_and_reports_to_the_new_branch(dock):
    effects = []

    @tool
    async def order(amount: int, ctx: ToolContext) -> str:
        await ctx.step("charge", lambda: effects.append("charge"))
        await ctx.wait_for("paid")
        return "shipped"

    agent = dock(script, order, **worker_options())
    first = await agent.run("order 1", session_id="s")
    again = await agent.run("order 1", session_id="s", replacing=first.messages[0].message_id)
    assert again.tool_results[0].in_background
    await agent.signal("paid")

    async def reported():
        return "Re: shipped" in await said(agent, role="assistant")

    await until(reported)
    last = await agent.run("order 1", session_id="s", replacing=again.messages[0].message_id)
    assert (last.text, effects) == ("Re: shipped", ["charge"])


async def test_a_retried_edit_joins_and_a_submitted_one_waits_its_turn(dock):
    agent = dock(script, **worker_options())
    edit = {"session_id": "s", "replacing": (await agent.run("One.", session_id="s")).messages[0].message_id}
    assert await agent.run("Two.", run_id="r", **edit) == await agent.run("Two.", run_id="r", **edit)
    with pytest.raises(RunConflictError):
        await agent.run("Two.", run_id="r", session_id="s")
    await ended(agent, await agent.submit("Three.", **edit))
    assert await said(agent) == ["Three."]


async def test_a_wrong_message_id_raises_before_anything_is_written(dock, sqlite):
    agent = dock(script, Bank(requires_approval=True).refund, checkpoint=sqlite.open(), **worker_options())
    foreign = (await agent.run("Hi.", session_id="other")).messages[0].message_id
    reply = (await agent.run("Hi.", session_id="s")).messages[1].message_id
    waiting = await agent.run("refund 1", session_id="s")
    for wrong in (foreign, reply, "nothing", "summary"):
        for start in (agent.run, agent.submit):
            for session_id in ("s", "new"):
                with pytest.raises(InvalidArgumentError, match="no message of the user"):
                    await start("Edited.", session_id=session_id, replacing=wrong)
    assert ((await agent.get_run(waiting.run_id)).status, b"Edited" in sqlite.dump()) == (
        "waiting_for_approval",
        False,
    )
    assert len((await agent.list_runs()).items) == 3


async def test_a_fork_has_the_conversation_the_kept_values_and_the_record_of_effects(dock, checkpoint):
    @tool
    async def count(amount: int, ctx: ToolContext) -> int:
        return await ctx.keep("total", lambda total: (total or 0) + amount)

    bank, model = Bank(), ScriptedModel(script)
    agent = dock(model, bank.refund, count, checkpoint=checkpoint)
    prompts = ("count 2", "refund 1", "refund 2", "A secret.")
    runs = [await agent.run(text, session_id="s", principal="ann") for text in prompts]
    info = await agent.fork_session("s", "copy", before=runs[2].messages[0].message_id)
    assert await agent.delete_session("s")

    assert (info.owner, info.title, await said(agent, "copy")) == ("ann", "count 2", ["count 2", "refund 1"])
    assert (await agent.run("refund 2", session_id="copy")).text == "Re: refund 2 of 2"
    edited = await agent.run("refund 1", session_id="copy", replacing=runs[1].messages[0].message_id)
    assert (edited.text, bank.effects) == ("Re: refund 1 of 1", [1, 2])
    assert (await agent.run("count 3", session_id="copy")).text == "Re: 5"
    assert "secret" not in repr(model.requests[-3:])
    with pytest.raises(SessionExistsError):
        await agent.fork_session("copy", "copy")


async def test_a_fork_keeps_the_summary_and_leaves_a_waiting_run_behind(dock):
    model, summarizer = ScriptedModel(script), ScriptedModel(lambda request: "Gist.")
    summaries = {"trigger": {"tokens": 400}, "summary_model": summarizer}
    agent = dock(model, Bank(requires_approval=True).refund, context_management={"summarization": summaries})
    runs = [await agent.run(each, session_id="s") for each in [*["Words. " * 20] * 8, "refund 1"]]
    await agent.fork_session("s", "copy")
    made = len(summarizer.requests)

    assert (await agent.run("Hi.", session_id="copy")).text == "Re: Hi."
    assert ("Gist." in seen(model)[0], len(summarizer.requests), len(await said(agent, "copy"))) == (
        True,
        made,
        9,
    )
    await agent.run("Edited.", session_id="copy", replacing=runs[1].messages[0].message_id)
    assert len(seen(model)) == 3
    assert (await agent.get_session("s")).pending_approvals


async def test_an_edit_that_cancels_a_childs_pause_keeps_what_the_child_did(chat, dock):
    bank, gate = Bank(), tool(lambda: "Sent.", name="notify", requires_approval=True)
    steps = {1: call("refund", {"amount": 5}), 3: call("notify")}
    child = dock(lambda request: steps.get(len(request.messages), "Done."), bank.refund, gate)
    billing, result = child.as_tool(name="billing", description=""), None
    for task in ("one way", "another way", "a third way"):
        replacing = result and result.messages[0].message_id
        result = await chat(script, billing).run(f"billing {task}", session_id="s", replacing=replacing)
        assert (result.status, bank.effects) == ("waiting_for_approval", [5])


async def test_a_cancelled_call_isnt_said_to_go_on_after_an_edit(dock):
    @tool
    async def order(amount: int, ctx: ToolContext) -> None:
        await ctx.wait_for("paid")

    agent = dock(script, order, **worker_options())
    first = await agent.run("order 1", session_id="s")
    await agent.cancel_call(first.tool_calls[0].tool_call_id, session_id="s")
    await until(lambda: said(agent, role="system"))
    edit = {"session_id": "s", "replacing": first.messages[0].message_id, "on_busy": "wait"}
    assert codes(await agent.run("order 1", **edit)) == ["tool_cancelled"]


async def test_a_cursor_that_names_no_run_is_refused(dock):
    agent = dock(script, Bank().refund)
    await agent.run("refund 1", session_id="s")
    with pytest.raises(InvalidArgumentError, match="cursor"):
        await agent.get_messages("s", cursor="1.1")


async def test_a_cancelled_call_stays_on_record_through_edits(dock):
    effects = []

    @tool
    async def order(amount: int, ctx: ToolContext) -> None:
        await ctx.step("charge", lambda: effects.append("charge"))
        await ctx.wait_for("paid")

    agent = dock(script, order, **worker_options())
    first = await agent.run("order 1", session_id="s")
    second = await agent.run("Hi.", session_id="s", replacing=first.messages[0].message_id)
    await agent.cancel_call(first.tool_calls[0].tool_call_id, session_id="s")
    await until(lambda: said(agent, role="system"))
    await agent.run("order 1", session_id="s", replacing=second.messages[0].message_id, on_busy="wait")
    assert effects == ["charge"]


@pytest.mark.parametrize("begun", [[], ["I was about to"]])
async def test_an_early_branch_of_a_fork_leaves_out_what_a_provider_refused(dock, provider, begun):
    provider.queue(Reply(*begun, finish="content_filter"), *["Yes."] * 4)
    agent = dock(provider.model())
    runs = [await agent.run(text, session_id="s") for text in ("Forbidden.", "One.", "Two.")]
    for source, copy in (("s", "copy"), ("copy", "again")):
        await agent.fork_session(source, copy)
        await agent.run("Three.", session_id=copy, after_run=runs[1].run_id)
        assert [each["content"] for each in provider.requests[-1]["messages"]] == ["One.", "Yes.", "Three."]
