"""Turns entries into events, for a live run and for a replay alike.

Events are numbered by counting them, so which events an entry gives is part of the stored format.
"""

from collections.abc import Sequence
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any, TypeAlias

import agentdock_contracts as contracts
from agentdock_contracts import AgentEvent, TextPart, Usage
from agentdock_models import DeltaKind

from .entries import CallAnswered, Deltas, Ended, Entry, PhaseOpened, Replied
from .run_state import RunState, detached, failure_of

Told: TypeAlias = AgentEvent | tuple[int, str, DeltaKind, str, int]
"""An event, or the makings of a delta's: its logical sequence, message id, kind, text and time.

A plain tuple takes far less memory than an event and none of the garbage collector's time, and a run that
nobody streams never builds its deltas.
"""


class Narrator:
    """The events of one phase. Tell it each entry after the run has applied it."""

    def __init__(self, run: RunState, session_id: str, phase: PhaseOpened) -> None:
        self.next_sequence = phase.first_sequence
        self._run = run
        self._session_id = session_id
        self._phase = phase
        self._message_id = ""
        self._usage: Usage | None = None
        self._time = (0, datetime.fromtimestamp(0, UTC))

    def tell(self, entry: Entry) -> Sequence[Told]:
        at = entry.at
        match entry.kind:
            case "phase" if not entry.closing:
                return [self._event(contracts.RunStartedEvent, at)]
            case "opened":
                self._message_id = self._run.next_message_id
                return [
                    self._event(
                        contracts.MessageStartedEvent, at, message_id=self._message_id, role="assistant"
                    )
                ]
            case "deltas":
                return self._deltas(entry)
            case "part":
                fields = {"message_id": self._message_id, "part": entry.part}
                return [self._event(contracts.MessagePartAddedEvent, at, **fields)]
            case "reply":
                return self._reply(entry)
            case "progress":
                content = [TextPart(text=entry.text)]
                return [
                    self._event(contracts.ToolProgressEvent, at, tool_call_id=entry.call_id, content=content)
                ]
            case "heard" if heard := self._run.heard:
                who = {"message_id": heard.message_id, "role": "user"}
                started = self._event(contracts.MessageStartedEvent, at, **who)
                whole = {"content": heard.content, "status": "complete"}
                return [started, self._event(contracts.MessageCompletedEvent, at, **who, **whole)]
            case "switched":
                return [self._event(contracts.AgentChangedEvent, at, agent=entry.agent)]
            case "woken":
                return [self._event(contracts.ToolCalledEvent, at, tool_call=detached([entry.call])[0])]
            case "answer":
                return self._answer(entry)
            case "paused":
                usage = self._usage_updated(at)
                return [
                    usage,
                    self._event(contracts.InterruptRequiredEvent, at, interrupt=deepcopy(entry.interrupt)),
                ]
            case "resolved":
                answers = {"interrupt_id": entry.interrupt_id, "decisions": deepcopy(entry.decisions)}
                return [self._event(contracts.InterruptResolvedEvent, at, **answers)]
            case "ended":
                untold = self._run.usage.requests and self._run.usage is not self._usage
                return [*([self._usage_updated(at)] if untold else []), self._end(entry)]
        return []

    def delta(self, kind: DeltaKind, text: str, at: int) -> Told:
        self.next_sequence += 1
        return (self.next_sequence - 1, self._message_id, kind, text, at)

    def build(self, told: Told) -> AgentEvent:
        if not isinstance(told, tuple):
            return told
        logical, message_id, kind, text, at = told
        fields = self._envelope(logical, at)
        fields["messageId"], fields["part"] = message_id, {"type": kind, "text": text}
        return contracts.MessagePartDeltaEvent.model_validate(fields)

    def _deltas(self, entry: Deltas) -> list[Told]:
        events, start = [], 0
        for length, delay in zip(entry.lengths, entry.delays, strict=True):
            events.append(self.delta(entry.part, entry.text[start : start + length], entry.at + delay))
            start += length
        return events

    def _reply(self, entry: Replied) -> list[AgentEvent]:
        content = detached(entry.content)
        completed = self._event(
            contracts.MessageCompletedEvent,
            entry.at,
            message_id=self._run.message_id,
            role="assistant",
            content=content,
            status=entry.status,
        )
        if entry.finish_reason is None:
            return [completed]
        calls = [part for part in content if part.type == "tool-call"]
        called = [self._event(contracts.ToolCalledEvent, entry.at, tool_call=call) for call in calls]
        return [completed, *(called or [self._usage_updated(entry.at)])]

    def _answer(self, entry: CallAnswered) -> list[AgentEvent]:
        if entry.result.error_code:
            event = self._event(contracts.ToolFailedEvent, entry.at, error=failure_of(entry.result))
        else:
            event = self._event(contracts.ToolCompletedEvent, entry.at, result=entry.result)
        return [event] if self._run.unanswered else [event, self._usage_updated(entry.at)]

    def _end(self, entry: Ended) -> AgentEvent:
        if entry.status == "failed":
            return self._event(contracts.RunFailedEvent, entry.at, code=entry.code, message=entry.message)
        if entry.status == "cancelled":
            return self._event(contracts.RunCancelledEvent, entry.at, reason=entry.message)
        reply = self._run.last_reply
        reason, content = (reply.finish_reason, reply.content) if reply else ("stop", [])
        fields = {"finish_reason": reason, "content": content, "usage": self._run.usage}
        return self._event(contracts.RunCompletedEvent, entry.at, **fields)

    def _usage_updated(self, at: int) -> AgentEvent:
        self._usage = self._run.usage
        return self._event(contracts.UsageUpdatedEvent, at, usage=self._usage)

    def _event(self, kind: type[AgentEvent], at: int, **payload: Any) -> AgentEvent:
        self.next_sequence += 1
        return kind.model_validate(self._envelope(self.next_sequence - 1, at) | payload)

    def _envelope(self, logical: int, at: int) -> dict[str, Any]:
        """In camelCase, which pydantic looks for first."""
        phase = self._phase
        if at != self._time[0]:
            self._time = (at, datetime.fromtimestamp(at / 1000, UTC))
        return {
            "eventId": f"{phase.phase_id}-{logical}",
            "runId": self._run.opened.run_id,
            "sessionId": self._session_id,
            "phaseId": phase.phase_id,
            "sequence": logical - phase.first_sequence + 1,
            "logicalSequence": logical,
            "timestamp": self._time[1],
        }
