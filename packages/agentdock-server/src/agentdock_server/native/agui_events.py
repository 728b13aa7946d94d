"""Tells a run's events in AG-UI's terms."""

from collections.abc import Iterator, Sequence
from typing import Any

from ag_ui import core as ui
from pydantic_core import to_json

from agentdock_contracts import AgentEvent, ApprovalRequest, Message, MessageCompletedEvent, ToolCall, text_of

from ..failures import public_failure

_REASONS = {"approval": "tool_call", "question": "input_required", "client_tool": "client_tool"}


class Translator:
    """Follows one AG-UI run, which lasts until the agent's run ends or pauses."""

    def __init__(self, thread_id: str, run_id: str, answer_schema: dict[str, Any]) -> None:
        self.misled = False
        """Whether text was sent that has since been withdrawn. Only a snapshot can take it back."""
        self._thread_id = thread_id
        self._run_id = run_id
        self._answer_schema = answer_schema
        self._message_id: str | None = None
        self._text: list[str] = []
        self._reasoning_id: str | None = None

    def translate(self, event: AgentEvent) -> Iterator[ui.BaseEvent]:
        match event.type:
            case "message.completed" if event.role == "user":
                yield ui.TextMessageStartEvent(message_id=event.message_id, role="user")
                if text := text_of(event.content):
                    yield ui.TextMessageContentEvent(message_id=event.message_id, delta=text)
                yield ui.TextMessageEndEvent(message_id=event.message_id)
            case "agent.changed":
                yield ui.CustomEvent(name="agent.changed", value={"agent": event.agent})
            case "message.started" if event.role == "assistant":
                self._message_id = event.message_id
            case "message.part.delta" if event.part.type == "reasoning" and event.part.text:
                yield from self._reason(event.event_id, event.part.text)
            case "message.part.delta" if event.part.type == "text" and event.part.text:
                yield from self._say(event.message_id, event.part.text)
            case "message.completed":
                yield from self._complete(event)
            case "tool.called":
                call, call_id = event.tool_call, event.tool_call.tool_call_id
                yield ui.ToolCallStartEvent(
                    tool_call_id=call_id, tool_call_name=call.name, parent_message_id=self._message_id
                )
                yield ui.ToolCallArgsEvent(tool_call_id=call_id, delta=_as_text(call.input))
                yield ui.ToolCallEndEvent(tool_call_id=call_id)
            case "tool.progress":
                progress = {"toolCallId": event.tool_call_id, "text": text_of(event.content)}
                yield ui.CustomEvent(name="tool.progress", value=progress)
            case "tool.completed":
                yield _result(event.event_id, event.result.tool_call_id, event.result.output)
            case "tool.failed":
                failure = {"error": event.error.code, "message": event.error.message}
                yield _result(event.event_id, event.error.tool_call_id, failure)

    def ending(self, event: AgentEvent) -> ui.BaseEvent | None:
        """The last event of the AG-UI run, if `event` ends it."""
        outcome: ui.RunFinishedOutcome
        match event.type:
            case "run.failed":
                message = public_failure(event.run_id, event.code, event.message)
                return ui.RunErrorEvent(code=event.code, message=message)
            case "run.completed":
                outcome = ui.RunFinishedSuccessOutcome()
            case "run.cancelled":
                outcome = ui.RunFinishedCancelledOutcome()
            case "interrupt.required":
                interrupts = [self._interrupt(request) for request in event.interrupt.actions]
                outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
            case _:
                return None
        return ui.RunFinishedEvent(thread_id=self._thread_id, run_id=self._run_id, outcome=outcome)

    def _reason(self, new_id: str, text: str) -> Iterator[ui.BaseEvent]:
        if self._reasoning_id is None:
            self._reasoning_id = new_id
            yield ui.ReasoningStartEvent(message_id=new_id)
            yield ui.ReasoningMessageStartEvent(message_id=new_id, role="reasoning")
        yield ui.ReasoningMessageContentEvent(message_id=self._reasoning_id, delta=text)

    def _end_reasoning(self) -> Iterator[ui.BaseEvent]:
        if self._reasoning_id:
            yield ui.ReasoningMessageEndEvent(message_id=self._reasoning_id)
            yield ui.ReasoningEndEvent(message_id=self._reasoning_id)
            self._reasoning_id = None

    def _say(self, message_id: str, text: str) -> Iterator[ui.BaseEvent]:
        yield from self._end_reasoning()
        if not self._text:
            yield ui.TextMessageStartEvent(message_id=message_id, role="assistant")
        self._text.append(text)
        yield ui.TextMessageContentEvent(message_id=message_id, delta=text)

    def _complete(self, event: MessageCompletedEvent) -> Iterator[ui.BaseEvent]:
        yield from self._end_reasoning()
        sent, whole = "".join(self._text), "" if event.status == "discarded" else text_of(event.content)
        if not whole.startswith(sent):
            self.misled = True
        elif whole != sent:
            yield from self._say(event.message_id, whole[len(sent) :])
        if self._text:
            self._text = []
            yield ui.TextMessageEndEvent(message_id=event.message_id)

    def _schema_of(self, request: ApprovalRequest) -> dict[str, Any]:
        if request.kind == "approval":
            return self._answer_schema
        output = dict(request.output_schema or {})
        # References start from the root of the whole schema.
        definitions = {"$defs": output.pop("$defs")} if "$defs" in output else {}
        properties = {"approved": {"type": "boolean"}, "output": output}
        return {"type": "object", "properties": properties, "required": ["approved"], **definitions}

    def _interrupt(self, request: ApprovalRequest) -> ui.Interrupt:
        question = request.prompt or f"Run {request.tool_call.name}?"
        return ui.Interrupt(
            id=request.approval_id,
            reason=_REASONS[request.kind],
            message=f"{question} {request.warning}" if request.warning else question,
            tool_call_id=request.tool_call.tool_call_id,
            response_schema=self._schema_of(request),
            expires_at=request.expires_at.isoformat() if request.expires_at else None,
            # A child agent's call has no events of its own, and defaults are filled in only here.
            metadata={"name": request.tool_call.name, "input": request.defaults | request.tool_call.input},
        )


def snapshot(messages: Sequence[Message]) -> ui.MessagesSnapshotEvent:
    """The session's text, calls and results, to replace what the client has."""
    told: list[ui.Message] = []
    for position, message in enumerate(messages):
        message_id = message.message_id or f"message-{position}"
        if message.role == "user":
            told.append(ui.UserMessage(id=message_id, content=message.text))
        elif message.role == "assistant":
            calls = [_call(part) for part in message.content if part.type == "tool-call"]
            told.append(ui.AssistantMessage(id=message_id, content=message.text, tool_calls=calls or None))
        told += [
            ui.ToolMessage(
                id=f"{message_id}-{part.tool_call_id}",
                tool_call_id=part.tool_call_id,
                content=_as_text(part.output),
                error=part.error_code,
            )
            for part in message.content
            if part.type == "tool-result"
        ]
    return ui.MessagesSnapshotEvent(messages=told)


def _call(call: ToolCall) -> ui.ToolCall:
    function = ui.FunctionCall(name=call.name, arguments=_as_text(call.input))
    return ui.ToolCall(id=call.tool_call_id, function=function)


def _result(message_id: str, call_id: str, output: object) -> ui.ToolCallResultEvent:
    return ui.ToolCallResultEvent(
        message_id=message_id, tool_call_id=call_id, content=_as_text(output), role="tool"
    )


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value).decode()
