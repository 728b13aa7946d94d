"""Reads an AG-UI request as a run or a resume."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from ag_ui import core as ui
from pydantic import StrictBool, ValidationError, field_validator

from agentdock_contracts import (
    InvalidArgumentError,
    InvalidResumeError,
    Json,
    RunNotFoundError,
    RunStream,
    SessionNotFoundError,
)

from .agui_events import Translator, snapshot
from .bodies import Body, Decision, Id, RunRequest
from .callers import Caller
from .errors import describe, explain
from .service import Service


class Input(ui.RunAgentInput):
    """AG-UI's `RunAgentInput`. The server keeps the conversation, so only the last message is read."""

    thread_id: Id
    run_id: Id

    @field_validator("tools", "context", "state")
    @classmethod
    def _is_empty(cls, value: object) -> object:
        if value:
            raise ValueError("this agent takes its tools, context and state from the server alone")
        return value

    @field_validator("messages")
    @classmethod
    def _has_no_instructions(cls, messages: list[ui.Message]) -> list[ui.Message]:
        if any(message.role in ("system", "developer") for message in messages):
            raise ValueError("the server sets the instructions, so send no system or developer message")
        return messages


class Answer(Body):
    """The answer to an interrupt. `output` answers a question, or is the result of a client's tool."""

    approved: StrictBool
    reason: str | None = None
    edited_args: dict[str, Any] | None = None
    output: Json = None


async def run(service: Service, caller: Caller, request: Input) -> AsyncIterator[bytes]:
    """Start or resume, which raises if it is refused, and return the frames that follow."""
    try:
        decisions = [_decision(entry) for entry in request.resume or ()]
        start = None if decisions else _run_request(request)
    except ValidationError as error:
        field = "resume.payload" if request.resume else "messages"
        raise InvalidArgumentError(f"Invalid {field}. {describe(error.errors())}") from None
    if start:
        events = await service.start(caller, start)
    else:
        events = await service.resume(caller, await _last_run(service, caller, request.thread_id), decisions)
    frames = _translated(service, caller, request, events)
    return (b"data: %b\n\n" % event.model_dump_json(by_alias=True).encode() async for event in frames)


async def _translated(
    service: Service, caller: Caller, request: Input, events: RunStream
) -> AsyncIterator[ui.BaseEvent]:
    translator = Translator(request.thread_id, request.run_id, Answer.model_json_schema())
    yield ui.RunStartedEvent(thread_id=request.thread_id, run_id=request.run_id)
    try:
        async for event in events:
            for translation in translator.translate(event):
                yield translation
            if ending := translator.ending(event):
                if translator.misled:
                    # A reviewer who resumes the run may not read the rest of its session.
                    with suppress(SessionNotFoundError):
                        session = await service.agent.get_session(request.thread_id, **caller.scope)
                        yield snapshot(session.messages if session else [])
                yield ending
                return
    except Exception as error:
        _, problem = explain(error)
        yield ui.RunErrorEvent(code=problem.code, message=problem.detail)


async def _last_run(service: Service, caller: Caller, session_id: str) -> str:
    """The run that paused last. After a repeated request it may have gone on since."""
    history = await service.agent.get_session_history(session_id, limit=1, session_namespace=caller.namespace)
    with suppress(RunNotFoundError):
        if history.checkpoints:
            return (await service.find(caller, history.checkpoints[0].run_id)).run_id
    # For someone else's thread this raises that there is none.
    await service.agent.get_session_history(session_id, limit=1, **caller.scope)
    raise InvalidResumeError(f"Thread {session_id!r} has no interrupt to resume.")


def _decision(entry: ui.ResumeEntry) -> Decision:
    answer = Answer.model_validate(entry.payload if entry.status == "resolved" else {"approved": False})
    return Decision(
        approval_id=entry.interrupt_id,
        approved=answer.approved,
        reason=answer.reason,
        input=answer.edited_args,
        output=answer.output,
    )


def _run_request(request: Input) -> RunRequest:
    last = request.messages[-1] if request.messages else None
    if not isinstance(last, ui.UserMessage):
        raise InvalidArgumentError("messages must end with a user's message, unless resume is given.")
    prompt = last.content if isinstance(last.content, str) else [_part(part) for part in last.content]
    return RunRequest.model_validate(
        {"session_id": request.thread_id, "run_id": request.run_id, "prompt": prompt}
    )


def _part(part: ui.ContentPart) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    if part.source.type == "file":
        raise InvalidArgumentError("messages: a provider's file id isn't supported. Send data or a URL.")
    kind = "file" if part.type == "document" else part.type
    return {"type": kind, part.source.type: part.source.value, "media_type": part.source.mime_type}
