import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from agentdock import (
    AgentDock,
    ImagePart,
    InvalidArgumentError,
    InvalidResumeError,
    RunNotFoundError,
    TextPart,
)
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_models import ModelError, ScriptedModel
from support.agents import approve, call, collect
from support.provider import Call, HttpError

REFUND = {"order_id": "A17", "amount": 25}


def by_prompt(request):
    """Calls the tool that the prompt names, fails if it says so, and otherwise echoes it."""
    last = request.messages[-1]
    replies = {"refund": call("refund", REFUND), "slow": call("slow"), "fail": ModelError("Down.")}
    return "Done." if last.role == "tool" else replies.get(last.text, f"You said {last.text}")


async def pages(method, **options):
    page = await method(**options)
    return [
        page,
        *(await pages(method, **{**options, "cursor": page.next_cursor}) if page.next_cursor else []),
    ]


async def test_two_agents_on_one_store_continue_each_others_conversation(dock, checkpoint):
    models = [ScriptedModel(by_prompt), ScriptedModel(by_prompt)]
    agents = [dock(model, checkpoint=checkpoint) for model in models]
    for turn in range(4):
        await agents[turn % 2].run(str(turn), session_id="s")
    assert [message.text for message in models[1].requests[-1].messages[::2]] == ["0", "1", "2", "3"]

    await agents[0].delete_session("s")
    for turn in range(5):
        await agents[0].run(f"new {turn}", session_id="s")
    await agents[1].run("last", session_id="s")
    assert models[1].requests[-1].messages[0].text == "new 0"


async def test_ids_however_spelled_stay_in_their_namespace(dock, checkpoint):
    agent = dock(by_prompt, checkpoint=checkpoint)
    names = [
        "*",
        "%",
        "%2F",
        "$ne",
        "{a}",
        "'\"",
        "A",
        "a",
        "a ",
        "é",
        "e\u0301",
        "中",
        "\0",
        "None",
        "x" * 999,
        "x" * 1000,
    ]
    places = [("a:b", "c"), ("a", "b:c"), ("a/b", "c"), ("a", "b/c"), (None, "a/c"), (None, "c")]
    places += [(name, "s") for name in names] + [("n", name) for name in names]
    for index, (namespace, session_id) in enumerate(places):
        await agent.run(str(index), session_id=session_id, session_namespace=namespace, run_id=session_id)

    for index, (namespace, session_id) in enumerate(places):
        where = {"session_namespace": namespace}
        remaining = sorted(name for space, name in places[index:] if space == namespace)
        assert (await agent.get_session(session_id, **where)).messages[0].text == str(index)
        assert sorted(each.session_id for each in (await agent.list_sessions(**where)).items) == remaining
        assert sorted(each.run_id for each in (await agent.list_runs(**where)).items) == remaining
        assert await agent.delete_session(session_id, **where)


async def test_every_method_honours_the_default_namespace(dock, desk, checkpoint):
    acme, other = (
        dock(by_prompt, *desk.tools, checkpoint=checkpoint, defaults={"session_namespace": name})
        for name in ("acme", "other")
    )
    waiting = await acme.run("refund", session_id="s", run_id="r", session_namespace=None)

    assert await other.get_session("s") is await other.get_run("r") is None
    assert (await other.get_session_history("s")).checkpoints == []
    assert (await other.list_runs(status="waiting_for_approval")).items == []
    assert not await other.stop("r")
    assert not await other.delete_session("s")
    with pytest.raises(InvalidResumeError):
        await other.resume("r", approve(waiting), session_id="s")
    with pytest.raises(RunNotFoundError):
        await collect(other.events("r", session_id="s"))
    assert (await other.get_run("r", session_namespace="acme")) == (await acme.list_runs()).items[0]


