"""With `require_approval`, a write reaches the caller only once a reviewer has approved it."""

import asyncio
import gzip
import json
import pickle
import re
from contextlib import suppress
from datetime import timedelta
from functools import partial

import anthropic
import httpx2
import pytest
from anthropic import AsyncAnthropic, beta_async_tool, beta_tool
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentdock_sdk import (
    ApprovalTimeoutError,
    ChangeRejectedError,
    HubUnavailableError,
    NotReviewableError,
    approvals,
)
from support.hub import wait_for
from support.provider import CUT, END, HANG, Call, Fault, Raw, Reply
from support.provider.anthropic import Anthropic as Wire

COMMAND = "make deploy"
BASH = Call("Bash", {"command": COMMAND})
RESUME = anthropic.BetaAutoResumeMiddleware(max_resumes=1)


@pytest.fixture
def gated(wrap):
    return partial(wrap, require_approval=True, approval_timeout=30)


def streamed(manager, read):
    with manager as stream:
        yield from read(stream)


def snapshots(stream):
    try:
        yield from (stream.current_message_snapshot for _ in stream)
    finally:
        yield stream.current_message_snapshot


def run_tools(client, ask, **options):
    ran = []

    @beta_tool(name="Bash")
    def bash(command: str) -> str:
        """Run a command."""
        ran.append(command)
        return "Ran."

    try:
        client.beta.messages.tool_runner(**ask, tools=[bash], max_iterations=1, **options).until_done()
    finally:
        yield ran


def read_ahead(request, call_next):
    response = call_next(request)
    response.parse()
    return response


# Each gives all that its caller gets to see.
PATHS = {
    "create": lambda c, ask: [c.messages.create(**ask)],
    "stream=True": lambda c, ask: c.messages.create(**ask, stream=True),
    "events": lambda c, ask: streamed(c.messages.stream(**ask), iter),
    "text_stream": lambda c, ask: streamed(
        c.messages.stream(**ask), lambda s: [*s.text_stream, s.current_message_snapshot]
    ),
    "final message": lambda c, ask: streamed(c.messages.stream(**ask), lambda s: [s.get_final_message()]),
    "snapshots": lambda c, ask: streamed(c.messages.stream(**ask), snapshots),
    "parse": lambda c, ask: [c.messages.parse(**ask)],
    "with_options": lambda c, ask: [c.with_options(timeout=20).copy().messages.create(**ask)],
    "no middleware": lambda c, ask: [
        c.copy(middleware=None).with_options(middleware=[]).messages.create(**ask)
    ],
    "more middleware": lambda c, ask: c.with_middleware(read_ahead).messages.create(**ask, stream=True),
    "raw": lambda c, ask: [c.with_raw_response.messages.create(**ask).http_response.text],
    "raw stream": lambda c, ask: c.messages.with_raw_response.create(**ask, stream=True).parse(),
    "streaming": lambda c, ask: streamed(
        c.with_streaming_response.messages.create(**ask), lambda r: r.iter_lines()
    ),
    "streaming stream": lambda c, ask: streamed(
        c.messages.with_streaming_response.create(**ask, stream=True), lambda r: r.http_response.iter_raw()
    ),
    "stream in extra_body": lambda c, ask: [c.messages.create(**ask, extra_body={"stream": True})],
    "post": lambda c, ask: [c.post("/v1/messages", body=ask, cast_to=httpx2.Response).text],
    "beta": lambda c, ask: [c.beta.messages.create(**ask)],
    "beta stream": lambda c, ask: streamed(c.beta.messages.stream(**ask), iter),
    "thread": lambda c, ask: [c.beta.messages.thread(**ask).send()],
    "auto-resume": lambda c, ask: c.with_middleware(RESUME).beta.messages.create(**ask, stream=True),
    "tool runner": run_tools,
    "eager tool runner": partial(run_tools, stream=True, run_tools_eagerly=True),
}


async def async_create(client, ask):
    yield await client.messages.create(**ask)


async def async_events(client, ask):
    async for event in await client.with_options(middleware=[]).messages.create(**ask, stream=True):
        yield event


