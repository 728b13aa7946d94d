import json
import pickle
import subprocess
import sys
from datetime import date
from typing import get_args

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from agentdock_contracts import (
    AgentEvent,
    AgentEventType,
    ApprovalPendingError,
    ImagePart,
    InvalidArgumentError,
    InvalidValueError,
    Message,
    RunResult,
    Usage,
    clean_json,
    create_agent_reducer_state,
    export_json_schema,
    parse_agent_event,
    reduce_agent_event,
    reduce_agent_events,
)

CALL = {"type": "tool-call", "toolCallId": "c1", "name": "refund", "input": {"order_id": 2**70}}
RESULT = {"type": "tool-result", "toolCallId": "c1", "name": "refund", "output": {"snake_key": None}}
NOW = "2030-01-02T03:04:05Z"


def text(value, kind="text"):
    return {"type": kind, "text": value}


def delta(value, kind="text", message="m1"):
    return {"type": "message.part.delta", "messageId": message, "part": text(value, kind)}


def completed(content, status="complete", message="m1"):
    return {
        "type": "message.completed",
        "messageId": message,
        "role": "assistant",
        "content": content,
        "status": status,
    }


def events(*payloads, run="r"):
    envelope = {"protocolVersion": 1, "runId": run, "sessionId": "s", "phaseId": "p", "timestamp": NOW}
    return [
        parse_agent_event({**envelope, "eventId": str(n), "sequence": n, "logicalSequence": n, **payload})
        for n, payload in enumerate(payloads, 1)
    ]


RUN = events(
    {"type": "run.started"},
    {"type": "message.started", "messageId": "m1", "role": "assistant"},
    delta("Hm", "reasoning"),
    delta("One "),
    delta("moment."),
    completed([text("One moment."), CALL]),
    {"type": "tool.called", "toolCall": CALL},
    {
        "type": "interrupt.required",
        "interrupt": {"interruptId": "i", "prompt": "?", "actions": [{"approvalId": "a", "toolCall": CALL}]},
    },
    {
        "type": "interrupt.resolved",
        "interruptId": "i",
        "decisions": [{"approvalId": "a", "approved": True, "input": {"order_id": 1}, "decidedAt": NOW}],
    },
    {"type": "agent.changed", "agent": "billing"},
    {"type": "tool.progress", "toolCallId": "c1", "content": [text("half")]},
    {"type": "tool.progress", "toolCallId": "c1", "content": [text("all")]},
    {"type": "tool.completed", "result": RESULT},
    {
        "type": "tool.failed",
        "error": {"toolCallId": "c2", "name": "x", "code": "tool_unknown", "message": "No."},
    },
    {"type": "usage.updated", "usage": {"requests": 1}},
    delta("Lost", message="m2"),
    {"type": "message.part.added", "messageId": "m2", "part": {"type": "custom", "name": "web_search_call"}},
    completed([], "discarded", "m2"),
    {"type": "run.completed", "finishReason": "stop", "content": [], "usage": {"requests": 2}},
)
ENDINGS = events(
    {"type": "run.failed", "code": "x", "message": "Down."}, {"type": "run.cancelled", "reason": "."}
)


def test_all_events_round_trip_as_camel_case_json_that_fits_the_schema():
    schema = export_json_schema()
    for event in RUN + ENDINGS:
        wire = event.model_dump_json()
        assert parse_agent_event(wire) == event
        assert '"logicalSequence"' in wire
        jsonschema.validate(json.loads(wire), schema)
    assert {event.type for event in RUN + ENDINGS} == set(AgentEventType)
    assert len(get_args(get_args(AgentEvent)[0])) == len(AgentEventType) == 16
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"type": "run.started"}, schema)


def test_the_schema_can_be_printed():
    printed = subprocess.check_output([sys.executable, "-m", "agentdock_contracts"])
    assert {"RunResult", "Part", "ApprovalDecision", "AgentReducerState"} <= json.loads(printed)[
        "$defs"
    ].keys()


@pytest.mark.parametrize("change", [{"type": "run.exploded"}, {"protocolVersion": 2}, {"sequence": "first"}])
def test_an_unknown_event_or_version_is_refused(change):
    with pytest.raises(ValueError, match="validation error"):
        parse_agent_event(json.dumps(RUN[0].model_dump(mode="json") | change))


