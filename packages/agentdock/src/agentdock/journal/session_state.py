"""What the next step needs of a session, as its entries tell it."""

from dataclasses import replace

from agentdock_contracts import Json, Message, TextPart, ToolResult

from ..values import as_text
from .background import notice
from .entries import (
    CallAnswered,
    CallStarted,
    Copied,
    Delegated,
    Effect,
    Entry,
    Replied,
    RunOpened,
    Sent,
    Summarized,
    Switched,
    WaitingCall,
)
from .run_state import CallState, RunState
from .view import Anchor, ModelView, as_shown

_MAX_UNCERTAIN = 1000


class SessionState(ModelView):
    """What the model sees, what is known of the session's calls, and the latest run."""

    def __init__(self, incarnation: str, position: int) -> None:
        super().__init__()
        self.incarnation = incarnation
        self.base = position
        self.position = position
        """The next record of the journal."""
        self.checksum = b""
        """Of the record before `position`, to tell whether the journal is still the one that was read."""
        self.size = 0
        """Journal bytes since the last summary, as a measure of the memory that this holds."""
        self.uncertain: dict[str, list[str]] = {}
        """By idempotency key, the fingerprints of calls that may or may not have taken effect."""
        self.replaced: dict[str, Effect] = {}
        """By idempotency key, what calls did that the current branch doesn't show."""
        self.background: dict[str, WaitingCall] = {}
        """By call id."""
        self.found: dict[str, None] = {}
        """The names of the deferred tools that searches have found."""
        self.route: tuple[str, ...] = ()
        """The hand-offs that lead to the agent that takes the next step."""
        self.agent: str | None = None
        self.turn_route: tuple[str, ...] = ()
        """The same for the agent that made the latest calls."""
        self.options: tuple[dict[str, Json], int] | None = None
        """The latest options that were stored in full, and their position."""
        self.sent: Sent | None = None
        self.run: RunState | None = None

    def apply(
        self, entry: Entry, position: int, *, on_own_path: bool = False, before: str | None = None
    ) -> None:
        """The keywords are for reading one branch alone, which may leave a run `before` a message."""
        if entry.kind == "run":
            self._opened(entry, position, on_own_path)
            return
        run = self.run
        assert run is not None
        run.apply(entry)
        match entry.kind:
            case "reply":
                self._replied(run, entry)
            case "answer":
                self._answered(run, entry)
            case "ended":
                # The branch shows those effects again, so from now on the same call is a new one.
                for key in run.reused:
                    self.replaced.pop(key, None)
                if entry.refused:
                    self.leave_out_refused(run.reply if run.answered else None)
            case "correction":
                correction = Message(
                    message_id=run.message_id, role="user", content=[TextPart(text=entry.text)]
                )
                self.show(correction, run.position)
            case "summary":
                self._summarized(run, entry)
            case "woken":
                self._woken(run.turn[entry.call.tool_call_id])
            case "heard" if run.heard:
                self.show(run.heard, run.position)
            case "switched":
                self.route, self.agent = entry.route, entry.agent
            case "found":
                self.found |= dict.fromkeys(entry.names)
            case "copied":
                self._copied(run, entry, whole=not run.has_message(before))

    def return_to(self, earlier: "SessionState") -> None:
        """Show the model what it saw on another branch. What tools have done stays as it is."""
        self.conversation, self.origins, self.anchor = earlier.conversation, earlier.origins, None
        self.conversation.call_ids.update(self.background)
        self.cautions, self.route, self.agent = earlier.cautions, earlier.route, earlier.agent

    def summary(self, text: str, count: int) -> Summarized:
        """The entry that replaces the first `count` messages, with all else that is known of the session."""
        assert self.run is not None
        kept = count < len(self.origins)
        return Summarized(
            text=text,
            first_kept=self.conversation.messages[count].message_id if kept else None,
            base=self.origins[count] if kept else self.run.position,
            uncertain=dict(self.uncertain),
            background=dict(self.background) or None,
            replaced=list(self.replaced.values()) or None,
            switched=Switched(route=self.route, agent=self.agent) if self.agent or self.route else None,
            found=list(self.found) or None,
        )

    def _opened(self, entry: RunOpened, position: int, on_own_path: bool) -> None:
        self.run = RunState(entry, position)
        if branch := entry.branch:
            if not (branch.far or on_own_path):
                self.cut_before(branch.before)
            self.replaced = {each.key: each for each in branch.effects}
            self.show_edit_notice(branch.notice, entry.uid, position)
        if entry.prompt:
            self.show(self.run.prompt, position)
        if not isinstance(entry.options, int):
            self.options = (entry.options, position)

    def _replied(self, run: RunState, entry: Replied) -> None:
        self.sent, self.turn_route = entry.sent or self.sent, self.route
        if entry.finish_reason and (tokens := entry.context_tokens or entry.usage.input_tokens):
            self.anchor = Anchor(tokens, len(self.origins), entry.overhead or 0)
        # Providers refuse an assistant message that has only reasoning.
        if run.reply and (
            entry.status == "complete" or (entry.status == "incomplete" and run.reply.text.strip())
        ):
            self.show(run.reply, run.position)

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
        if state.edited or entry.uncertain:
            edited = ", after a reviewer changed its arguments" if state.edited else ""
            unsure = ". It may have taken effect, so check before you repeat it" if entry.uncertain else ""
            self.cautions[entry.result.tool_call_id] = edited + unsure
        if state.woken and not state.backgrounded:
            content = notice(state.call, _as_shown(state))
            self.show(Message(message_id=run.prompt.message_id, role="system", content=content), run.position)
            self.replaced.pop(state.started.key if state.started else "", None)
        elif not state.woken and not run.unanswered:
            results = [_as_shown(state) for state in run.turn.values()]
            self.show(Message(message_id=state.message_id, role="tool", content=list(results)), run.position)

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
                route=self.turn_route,
            )

    def _woken(self, state: CallState) -> None:
        if was := self.background.pop(state.call.tool_call_id, None):
            state.elapsed, state.notes = was.elapsed, dict(was.notes)
            state.all_decisions, state.delegated = list(was.decisions), dict(was.delegated)
            self.turn_route = was.route

    def _note(self, call: CallStarted | Delegated, *, certain: bool) -> None:
        earlier = self.uncertain.pop(call.key, [])
        if not certain:
            self.uncertain[call.key] = list(dict.fromkeys(earlier + call.fingerprints))
        if len(self.uncertain) > _MAX_UNCERTAIN:
            del self.uncertain[next(iter(self.uncertain))]

    def _copied(self, run: RunState, entry: Copied, *, whole: bool) -> None:
        self.show_copied(entry.messages, run.position)
        if entry.refused and whole:
            self.leave_out_refused(entry.messages[-1] if entry.refused == "reply" else None)
        if entry.switched and whole:
            self.route, self.agent = entry.switched.route, entry.switched.agent
        if (carried := entry.carried) and whole:
            if carried.view is not None:
                self.show_only(carried.view)
            self.show_edit_notice(carried.notice, run.opened.uid, run.position)
            self.replaced = {each.key: replace(each, result=run.position) for each in carried.replaced}
            self.uncertain, self.found = dict(carried.uncertain), dict.fromkeys(carried.found)
            self.route, self.agent = carried.route, carried.agent

    def _summarized(self, run: RunState, entry: Summarized) -> None:
        self.summarize(entry.text, entry.first_kept, entry.base)
        self.base, self.uncertain, self.size = entry.base, dict(entry.uncertain), 0
        self.background, self.found = dict(entry.background or {}), dict.fromkeys(entry.found or ())
        self.replaced = {each.key: each for each in entry.replaced or ()}
        self.route, self.agent = (
            (entry.switched.route, entry.switched.agent) if entry.switched else ((), None)
        )
        own = [item.call.tool_call_id for item in run.timeline if isinstance(item, CallState)]
        self.conversation.call_ids.update(own, self.background)


def _as_shown(state: CallState) -> ToolResult:
    assert state.answer is not None
    note = f"[A reviewer changed the arguments to {as_text(state.call.input)}.]" if state.edited else ""
    return as_shown(state.answer.result, state.answer.shown, note)