async def test_runs_are_listed_by_status_and_the_inbox_has_the_requests(dock, desk, checkpoint):
    agent = dock(by_prompt, *desk.tools, checkpoint=checkpoint)
    for prompt in ("hello", "fail", "refund"):
        waiting = await agent.run(prompt, session_id=prompt, run_id=prompt, principal="user-1")
    await agent.run("refund", session_id="stopped", run_id="stopped")
    await agent.stop("stopped")
    await agent.stream("slow", session_id="slow", run_id="slow")

    expected = {
        "running": "slow",
        "cancelled": "stopped",
        "waiting_for_approval": "refund",
        "failed": "fail",
        "completed": "hello",
    }
    runs = (await agent.list_runs()).items
    assert [(run.status, run.run_id) for run in runs] == list(expected.items())
    for run in runs:
        assert (await agent.list_runs(status=run.status)).items == [run] == [await agent.get_run(run.run_id)]
    assert (await agent.list_runs(status="orphaned")).items == []
    assert (runs[2].approval_requests, runs[2].principal) == (waiting.approval_requests, "user-1")
    assert {run.model for run in runs} == {"scripted"}
    assert (runs[3].error_code, runs[4].usage.requests) == ("model_failed", 1)
    sessions = (await agent.list_sessions()).items
    assert [each.status for each in sessions] == ["running", "idle", "waiting_for_approval", "idle", "idle"]


async def test_lists_come_in_pages_newest_first(dock, checkpoint):
    agent = dock(by_prompt, checkpoint=checkpoint)
    for name in "abcdea":
        await agent.run("Hi.", session_id=name)

    sessions = await pages(agent.list_sessions, limit=2)
    assert ["".join(each.session_id for each in page.items) for page in sessions] == ["ae", "dc", "b"]
    runs = await pages(agent.list_runs, limit=3, status="completed")
    assert ["".join(each.session_id for each in page.items) for page in runs] == ["aed", "cba"]


async def test_history_has_a_checkpoint_for_each_pause_and_end(dock, desk, checkpoint):
    agent = dock(by_prompt, *desk.tools, checkpoint=checkpoint)
    await agent.run("hello", session_id="s", run_id="1")
    waiting = await agent.run("refund", session_id="s", run_id="2")
    await agent.resume("2", approve(waiting), session_id="s")
    await agent.run("fail", session_id="s", run_id="3")

    history = await pages(agent.get_session_history, session_id="s", limit=3)
    checkpoints = [each for page in history for each in page.checkpoints]
    assert [len(page.checkpoints) for page in history] == [3, 1]
    assert [(each.run_id, each.status, len(each.messages)) for each in checkpoints] == [
        ("3", "failed", 7),
        ("2", "completed", 6),
        ("2", "waiting_for_approval", 4),
        ("1", "completed", 2),
    ]
    assert checkpoints[0].messages == (await agent.get_session("s")).messages


async def test_deleting_a_session_leaves_nothing_of_it(dock, desk, database):
    agent = dock(by_prompt, *desk.tools, checkpoint=database.open())
    await agent.run("marked-prompt", session_id="marked-session", run_id="marked-run")
    await agent.run("refund", session_id="marked-session")
    assert b"marked" in await asyncio.to_thread(database.dump)

    assert await agent.delete_session("marked-session")
    assert not await agent.delete_session("marked-session")
    dump = await asyncio.to_thread(database.dump)
    assert b"marked" not in dump
    assert b"graph_" not in dump


async def test_retention_removes_only_sessions_that_are_idle_and_old(dock, desk, checkpoint):
    agent = dock(by_prompt, *desk.tools, checkpoint=checkpoint)
    for prompt in ("old", "refund"):
        await agent.run(prompt, session_id=prompt)
    await agent.run("old", session_id="old", session_namespace="acme")
    await agent.stream("slow", session_id="slow")
    await asyncio.sleep(0.01)

    assert await agent.delete_idle_sessions(timedelta(hours=1), all_namespaces=True) == 0
    assert await agent.delete_idle_sessions(0) == 1
    assert [each.session_id for each in (await agent.list_sessions()).items] == ["slow", "refund"]
    assert await agent.delete_idle_sessions(0, all_namespaces=True) == 1
    assert (await agent.list_runs(session_namespace="acme")).items == []


async def test_the_context_and_the_key_are_never_stored_or_sent(dock, desk, provider, sqlite, caplog):
    caplog.set_level("DEBUG", "agentdock")
    provider.queue(Call("refund", REFUND), HttpError(401, f"Incorrect API key: {provider.api_key}"))
    agent, context = dock(provider.model(), *desk.tools, checkpoint=sqlite.open()), {"token": "secret-marker"}

    waiting = await agent.run("Refund.", context, session_id="s")
    stored = sqlite.dump()
    result = await agent.resume(waiting.run_id, approve(waiting), context, session_id="s")

    assert result.error_code == "model_credentials"
    events = await collect(agent.events(result.run_id, session_id="s"))
    everything = repr([stored, sqlite.dump(), events, result, provider.requests, caplog.text])
    assert "Incorrect API key" in everything
    assert "secret-marker" not in everything
    assert provider.api_key not in everything