def test_every_kind_of_part_round_trips():
    media = [{"type": kind, "url": "https://example.com/a"} for kind in ("image", "audio", "video", "file")]
    others = [{"type": "citation", "title": "A"}, {"type": "custom", "name": "chart", "data": [1]}]
    message = Message(
        role="user", content=[text("a"), text("b", "reasoning"), text("c"), CALL, RESULT, *media, *others]
    )

    assert Message.model_validate_json(message.model_dump_json()) == message
    assert (message.text, len({part.type for part in message.content})) == ("ac", 10)


def test_media_has_one_source():
    assert ImagePart(data=b"\xff", media_type="image/png").data == "/w=="
    for fields in ({}, {"data": "/w=="}, {"data": "/w==", "url": "u", "media_type": "image/png"}):
        with pytest.raises(ValidationError):
            ImagePart(**fields)


def test_unknown_usage_is_not_zero():
    total = Usage(requests=1, input_tokens=5) + Usage(requests=1, unreported_requests=1)
    assert total == Usage(requests=2, unreported_requests=1, input_tokens=5, cost=None)


def test_a_results_exception_is_never_serialized():
    result = RunResult(run_id="r", session_id="s", status="failed", exception=ValueError("hunter2"))
    assert "hunter2" not in result.model_dump_json() + repr(result)


def test_errors_cross_process_boundaries():
    error = pickle.loads(pickle.dumps(ApprovalPendingError("Waits.", run_id="r")))
    assert (str(error), error.code, error.run_id) == ("Waits.", "approval_pending", "r")


def test_the_state_follows_the_run():
    streaming = reduce_agent_events(RUN[:5])
    assert (streaming.status, streaming.messages[0].status) == ("running", "streaming")
    assert [(part.type, part.text) for part in streaming.messages[0].content] == [
        ("reasoning", "Hm"),
        ("text", "One moment."),
    ]

    waiting = reduce_agent_events(RUN[:8])
    assert (waiting.status, waiting.interrupt.actions[0].approval_id) == ("waiting_for_approval", "a")
    assert [part.type for part in waiting.messages[0].content] == ["text", "tool-call"]

    done = reduce_agent_events(RUN)
    assert (done.status, done.interrupt, done.usage.requests, len(done.messages)) == ("completed", None, 2, 1)
    assert [part.text for part in done.tool_progress["c1"]] == ["half", "all"]
    assert (done.tool_calls[0].input, done.tool_results[0].output) == ({"order_id": 1}, {"snake_key": None})
    assert done.tool_errors[0].code == "tool_unknown"


@pytest.mark.parametrize(("ending", "status", "error"), [(0, "failed", "Down."), (1, "cancelled", None)])
def test_an_end_clears_the_interrupt(ending, status, error):
    state = reduce_agent_events([*RUN[:8], ENDINGS[ending].model_copy(update={"logical_sequence": 10**9})])
    assert (state.status, state.error, state.interrupt) == (status, error, None)


@given(st.lists(st.sampled_from(RUN)))
def test_one_by_one_equals_all_at_once_and_changes_no_earlier_state(stream):
    state = create_agent_reducer_state()
    for event in stream:
        before = state.model_copy(deep=True)
        after = reduce_agent_event(state, event)
        assert state == before
        assert (after is state) == (event.logical_sequence <= state.logical_sequence)
        state = after
    assert state == reduce_agent_events(stream)


def test_another_runs_event_is_an_error():
    with pytest.raises(InvalidArgumentError, match="new state for each run"):
        reduce_agent_event(reduce_agent_events(RUN), events({"type": "run.started"}, run="other")[0])


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (float("nan"), None),
        (date(2031, 5, 4), "2031-05-04"),
        ({7}, [7]),
        ({7: 1, None: 2}, {"7": 1, "null": 2}),
    ],
)
def test_what_json_lacks_is_converted_unless_cleaning_is_strict(value, plain):
    assert clean_json({"a": (value, "\ud800")}) == {"a": [plain, "\ufffd"]}
    with pytest.raises(InvalidValueError):
        clean_json({"a": (value,)}, strict=True)
