"""What the next model call needs of a session, as its entries tell it."""

from typing import NamedTuple

from agentdock_contracts import Json, Message, TextPart, ToolResult
from agentdock_models import Conversation

from ..values import as_text
from .background import notice
from .entries import (
    CallAnswered,
    CallStarted,
    Delegated,
    Entry,
    Replied,
    RunOpened,
    Sent,
    Summarized,
    WaitingCall,
)
from .run_state import CallState, RunState

SUMMARY_ID = "summary"
_MAX_UNCERTAIN = 1000
_LEFT_OUT = "Its result is left out, because a request that held it was refused."


class Anchor(NamedTuple):
    """The provider's count for a request that held the first `messages` of the conversation."""

    tokens: int
    messages: int
    overhead: int


class SessionState:
    """The conversation that the model sees, and the latest run."""

    def __init__(self, incarnation: str, position: int) -> None:
        self.incarnation = incarnation
        self.base = position
        self.position = position
        """The next record of the journal."""
        self.checksum = b""
        """Of the record before `position`, to tell whether the journal is still the one that was read."""
        self.size = 0
        """Journal bytes since the last summary, as a measure of the memory that this holds."""
        self.conversation = Conversation()
        self.origins: list[int] = []
        """For each message of the conversation, the position of its run."""
        self.anchor: Anchor | None = None
        self.uncertain: dict[str, list[str]] = {}
        """By idempotency key, the fingerprints of calls that may or may not have taken effect."""
        self.options: tuple[dict[str, Json], int] | None = None
        """The latest options that were stored in full, and their position."""
        self.background: dict[str, WaitingCall] = {}
        """By call id."""
        self.sent: Sent | None = None
        self.run: RunState | None = None
        self._last_turn: dict[str, CallState] = {}
        """The calls whose results are the newest."""

    def apply(self, entry: Entry, position: int) -> None:
        if entry.kind == "run":
            self._opened(entry, position)
            return
        run = self.run
        assert run is not None
        run.apply(entry)
        match entry.kind:
            case "reply":
                self._replied(run, entry)
            case "answer":
                self._answered(run, entry)
            case "correction":
                content = [TextPart(text=entry.text)]
                self._show(run, Message(message_id=run.message_id, role="user", content=list(content)))
            case "summary":
                self._summarized(run, entry)
            case "woken":
                self._woken(run.turn[entry.call.tool_call_id])
            case "ended" if entry.refused:
                self._refused(run)

    def _show(self, run: RunState, message: Message) -> None:
        self.conversation.append(message)
        self.origins.append(run.position)

    def _opened(self, entry: RunOpened, position: int) -> None:
        self.run = RunState(entry, position)
        if entry.prompt:
            self._show(self.run, self.run.prompt)
        if not isinstance(entry.options, int):
            self.options = (entry.options, position)

    def _replied(self, run: RunState, entry: Replied) -> None:
        self.sent = entry.sent or self.sent
        if entry.finish_reason and (tokens := entry.context_tokens or entry.usage.input_tokens):
            self.anchor = Anchor(tokens, len(self.origins), entry.overhead or 0)
        # Providers refuse an assistant message that has only reasoning.
        if run.reply and (
            entry.status == "complete" or (entry.status == "incomplete" and run.reply.text.strip())
        ):
            self._show(run, run.reply)

    def _answered(self, run: RunState, entry: CallAnswered) -> None:
        state, succeeded = run.turn[entry.result.tool_call_id], entry.result.error_code is None
        if state.backgrounded:
            self._backgrounded(run, state)
        else:
            if state.started and (succeeded or entry.uncertain):
                self._note(state.started, certain=succeeded and not entry.uncertain)
            for call in state.delegated.values():
                # Unless the child got to give its answer, the model doesn't know what it did.
                self._note(call, certain=succeeded and call.settled)
        if state.woken:
            if not state.backgrounded:
                self._show(run, notice(run.prompt.message_id, state.call, _as_shown(state)))
        elif not run.unanswered:
            self._last_turn = run.turn
            results = [_as_shown(state) for state in run.turn.values()]
            self._show(run, Message(message_id=state.message_id, role="tool", content=list(results)))

    def _backgrounded(self, run: RunState, state: CallState) -> None:
        # Read from a later base, an early call has no start here. The summary that follows has all of it.
        if state.backgrounded and state.started:
            self.background[state.call.tool_call_id] = WaitingCall(
                call=state.call,
                message_id=state.message_id,
                run_id=run.opened.run_id,
                position=run.position,
                wait=state.backgrounded.wait,
                elapsed=state.backgrounded.elapsed,
                started=state.started,
                notes=dict(state.notes),
                decisions=list(state.all_decisions),
                delegated=dict(state.delegated),
            )

    def _woken(self, state: CallState) -> None:
        if was := self.background.pop(state.call.tool_call_id, None):
            state.started, state.elapsed, state.notes = was.started, was.elapsed, dict(was.notes)
            state.all_decisions, state.delegated = list(was.decisions), dict(was.delegated)

    def _note(self, call: CallStarted | Delegated, *, certain: bool) -> None:
        earlier = self.uncertain.pop(call.key, [])
        if not certain:
            self.uncertain[call.key] = list(dict.fromkeys(earlier + call.fingerprints))
        if len(self.uncertain) > _MAX_UNCERTAIN:
            del self.uncertain[next(iter(self.uncertain))]

    def _refused(self, run: RunState) -> None:
        """Take out all that came after the last reply that a provider let pass. Any of it may be why."""
        messages = list(self.conversation.messages)
        if run.answered and messages and messages[-1] is run.reply:
            messages.pop()
        origins, notices = self.origins[: len(messages)], list[tuple[Message, int]]()
        while messages and messages[-1].role in ("user", "system") and messages[-1].message_id != SUMMARY_ID:
            message, origin = messages.pop(), origins.pop()
            if message.role == "system":
                content = [message.content[0], TextPart(text=f"[{_LEFT_OUT}]")]
                notices.insert(0, (message.model_copy(update={"content": content}), origin))
        if messages and messages[-1].role == "tool":
            results = [_left_out(state) for state in self._last_turn.values()]
            messages[-1] = messages[-1].model_copy(update={"content": results})
        messages += [message for message, _ in notices]
        call_ids, self.conversation = self.conversation.call_ids, Conversation(messages)
        self.conversation.call_ids |= call_ids
        self.origins, self.anchor = origins + [origin for _, origin in notices], None

    def _summarized(self, run: RunState, entry: Summarized) -> None:
        messages = self.conversation.messages
        places = {message.message_id: place for place, message in enumerate(messages)}
        # Read from a later base, an early summary names a message that isn't here; the later one follows.
        cut = places.get(entry.first_kept, 0) if entry.first_kept else len(messages)
        text = f"A summary of the earlier conversation, which it replaces:\n\n{entry.text}"
        summary = Message(message_id=SUMMARY_ID, role="user", content=[TextPart(text=text)])
        self.conversation = Conversation([summary, *messages[cut:]])
        self.conversation.call_ids.update(
            [item.call.tool_call_id for item in run.timeline if isinstance(item, CallState)]
        )
        self.background = dict(entry.background or {})
        self.conversation.call_ids.update(self.background)
        self.origins = [entry.base, *self.origins[cut:]]
        self.base, self.uncertain, self.anchor, self.size = entry.base, dict(entry.uncertain), None, 0


def _left_out(state: CallState) -> ToolResult:
    """The model must still know what was done, or it may do it again."""
    assert state.answer is not None
    result = state.answer.result
    outcome = f"failed with {result.error_code}" if result.error_code else "succeeded"
    outcome += ", after a reviewer changed its arguments" if state.edited else ""
    outcome += ". It may have taken effect, so check before you repeat it" if state.answer.uncertain else ""
    text = f"[The call {outcome}. {_LEFT_OUT}]"
    return result.model_copy(update={"output": text, "media": []})


def _as_shown(state: CallState) -> ToolResult:
    assert state.answer is not None
    result, limit = state.answer.result, state.answer.shown
    text = as_text(result.output)
    if limit is not None and len(text) > limit:
        text = f"{text[:limit]}\n[Cut here: {limit:,} of {len(text):,} characters are shown.]"
    if state.edited:
        text = f"[A reviewer changed the arguments to {as_text(state.call.input)}.]\n{text}"
    return result if text is result.output else result.model_copy(update={"output": text})