async def test_a_system_prompt_isnt_stored_again_while_it_stays_the_same(dock, sqlite):
    for _ in range(4):
        agent = dock(by_prompt, checkpoint=sqlite.open(), defaults={"system_prompt": "A long briefing."})
        await agent.run("Hi.", session_id="s")
    # As the first run's option, and as what its first step sent.
    assert sqlite.dump().count(b"A long briefing.") == 2


async def test_a_prompt_may_be_a_list_of_parts(dock):
    model, image = ScriptedModel(["A cat."]), ImagePart(data=b"\x89PNG", media_type="image/png")
    await dock(model).run(["What is this?", image.model_dump()], session_id="s")
    assert model.requests[0].messages[0].content == [TextPart(text="What is this?"), image]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": " "}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": None}, "prompt"),
        ({"prompt": [{"role": "user", "content": "Hi."}]}, "one message"),
        ({"prompt": [{"type": "tool-result", "tool_call_id": "c", "name": "refund"}]}, "prompt"),
        ({"prompt": [{"type": "image"}]}, "url or data"),
        ({"session_id": ""}, "session_id"),
        ({"session_id": 7}, "session_id"),
        ({"session_id": "\ud800"}, "session_id"),
        ({"session_id": "x" * 1001}, "1000"),
        ({"session_namespace": ""}, "session_namespace"),
        ({"run_id": ""}, "run_id"),
        ({"max_step": 3}, "Did you mean 'max_steps'"),
        ({"max_steps": 0}, "max_steps"),
        ({"max_steps": True}, "max_steps"),
        ({"tool_timeout": "5"}, "tool_timeout"),
        ({"tool_timeout": float("nan")}, "tool_timeout"),
        ({"on_busy": "queue"}, "on_busy"),
        ({"usage_limits": {"max_tokens": 5}}, "max_tokens"),
        ({"output_type": asyncio.Event}, "output_type"),
    ],
)
async def test_a_callers_mistake_raises_before_anything_is_written(dock, arguments, message):
    agent = dock([])
    with pytest.raises(InvalidArgumentError, match=message):
        await agent.run(**{"prompt": "Hi.", "session_id": "s", **arguments})
    assert (await agent.list_sessions()).items == []


async def test_a_prompt_past_the_size_limit_is_refused(dock):
    with pytest.raises(InvalidArgumentError, match="the limit is 67,108,864"):
        await dock([]).run("x" * 2**26, session_id="s")


@pytest.mark.parametrize(
    "arguments", [{"cursor": "nonsense"}, {"cursor": 5}, {"limit": 0}, {"status": "waiting"}]
)
async def test_bad_list_arguments_are_named(dock, arguments):
    with pytest.raises(InvalidArgumentError, match=next(iter(arguments))):
        await dock([]).list_runs(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt-5.4-mini"}, "AgentDockModel.openai"),
        ({"checkpoint": "sqlite:///x"}, "open_checkpoint"),
        ({"defaults": {"run_id": "r"}}, "run_id"),
        ({"defaults": {"max_steps": -1}}, "max_steps"),
        ({"lease_ttl": 0}, "lease_ttl"),
        ({"context_management": {"summarisation": {}}}, "summarisation"),
    ],
)
def test_a_wrong_constructor_argument_says_what_to_do(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        AgentDock(**{"model": ScriptedModel([]), **arguments})


@pytest.mark.parametrize("later_turns", [1, 3])
async def test_a_database_that_lost_writes_isnt_joined_with_what_a_process_remembers(
    dock, tmp_path, later_turns
):
    path, backup = tmp_path / "live.sqlite", sqlite3.connect(":memory:")
    model = ScriptedModel(lambda request: "Noted.")
    remembering, other = (dock(model, checkpoint=SqliteCheckpoint(path)) for _ in range(2))
    await remembering.run("Kept.", session_id="s")
    with closing(sqlite3.connect(path)) as live, closing(backup):
        live.backup(backup)
        await remembering.run("Lost.", session_id="s")
        backup.backup(live)
    for _ in range(later_turns):
        await other.run("Later.", session_id="s")

    await remembering.run("Last.", session_id="s")
    prompts = [message.text for message in model.requests[-1].messages if message.role == "user"]
    assert prompts == ["Kept.", *["Later."] * later_turns, "Last."]