async def async_stream(client, ask):
    async with client.beta.messages.stream(**ask) as stream:
        yield await stream.get_final_message()


async def async_bytes(client, ask):
    async with client.with_streaming_response.messages.create(**ask) as response:
        yield await response.read()


async def async_runner(client, ask):
    ran = []

    @beta_async_tool(name="Bash")
    async def bash(command: str) -> str:
        """Run a command."""
        ran.append(command)
        return "Ran."

    try:
        await client.beta.messages.tool_runner(
            **ask, tools=[bash], max_iterations=1, stream=True
        ).until_done()
    finally:
        yield ran


def collect(items, seen):
    for item in items:
        seen.append(repr(item))


@pytest.mark.parametrize("path", PATHS)
def test_every_way_to_a_message_is_gated(path, gated, say, ask, background, pending, reviewer):
    say("On it.", BASH, "Sent.")
    client = gated()
    session = client.with_session()
    for approved in (False, True):
        seen = []
        call = background(lambda seen=seen: collect(PATHS[path](client, ask), seen))
        (change,) = pending(session)
        assert (change["summary"], call.done()) == (COMMAND, False)
        reviewer.decide(change, approved=approved)
        assert type(call.exception(30)) is (type(None) if approved else ChangeRejectedError)
        assert ("deploy" in str(seen)) == approved


@pytest.mark.parametrize("path", [async_create, async_events, async_stream, async_bytes, async_runner])
async def test_the_async_client_is_gated_while_its_loop_runs(path, gated, say, ask, pending, reviewer):
    say("On it.", BASH)
    client = gated(AsyncAnthropic)
    session = await client.with_session()

    async def call(seen):
        async for item in path(client, ask):
            seen.append(repr(item))

    for approved in (False, True):
        task = asyncio.create_task(call(seen := []))
        (change,) = await asyncio.to_thread(pending, session)
        reviewer.decide(change, approved=approved)
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        assert type(outcome) is (type(None) if approved else ChangeRejectedError)
        assert ("deploy" in str(seen)) == approved


def test_text_flows_while_the_model_writes_and_approval_changes_no_event(
    gated, provider, ask, background, pending, reviewer
):
    reply = ["On it.", Call("Read", {}, id="a"), HANG, Call("Bash", BASH.input, id="b"), "Sent."]
    provider.queue(reply, reply)
    client = gated()
    session = client.with_session()
    stream = client.messages.create(**ask, stream=True)
    early = [next(stream) for _ in range(9)]
    assert (early[2].delta.text, early[5].content_block.name) == ("On ", "Read")
    provider.release()
    rest = background(lambda: list(stream))
    reviewer.decide(*pending(session), approved=True)

    plain = anthropic.Anthropic(api_key="none", base_url=provider.url)
    assert early + rest.result(30) == list(plain.messages.create(**ask, stream=True))


def test_one_rejection_withholds_the_answer_and_withdraws_the_other_writes(
    gated, say, ask, background, pending, reviewer, timeline
):
    say(
        Call("Write", {"file_path": "a"}),
        Call("Read", {}),
        Call("Bash", BASH.input, id="toolu_9"),
        Call("Edit", {}),
    )
    client = gated()
    session = client.with_session()
    call = background(lambda: client.messages.create(**ask))
    changes = {change["tool"]: change for change in pending(session, 3)}
    reviewer.decide(changes["Write"], approved=True)
    reviewer.decide(changes["Bash"], approved=False, reason="Not on a Friday.")

    error = pickle.loads(pickle.dumps(call.exception(30)))
    assert str(error) == "[AgentDock] The Bash call was rejected: Not on a Friday."
    assert (error.tool, error.tool_call_id, error.decided_by) == ("Bash", "toolu_9", "reviewer")
    assert reviewer.decide(changes["Edit"], approved=True).status_code == 409
    client.end_session()
    assert ("error", f"ChangeRejectedError: {error}") in timeline(session)


