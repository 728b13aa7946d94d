"""One run, as its entries tell it."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from agentdock_contracts import (
    ApprovalRequest,
    Message,
    Part,
    ReasoningPart,
    RecordedDecision,
    Role,
    RunResult,
    TextPart,
    ToolCall,
    ToolFailure,
    ToolResult,
    Usage,
)
from agentdock_models import DeltaKind

from .background import notice
from .entries import (
    Backgrounded,
    CallAnswered,
    CallStarted,
    CallSuspended,
    Copied,
    Delegated,
    Effect,
    Ended,
    Entry,
    Noted,
    Paused,
    Replied,
    RunOpened,
    Steered,
    Woken,
)

CRASH_JUMP = 1_000_000_000
"""How far `logical_sequence` jumps after a crash: past any event that was sent but not stored."""

_NO_USAGE = Usage()
_STORED = object()


@dataclass(slots=True, kw_only=True)
class CallState:
    """One call, from the model's request to its answer."""

    call: ToolCall
    message_id: str
    request: ApprovalRequest | None = None
    approval: RecordedDecision | None = None
    edited: bool = False
    started: CallStarted | None = None
    running: bool = False
    """It was entered and has neither answered nor suspended. Seen by a later phase, this means a crash."""
    suspended: CallSuspended | None = None
    decisions: list[RecordedDecision] = field(default_factory=list)
    """The answers to its latest suspension."""
    all_decisions: list[RecordedDecision] = field(default_factory=list)
    delegated: dict[str, Delegated] = field(default_factory=dict)
    """By key, the calls that child agents have made for it."""
    notes: dict[str, Noted] = field(default_factory=dict)
    elapsed: float = 0
    """Seconds of its timeout that its earlier entries used."""
    woken: Woken | None = None
    """It comes from the background."""
    backgrounded: Backgrounded | None = None
    reused: list[Effect] = field(default_factory=list)
    answer: CallAnswered | None = None

    @property
    def questions(self) -> list[ApprovalRequest]:
        """What it is suspended on, until that is answered."""
        return self.suspended.requests if self.suspended and not self.decisions else []


