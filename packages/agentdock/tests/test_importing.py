import pytest

from agentdock import AgentDock, InvalidArgumentError, SessionExistsError, SessionNotFoundError
from agentdock_models import ScriptedModel
from support.agents import call, said


def asks(*ids, arguments='{"order_id": "A17", "amount": 25}'):
    calls = [
        {"id": each, "type": "function", "function": {"name": "refund", "arguments": arguments}}
        for each in ids
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(call_id, content="Refunded."):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


USER = {"role": "user", "content": "Refund A17."}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}
UNTIDY = {
    "tidy": [USER, asks("a"), result("a"), {"role": "assistant", "content": "Done."}],
    "unanswered": [USER, asks("a", "b"), result("b"), USER],
    "ends with a call": [USER, asks("a")],
    "no call": [result("lost"), USER, result("")],
    "late result": [USER, asks("a"), {"role": "system", "content": "Be brief."}, USER, result("a")],
    "repeated ids": [USER, asks("a", "a"), result("a"), result("a"), result("a"), asks("a"), result("a")],
    "lists": [
        {"role": "user", "content": [{"type": "text", "text": "See."}, IMAGE]},
        asks("a"),
        result("a", [{"type": "text", "text": "Ok."}]),
    ],
    "broken arguments": [USER, asks("a", arguments='{"order'), result("a")],
    "empty": [
        {"role": "assistant", "content": "Welcome."},
        {"role": "user", "content": ""},
        {"role": "assistant", "content": None},
    ],
    "functions": [
        USER,
        {"role": "assistant", "function_call": {"name": "refund", "arguments": "{}"}},
        {"role": "function", "name": "refund", "content": "Ok."},
    ],
}


@pytest.mark.parametrize("history", UNTIDY)
async def test_an_untidy_history_gives_a_session_that_works(dock, desk, provider, history):
    provider.queue("Hello.")
    agent = dock(provider.model(), *desk.tools)
    await agent.import_session("s", UNTIDY[history])
    assert ((await agent.run("Hi.", session_id="s")).text, desk.effects) == ("Hello.", [])


async def test_an_imported_session_is_owned_and_approves_nothing(dock, desk, checkpoint):
    agent = dock([call("refund", {"order_id": "A17", "amount": 25})], *desk.tools, checkpoint=checkpoint)
    info = await agent.import_session("s", UNTIDY["tidy"], principal="ann")
    messages = (await agent.get_session("s")).messages
    assert (info.owner, info.title, messages[2].content[0].name) == ("ann", "Refund A17.", "refund")

    for copy, given in (("objects", messages), ("json", [each.model_dump(mode="json") for each in messages])):
        await agent.import_session(copy, given)
        assert [each.content for each in (await agent.get_session(copy)).messages] == [
            each.content for each in messages
        ]
    with pytest.raises(SessionExistsError):
        await agent.import_session("s", [USER])
    assert (await agent.run("Again.", session_id="s")).status == "waiting_for_approval"


@pytest.mark.parametrize("known", [True, False], ids=["registered", "a function of the run"])
async def test_regenerating_an_imported_turn_repeats_no_call(desk, checkpoint, known):
    same, other = ({"amount": amount, "order_id": "A17"} for amount in (25.0, 30))
    model = ScriptedModel([call("refund", same), "Done again.", call("refund", other)])
    async with AgentDock(
        model, tools=desk.tools if known else lambda _: desk.tools, checkpoint=checkpoint
    ) as agent:
        await agent.import_session("s", UNTIDY["tidy"])
        first = (await agent.get_session("s")).messages[0]

        again = await agent.run("Refund it.", session_id="s", replacing=first.message_id)
        assert [each.output for each in again.tool_results] == ["Refunded."]
        assert (await said(agent), again.text, desk.effects) == (["Refund it."], "Done again.", [])

        edited = await agent.run("Refund 30.", session_id="s", replacing=again.messages[0].message_id)
        assert "Refunded." in edited.approval_requests[0].warning


@pytest.mark.parametrize(
    "wrong",
    [
        "Hi.",
        {"role": "robot", "content": "Hi."},
        {"role": "user", "content": [{"type": "hologram"}]},
        {"role": "user", "content": 7},
        {"role": "assistant", "tool_calls": [{"id": "a"}]},
        {"role": "user", "tool_calls": asks("a")["tool_calls"]},
    ],
)
async def test_an_error_names_the_message(dock, wrong):
    agent = dock([])
    with pytest.raises(InvalidArgumentError, match=r"messages\[1\]"):
        await agent.import_session("s", [USER, wrong])
    assert await agent.get_session("s") is None


async def test_a_title_and_metadata_can_change_during_a_run_and_go_with_the_session(dock, desk, database):
    agent = dock([call("slow"), "Done."], *desk.tools, checkpoint=database.open())
    run = await agent.stream("Plan\n my   trip. " + "x" * 200, session_id="s", principal="ann")
    await desk.entered.wait()
    default = (await agent.list_sessions()).items[0].title
    await agent.update_session("s", title="A private title")
    await agent.update_session("s", metadata={"pinned": True})
    desk.proceed.set()
    await run.result()

    (info,) = (await agent.list_sessions(principal="ann")).items
    assert (default[:16], len(default), info.title, info.metadata) == (
        "Plan my trip. xx",
        80,
        "A private title",
        {"pinned": True},
    )
    for wrong in ({"session_id": "s", "principal": "bob"}, {"session_id": "none"}):
        with pytest.raises(SessionNotFoundError):
            await agent.update_session(**wrong, title="Mine")
    await agent.delete_session("s")
    assert b"private title" not in database.dump()


@pytest.mark.parametrize("limit", [1, 3, 50])
async def test_pages_of_messages_give_the_current_branch_from_its_end(dock, desk, checkpoint, limit):
    def script(request):
        return call("lookup", {"order_id": "A"}) if request.messages[-1].text == "2" else "Noted."

    agent = dock(script, *desk.tools, checkpoint=checkpoint)
    await agent.import_session("s", UNTIDY["tidy"])
    runs = [
        await agent.run("x" * 5_000_000 if number == 1 else str(number), session_id="s")
        for number in range(6)
    ]
    await agent.run("Edited.", session_id="s", replacing=runs[4].messages[0].message_id)
    whole = (await agent.get_session("s")).messages

    found, cursor = [], None
    while (page := await agent.get_messages("s", limit=limit, cursor=cursor)).items:
        found += page.items
        await agent.run("Meanwhile.", session_id="s")
        if (cursor := page.next_cursor) is None:
            break
    assert found == whole[::-1]
    assert all(each.created_at and each.run_id for each in found)
    with pytest.raises(InvalidArgumentError, match="cursor"):
        await agent.get_messages("s", cursor="1000000.1")


async def test_a_reply_that_has_only_reasoning_is_kept_and_not_sent(dock):
    agent = dock(model := ScriptedModel(["Hello."]))
    await agent.import_session(
        "s", [USER, {"role": "assistant", "content": [{"type": "reasoning", "text": "Hm."}]}]
    )
    await agent.run("Hi.", session_id="s")
    assert [each.role for each in model.requests[0].messages] == ["user", "user"]
    assert len((await agent.get_session("s")).messages) == 4