def test_a_write_that_comes_one_event_at_a_time_is_shown_whole(
    gated, provider, ask, background, pending, reviewer, timeline
):
    provider.queue(Reply('One "two" é three.', BASH, pace=0.005))
    client, seen = gated(), []
    with client.with_session() as session:
        call = background(lambda: collect(client.messages.create(**ask, stream=True), seen))
        (change,) = pending(session)
        assert (change["summary"], len(seen)) == (COMMAND, 7)
        reviewer.decide(change, approved=True)
        call.result(30)
    assert (len(seen), timeline(session)[1]) == (13, ("text", 'One "two" é three.'))


def test_the_list_of_writes_can_be_set_and_calls_without_a_session_are_gated(gated, say, ask):
    client = gated(write_tools=["deploy"], approval_timeout=timedelta(milliseconds=100))
    say(BASH)
    assert client.messages.create(**ask).content[0].name == "Bash"
    say(Call("deploy", {}))
    with pytest.raises(
        ApprovalTimeoutError, match=r"^\[AgentDock\] The deploy call got no decision in 0.1 seconds"
    ):
        client.messages.create(**ask)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "write", "read"),
    [
        ("bash", {"command": "view"}, None),
        ("str_replace_based_edit_tool", {"command": "create"}, {"command": "view"}),
        ("str_replace_editor", {"command": ["view"]}, {"command": "view"}),
        ("memory", {"command": "delete"}, {"command": "view"}),
        ("computer", {"action": "type"}, {"action": "screenshot"}),
    ],
)
def test_anthropics_own_tools_are_held_unless_they_only_read(name, write, read, stream, gated, say, ask):
    client = gated(approval_timeout=0.01)
    say(Call(name, write))
    with pytest.raises(ApprovalTimeoutError, match=name):
        list(client.messages.create(**ask, stream=stream))
    if read:
        say(Call(name, read))
        assert name in repr(list(client.messages.create(**ask, stream=stream)))


@pytest.mark.parametrize(
    ("block", "input", "held"),
    [
        ({"name": "str_replace_editor", "input": {"command": "view"}}, {"command": "create"}, True),
        ({"name": "left_click", "toolset_name": "computer"}, {}, True),
        ({"name": "javascript_exec", "toolset_name": "browser"}, {"action": "screenshot"}, True),
        ({"name": "read_page", "toolset_name": "browser"}, {}, False),
    ],
)
def test_a_streamed_call_is_judged_by_its_toolset_and_its_final_input(block, input, held, gated, say, ask):
    delta = {"type": "input_json_delta", "partial_json": json.dumps(input)}
    say(
        Raw(opening().chunk | {"content_block": opening().chunk["content_block"] | block}),
        Raw({"type": "content_block_delta", "index": 0, "delta": delta}),
        Raw({"type": "content_block_stop", "index": 0}),
    )
    seen = []
    with suppress(ApprovalTimeoutError):
        collect(gated(approval_timeout=0.01).messages.create(**ask, stream=True), seen)
    assert (block["name"] in str(seen)) != held


def test_the_reviewer_sees_the_whole_input(gated, say, ask, background, pending, reviewer):
    command = "echo é\n" * 30_000 + "rm -r data \ud800"
    say(Call("Bash", {"command": command, "limit": 1e999}))
    client = gated()
    session = client.with_session()
    call = background(lambda: client.messages.create(**ask))
    (change,) = pending(session)
    shown = reviewer.get(f"changes/{change['ref']}")["blocks"]
    reviewer.decide(change, approved=True)

    assert [block["text"] for block in shown] == [command[:-1] + "\ufffd", "Infinity"]
    assert call.result(30).content[0].input["command"] == command


@pytest.mark.parametrize("size", [5_000_000, 9_000_000])
def test_a_write_too_large_to_show_is_withheld_even_under_allow(size, gated, say, ask):
    say(Call("Bash", {"command": "x" * size}))
    with pytest.raises(NotReviewableError, match="Bash call"):
        gated(on_no_decision="allow").messages.create(**ask)