class RunState:
    """Only `apply` changes it, so a live run and one that is read back are the same."""

    def __init__(self, opened: RunOpened, position: int) -> None:
        self.opened = opened
        self.position = position
        self.prompt = self._message(f"{opened.uid}-0", "user", opened.prompt, opened)
        self.timeline: list[Message | CallState] = [self.prompt] if opened.prompt else []
        self.turn: dict[str, CallState] = {}
        """The calls of the latest reply."""
        self.unanswered = 0
        self.draft: list[tuple[DeltaKind, str]] | None = None
        """The text of the reply that is being streamed."""
        self.reply: Message | None = None
        """The latest assistant message."""
        self.last_reply: Replied | None = None
        self.answered = False
        """The latest message is a finished reply with no calls, or there is nothing to tell the model."""
        self.steps = 0
        self.child_calls = 0
        """Model calls that its child agents have finished."""
        self.corrections = 0
        self.usage = _NO_USAGE
        self.unmeasured: set[str] = set()
        """The figures of `usage` that some finished call didn't report."""
        self.decisions: list[RecordedDecision] = []
        self.paused: Paused | None = None
        self.has_asked_approval = False
        self.ended: Ended | None = None
        self.steered: set[str] = set()
        self.unheard: list[Steered] = []
        self.heard: Message | None = None
        """The latest prompt that joined it."""
        self.reused: set[str] = set()
        """The keys of replaced calls whose results it has been given."""
        self.copied_effects: list[Effect] = []
        self.switched = False
        self.handed_over = False
        self.crashes = 0
        """How often a process took it up after the last one had died."""
        self._after_crash = 1
        self._ids = 0

    @property
    def next_sequence(self) -> int:
        """Where the events of the next phase begin."""
        return self.paused.next_sequence if self.paused else self._after_crash

    @property
    def message_id(self) -> str:
        """The id of the latest message, or of the one that was just discarded."""
        return f"{self.opened.uid}-{self._ids}"

    @property
    def next_message_id(self) -> str:
        """Known in advance, so that a message of which a crash left no trace can still be set right."""
        return f"{self.opened.uid}-{self._ids + 1}"

    @property
    def approval_requests(self) -> list[ApprovalRequest]:
        return deepcopy(self.paused.interrupt.actions) if self.paused else []

    def has_message(self, message_id: str | None) -> bool:
        """Whether it has that message, from the user."""
        return any(
            isinstance(each, Message) and each.message_id == message_id and each.role == "user"
            for each in self.timeline
        )

    def open_calls(self) -> list[CallState]:
        return [state for state in self.turn.values() if state.answer is None]

    def apply(self, entry: Entry) -> None:
        match entry.kind:
            case "phase":
                self.crashes += self._after_crash > 1 and not (self.paused or self.handed_over)
                self._after_crash, self.handed_over = entry.first_sequence + CRASH_JUMP, False
            case "opened":
                self.draft = []
            case "deltas":
                assert self.draft is not None
                self.draft.append((entry.part, entry.text))
            case "reply":
                self._replied(entry)
            case "started":
                state = self.turn[entry.call_id]
                state.started, state.running = entry, True
            case "answer":
                state = self.turn[entry.result.tool_call_id]
                state.answer = entry
                self.unanswered -= 1
                self.answered = bool(state.woken and (state.backgrounded or state.woken.cancelled))
            case "ended":
                self.ended, self.paused = entry, None
            case "suspended":
                state = self.turn[entry.call_id]
                state.suspended, state.running, state.decisions = entry, False, []
                state.elapsed = entry.elapsed
            case "noted":
                self.turn[entry.call_id].notes[entry.name] = entry
            case "background":
                self.turn[entry.call_id].backgrounded = entry
            case "woken":
                state = CallState(
                    call=entry.call, message_id=entry.message_id, woken=entry, started=entry.started
                )
                self.turn, self.unanswered = {entry.call.tool_call_id: state}, 1
                self.timeline.append(state)
            case "reused":
                self.turn[entry.call_id].reused.append(entry.effect)
                self.reused.add(entry.effect.key)
            case "steered":
                self.steered.add(entry.id)
                self.unheard.append(entry)
            case "heard":
                self._ids += 1
                self.answered = False
                self.heard = self._message(self.message_id, "user", self.unheard.pop(0).prompt, entry)
                self.timeline.append(self.heard)
            case "switched":
                self.switched = True
            case "copied":
                self._copied(entry)
            case "handed_over":
                self.handed_over = True
            case "paused":
                self.paused = entry
                self.has_asked_approval |= any(each.kind == "approval" for each in entry.interrupt.actions)
            case "resolved":
                self._resolved(entry.decisions)
            case "spent":
                self._count(entry.usage, finished=entry.finished)
                # The run's own summaries and refused replies come between its turns of calls.
                self.child_calls += entry.finished and self.unanswered > 0
            case "delegated":
                self.turn[entry.call_id].delegated[entry.key] = entry
            case "correction":
                self._ids += 1
                self.corrections += 1
                self.answered = False
                content: list[Part] = [TextPart(text=entry.text)]
                self.timeline.append(self._message(self.message_id, "system", content, entry))

    def _message(
        self, message_id: str, role: Role, content: list[Part], entry: Entry, status: Any = "complete"
    ) -> Message:
        at = datetime.fromtimestamp(entry.at / 1000, UTC)
        return Message(
            message_id=message_id,
            role=role,
            content=content,
            status=status,
            created_at=at,
            run_id=self.opened.run_id,
        )

    def _copied(self, entry: Copied) -> None:
        own = {"run_id": self.opened.run_id}
        self.timeline += [
            each.model_copy(update={**own, "created_at": each.created_at or self.prompt.created_at})
            for each in entry.messages
        ]
        self.copied_effects = [*(entry.effects or ()), *(entry.carried.replaced if entry.carried else ())]
        self.switched = entry.switched is not None

    def _count(self, usage: Usage, *, finished: bool) -> None:
        self.usage = usage if self.usage is _NO_USAGE else self.usage + usage
        if finished and usage.requests:
            self.unmeasured.update([figure for figure, value in vars(usage).items() if value is None])
            if usage.unpriced_requests:
                self.unmeasured.add("cost")

    def _replied(self, entry: Replied) -> None:
        self._ids += 1
        self.draft, self.last_reply = None, entry
        self._count(entry.usage, finished=entry.finish_reason is not None)
        self.steps += entry.finish_reason is not None
        if entry.status == "discarded":
            return
        message_id = self.message_id
        self.reply = self._message(message_id, "assistant", entry.content, entry, entry.status)
        calls = [part for part in entry.content if part.type == "tool-call"]
        self.turn = {
            call.tool_call_id: CallState(call=call, message_id=f"{message_id}-{index}")
            for index, call in enumerate(calls, 1)
        }
        self.unanswered = len(calls)
        self.answered = not calls and entry.status == "complete"
        self.timeline += [self.reply, *self.turn.values()]

    def _resolved(self, decisions: list[RecordedDecision]) -> None:
        assert self.paused is not None
        by_id = {decision.approval_id: decision for decision in decisions}
        for call_id, request in zip(self.paused.call_ids, self.paused.interrupt.actions, strict=True):
            if (decision := by_id.get(request.approval_id)) is None:
                continue
            state = self.turn[call_id]
            if state.suspended:
                state.decisions.append(decision)
                state.all_decisions.append(decision)
                continue
            state.request, state.approval = request, decision
            if decision.approved and decision.input is not None:
                state.call, state.edited = state.call.model_copy(update={"input": decision.input}), True
        self.decisions += decisions
        self.paused = None

    def drafted(self) -> list[Part]:
        """The text and reasoning that were streamed of the unfinished reply."""
        return [
            (TextPart if kind == "text" else ReasoningPart)(text="".join([text for _, text in pieces]))
            for kind, pieces in groupby(self.draft or (), key=lambda piece: piece[0])
        ]

    def forget_transcript(self) -> None:
        """For a reader that only tells events, so that its memory doesn't grow with the run."""
        self.timeline.clear()
        if self.draft:
            self.draft.clear()

    def messages(self) -> list[Message]:
        """The run's transcript, with results in the order of their calls."""
        messages = []
        for item in self.timeline:
            if isinstance(item, Message):
                messages.append(item)
            elif item.answer and item.woken:
                if not item.backgrounded:
                    content = notice(item.call, item.answer.result)
                    messages.append(self._message(self.prompt.message_id, "system", content, item.answer))
            elif item.answer:
                messages.append(self._message(item.message_id, "tool", [item.answer.result], item.answer))
        return messages

    def result(
        self, session_id: str, *, output: Any = _STORED, exception: Exception | None = None
    ) -> RunResult:
        """The result of a run that has ended or paused. Only the process that ran it has the keywords."""
        calls = [item for item in self.timeline if isinstance(item, CallState)]
        results = [state.answer.result for state in calls if state.answer]
        ended = self.ended
        return RunResult(
            run_id=self.opened.run_id,
            session_id=session_id,
            status=ended.status if ended else "waiting_for_approval",
            content=detached(self.reply.content) if self.reply else [],
            output=(ended and ended.output) if output is _STORED else output,
            exception=exception,
            messages=[_detached_message(message) for message in self.messages()],
            tool_calls=detached([state.call for state in calls]),
            tool_results=[result for result in results if result.error_code is None],
            tool_errors=[failure_of(result) for result in results if result.error_code],
            approval_requests=self.approval_requests,
            decisions=deepcopy(self.decisions),
            steps_completed=self.steps,
            usage=self.usage,
            finish_reason=self.last_reply.finish_reason if self.last_reply else None,
            error=ended.message if ended and ended.code else None,
            error_code=ended.code if ended else None,
        )


def detached(parts: Sequence[Any]) -> list[Any]:
    """Parts for the application, which may change a call's input without changing what runs."""
    return [
        part.model_copy(update={"input": deepcopy(part.input)}) if part.type == "tool-call" else part
        for part in parts
    ]


def _detached_message(message: Message) -> Message:
    if message.role == "tool":
        return message
    return message.model_copy(update={"content": detached(message.content)})


def failure_of(result: ToolResult) -> ToolFailure:
    assert result.error_code is not None
    return ToolFailure(
        tool_call_id=result.tool_call_id, name=result.name, code=result.error_code, message=result.output
    )
