"""Typed questions that a tool asks in the middle of a call. The run's journal is their only state."""

import json
from asyncio import Event
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, Generic, NoReturn
from weakref import WeakKeyDictionary

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from typing_extensions import TypeForm, TypeVar

from agentdock import ApprovalRequest, InvalidArgumentError, ToolCall, ToolContext, ToolError
from agentdock_contracts import Json, RecordedDecision

from .durations import DurationLike, positive_duration

Payload = TypeVar("Payload", default=Any)
Answer = TypeVar("Answer", default=Any)

CALL_PREFIX = "hook:"
UNANSWERED: dict[str, Json] = {"unanswered": True}
"""A resume needs a decision for every request. With this as its `input`, a hook goes on waiting."""
_ANY: Any = Any
_NO_DEFAULT: Any = object()
_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)
_MAX_TIMEOUT = timedelta(days=3650)


class HookRejectedError(ToolError):
    """Raised by `wait` for a rejection. Unless the tool catches it, the model is told the reason."""


class HookTimeoutError(ToolError):
    """Raised by `wait` when the time of a hook with no default has run out."""


@dataclass(frozen=True, kw_only=True)
class PendingHook:
    """A question that waits for its answer."""

    id: str
    name: str
    description: str
    payload: Json
    answer_schema: dict[str, Json]
    expires_at: datetime | None
    run_id: str
    session_id: str
    principal: str | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Hook(Generic[Payload, Answer]):
    """A kind of question. Make one with `define_hook`."""

    name: str
    description: str
    timeout: timedelta | None
    _payload: TypeAdapter[Payload]
    _answer: TypeAdapter[Answer]
    _default: bytes | None
    _asked: WeakKeyDictionary[Event, Counter[str]] = field(default_factory=WeakKeyDictionary)
    """How often each entry of a tool has asked each question. An entry is known by its signal."""

    async def wait(self, ctx: ToolContext[Any], payload: Payload) -> Answer:
        """Pause the run until the question is answered, by any process, or its time runs out.

        The tool is then entered again from its first line, and this returns at once. If the payload has
        changed meanwhile, the question is asked again.
        """
        if not isinstance(ctx, ToolContext):
            raise InvalidArgumentError("Call wait(ctx, payload) in a tool, with the tool's ToolContext.")
        data = json.loads(_as_json(self._payload, payload, f"The payload of hook {self.name!r}"))
        question = self._identify(ctx, data)
        answers = [each for each in ctx.all_decisions if question_of(each.approval_id) == question]
        if not answers:
            self._ask(ctx, question, data, 0, datetime.now(UTC) + self.timeout if self.timeout else None)
        last, deadline = answers[-1], _deadline_of(answers[-1].approval_id)
        # Format 1 stored a timeout as a rejection, so there only its time tells them apart.
        if last.outcome == "expired" or (deadline and last.decided_at >= deadline):
            if self._default is None:
                raise HookTimeoutError(f"Nobody answered {self.name} in time.")
            return self._answer.validate_json(self._default)
        if last.outcome == "rejected":
            if last.input == UNANSWERED:
                self._ask(ctx, question, data, len(answers), deadline)
            raise HookRejectedError(f"{self.name} was rejected. {last.reason or ''}".strip())
        try:
            return self._answer.validate_json(_answer_in(last), strict=True)
        except ValidationError as error:
            warning = f"The answer to {self.name} has the wrong type. {_cause(error)}"
            self._ask(ctx, question, data, len(answers), deadline, warning)

    def _identify(self, ctx: ToolContext[Any], payload: Json) -> str:
        """The same in every process that enters the call, and different for each question that it asks."""
        subject = json.dumps([ctx.run_id, ctx.tool_call_id, self.name, payload], sort_keys=True)
        asked = self._asked.setdefault(ctx.signal, Counter())
        asked[subject] += 1
        return sha256(f"{ctx.idempotency_key}{subject}{asked[subject]}".encode()).hexdigest()[:24]

    def _ask(
        self,
        ctx: ToolContext[Any],
        question: str,
        payload: Json,
        attempt: int,
        deadline: datetime | None,
        warning: str | None = None,
    ) -> NoReturn:
        # A tool gets decisions back but not their requests, so the id carries the deadline.
        due = (deadline - _EPOCH) // _MILLISECOND if deadline else 0
        approval_id = f"hook_{question}_{attempt}_{due}"
        input = {
            "description": self.description,
            "payload": payload,
            "answerSchema": self._answer.json_schema(),
        }
        ctx.suspend(
            ApprovalRequest(
                approval_id=approval_id,
                tool_call=ToolCall(tool_call_id=ctx.tool_call_id, name=CALL_PREFIX + self.name, input=input),
                warning=warning,
                expires_at=_deadline_of(approval_id),
            )
        )


def define_hook(
    *,
    name: str,
    description: str = "",
    payload: TypeForm[Payload] = _ANY,
    answer: TypeForm[Answer] = _ANY,
    timeout: DurationLike | None = None,
    default: Answer = _NO_DEFAULT,
) -> Hook[Payload, Answer]:
    """Define a question. `payload` and `answer` are any types that pydantic validates and writes as JSON.

    After `timeout`, `wait` returns `default`, or raises `HookTimeoutError` if there is none.
    """
    if not isinstance(name, str) or not name.strip():
        raise InvalidArgumentError("A hook's name must be text, such as 'purchase-approval'.")
    if timeout is None and default is not _NO_DEFAULT:
        raise InvalidArgumentError(f"The default of hook {name!r} needs a timeout.")
    limit = None if timeout is None else positive_duration("timeout", timeout)
    if limit and limit > _MAX_TIMEOUT:
        raise InvalidArgumentError(f"The timeout of hook {name!r} is over {_MAX_TIMEOUT.days:,} days.")
    try:
        payloads, answers = TypeAdapter(payload), TypeAdapter(answer)
        answers.json_schema()
    except PydanticUserError as error:
        raise InvalidArgumentError(f"A type of hook {name!r} has no JSON form. {error.message}") from None
    fallback = None if default is _NO_DEFAULT else _as_json(answers, default, f"The default of hook {name!r}")
    return Hook(
        name=name,
        description=description,
        timeout=limit,
        _payload=payloads,
        _answer=answers,
        _default=fallback,
    )


def question_of(approval_id: str) -> str | None:
    """What stays the same when a hook asks again, or `None` if this is another kind of request."""
    parts = approval_id.split("_")
    return parts[1] if len(parts) == 4 and parts[0] == "hook" else None


def _deadline_of(approval_id: str) -> datetime | None:
    due = int(approval_id.rpartition("_")[2])
    return _EPOCH + due * _MILLISECOND if due else None


def _answer_in(decision: RecordedDecision) -> str:
    """A plain approval, from a client that knows nothing of hooks, answers `True`."""
    return json.dumps(True if decision.input is None else decision.input.get("answer"))


def _as_json(kind: TypeAdapter[Any], value: object, subject: str) -> bytes:
    try:
        return kind.dump_json(kind.validate_python(value), by_alias=True)
    except ValueError as error:
        cause = _cause(error) if isinstance(error, ValidationError) else "It has no JSON form."
        raise InvalidArgumentError(f"{subject} has the wrong type. {cause}") from None


def _cause(error: ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    return f"{place}: {first['msg']}." if place else f"{first['msg']}."