def opening():
    block = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": BASH.input}
    return Raw({"type": "content_block_start", "index": 0, "content_block": block})


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(Call("Bash", '{"command": "rm -r build/te'), finish="length"), NotReviewableError),
        (Reply(Call("Bash", '{"command": "rm -r build/te')), NotReviewableError),
        (Reply(BASH, finish="length"), NotReviewableError),
        (Reply(BASH, finish="content_filter"), NotReviewableError),
        (Reply(opening()), NotReviewableError),
        (
            Reply(opening(), Raw({"type": "content_block_stop", "index": 0, "incomplete": True})),
            NotReviewableError,
        ),
        (Reply(BASH, "Sent.", END), NotReviewableError),
        (Reply(BASH, CUT), anthropic.APIConnectionError),
        (Reply(BASH, Fault("Overloaded")), anthropic.APIStatusError),
    ],
)
def test_a_streamed_write_that_is_cut_off_is_not_released(reply, error, gated, provider, ask):
    provider.queue(reply)
    seen = []
    with pytest.raises(error):
        collect(gated(on_no_decision="allow", approval_timeout=0.1).messages.create(**ask, stream=True), seen)
    assert "Bash" not in str(seen)


def test_a_whole_message_that_ends_in_a_cut_write_is_not_released(gated, say, ask):
    say(BASH, finish="length")
    with pytest.raises(NotReviewableError, match="raise max_tokens"):
        gated().messages.create(**ask)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(
    ending=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    size=st.none() | st.integers(1, 200),
    packed=st.booleans(),
    opens=st.booleans(),
)
def test_the_gate_holds_however_the_bytes_come(ending, size, packed, opens, gated, nowhere, ask):
    wire = Wire(ask)
    events = [*wire.start(), *wire.step('Só "é"\\ \U0001f600'), *wire.step(BASH), *wire.end(Reply(BASH))]
    if opens:  # A call that server-side code makes comes whole, in the first event.
        events[0]["message"]["content"], events[1:-2] = [opening().chunk["content_block"]], []
    body = b": hello\n\n" + b"".join(map(wire.frame, events)).replace(b', "index"', b',\ndata:"index"', 2)
    body = body.replace(b"\n", ending)
    body = gzip.compress(body) if packed else body
    headers = {"content-type": "text/event-stream", "content-encoding": "gzip" if packed else "identity"}
    chunks = (
        [body[at : at + size] for at in range(0, len(body), size)] if size else re.split(b"(?=event:)", body)
    )
    respond = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=iter(chunks)))
    http = httpx2.Client(transport=respond)
    plain = anthropic.Anthropic(api_key="none", base_url=nowhere, http_client=http)
    for policy in ("raise", "allow"):
        client, seen = gated(plain=plain, approval_timeout=0.001, on_no_decision=policy), []
        with suppress(ApprovalTimeoutError):
            for event in client.messages.create(**ask, stream=True):
                seen.append(event.to_dict())
        assert seen == (events if policy == "allow" else [] if opens else events[:6])


@pytest.mark.parametrize("stream", [False, True])
def test_no_decision_raises_or_is_allowed_with_a_warning(stream, gated, say, ask, pending, caplog):
    say(BASH)
    client = gated(approval_timeout=0.2)
    with client.with_session() as session, pytest.raises(ApprovalTimeoutError):
        list(client.messages.create(**ask, stream=stream))
    assert pending(session, 0) == []

    assert "Bash" in repr(
        list(gated(approval_timeout=0.2, on_no_decision="allow").messages.create(**ask, stream=stream))
    )
    assert "got no decision in 0.2 seconds. It is allowed" in caplog.text


def test_a_rejection_holds_under_allow(gated, say, ask, background, pending, reviewer):
    say(BASH)
    client = gated(on_no_decision="allow")
    session = client.with_session()
    call = background(lambda: client.messages.create(**ask))
    reviewer.decide(*pending(session), approved=False)
    assert str(call.exception(30)) == "[AgentDock] The Bash call was rejected."


def test_an_unreachable_hub_or_a_wrong_key_raises_unless_allowed(
    gated, say, ask, nowhere, provider, monkeypatch
):
    monkeypatch.setattr(approvals, "FIRST_CONTACT", 0.1)
    say(BASH)
    for options, cause in [
        ({"base_url": nowhere}, "is unreachable"),
        ({"api_key": "wrong"}, "401 .Check AGENTDOCK_API_KEY"),
        ({"base_url": provider.url}, "404 .Check AGENTDOCK_BASE_URL"),
    ]:
        with pytest.raises(HubUnavailableError, match=rf"^\[AgentDock\] .*{cause}"):
            gated(**options).messages.create(**ask)
        assert gated(**options, on_no_decision="allow").messages.create(**ask).content[0].name == "Bash"


async def test_a_cancelled_call_withdraws_its_change(gated, say, ask, pending):
    say(BASH)
    client = gated(AsyncAnthropic, approval_timeout=600)
    session = await client.with_session()
    task = asyncio.create_task(client.messages.create(**ask))
    await asyncio.to_thread(pending, session)
    task.cancel()
    assert await asyncio.to_thread(pending, session, 0) == []
    assert task.cancelled()


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.messages.batches.results("batch_1"),
        lambda client: client.beta.messages.batches.results("batch_1"),
        lambda client: client.beta.sessions.events.list("session_1"),
        lambda client: client.beta.sessions.events.stream("session_1"),
    ],
)
def test_what_cannot_be_gated_is_refused(call, gated, wrap, nowhere):
    batch = json.dumps(
        {"id": "batch_1", "results_url": f"{nowhere}/v1/messages/batches/batch_1/results", "data": []}
    )
    respond = httpx2.MockTransport(
        lambda _: httpx2.Response(200, text=batch, headers={"content-type": "application/json"})
    )
    plain = anthropic.Anthropic(
        api_key="none", base_url=nowhere, http_client=httpx2.Client(transport=respond)
    )
    with pytest.raises(NotReviewableError, match="can't be held for approval"):
        call(gated(plain=plain))
    assert call(wrap(plain=plain)) is not None


def test_a_message_from_a_middleware_is_refused(gated, ask):
    with pytest.raises(NotReviewableError, match="middleware"):
        gated().with_middleware(lambda request, call_next: {"content": []}).messages.create(**ask)


def test_writes_that_the_hub_has_no_room_for_wait_their_turn(gated, say, ask, background, reviewer, tap):
    say(*(Call("Bash", {"command": f"step {step}"}) for step in range(101)))
    client = gated(base_url=tap.url, on_no_decision="allow", approval_timeout=120)
    session = client.with_session()
    call = background(lambda: client.messages.create(**ask))

    def changes():
        assert not call.done()
        return [each for each in reviewer.pending(0, limit=200) if each["sessionId"] == session.id]

    wait_for(lambda: call.done() or sum(path.endswith("-change") for path, *_ in tap.requests) > 101)
    reviewer.decide(changes()[0], approved=True)
    (last,) = wait_for(lambda: [change for change in changes() if change["summary"] == "step 100"])
    reviewer.decide(last, approved=False)
    assert isinstance(call.exception(60), ChangeRejectedError)


async def test_a_waiting_stream_holds_no_connection(gated, provider, say, ask, pending, reviewer):
    http = anthropic.DefaultAsyncHttpxClient(limits=httpx2.Limits(max_connections=1))
    plain = AsyncAnthropic(api_key="none", base_url=provider.url, http_client=http, max_retries=0, timeout=5)
    client = gated(plain=plain)
    session = await client.with_session()
    provider.queue(BASH)
    waiting = asyncio.create_task(anext(async_stream(client, ask)))
    (change,) = await asyncio.to_thread(pending, session)
    assert (await client.messages.create(**ask)).content[0].text == "Done."
    reviewer.decide(change, approved=True)
    assert (await waiting).content[0].input == BASH.input


def test_closing_the_hub_withdraws_a_waiting_write(gated, say, ask, background, pending, reviewer):
    say(BASH)
    client = gated(on_no_decision="allow")
    session = client.with_session()
    call = background(lambda: client.messages.create(**ask))
    pending(session)
    client.hub.close()
    assert isinstance(call.exception(10), NotReviewableError)
    assert session.id not in str(reviewer.pending(0))
