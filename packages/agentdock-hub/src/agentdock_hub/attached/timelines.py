"""The timeline of an attached agent's session, told from its runs' events."""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from agentdock_checkpoint.coordination import Watcher
from agentdock_contracts import (
    AgentEvent,
    Message,
    Part,
    RunNotFoundError,
    RunOrphanedError,
    SessionCheckpoint,
)

from ..changes import Changes, change_ref
from ..entries import Entry, call_entry, fitted
from ..outcomes import Outcome, abandoned, resumed
from ..previews import shown
from ..sessions import Session, Sessions
from ..tally import Tally, tally_of
from ..waiting import pause
from .approvals import for_reviewers
from .mirror import Mirror
from .sources import Source

_REFRESH_SECONDS = 0.5


async def follow(
    source: Source, session: Session, sessions: Sessions, changes: Changes, mirror: Mirror, watcher: Watcher
) -> AsyncGenerator[list[Entry]]:
    """Everything so far, then whatever comes. An empty list says that the session is at rest."""
    runs: dict[str, _RunTimeline] = {}
    while True:
        prompts, open_run = await _prompts(source, session.id)
        if not prompts:
            yield [
                Entry(id="deleted", kind="note", at=session.updated_at, text="The transcript was deleted.")
            ]
        for run_id, prompt in prompts.items():
            run = runs.setdefault(
                run_id, _RunTimeline(changes=changes, project=source.project, prompt=prompt)
            )
            # The summary's status says that a run is orphaned, and the next round that it is deleted.
            with suppress(RunOrphanedError, RunNotFoundError):
                if not run.ended:
                    async for event in source.events(run_id, session.id, run.sequence):
                        if entries := await run.entries_for(event, drafts=run_id == open_run):
                            yield entries
        yield []
        seen = session
        with watcher.watch((Session.collection, session.ref)) as written:
            while (session.status, session.updated_at) == (seen.status, seen.updated_at):
                await pause(written, _REFRESH_SECONDS)
                await mirror.refresh([source])
                session = await sessions.get(session.ref) or session


async def _prompts(source: Source, session_id: str) -> tuple[dict[str, Message | None], str | None]:
    """Each run's prompt, which its events don't carry, in order; and the run that has not ended."""
    # Read first, so that the history has every run before the open one.
    session = await source.agent.get_session(session_id, session_namespace=source.namespace)
    checkpoints: list[SessionCheckpoint] = []
    cursor = None
    while session:
        page = await source.agent.get_session_history(
            session_id, limit=1000, cursor=cursor, session_namespace=source.namespace
        )
        checkpoints += page.checkpoints
        if (cursor := page.next_cursor) is None:
            break
    prompts = {each.run_id: _prompt_of(each.messages, each.run_id) for each in reversed(checkpoints)}
    if session and session.open_run_id and session.open_run_id not in prompts:
        prompts[session.open_run_id] = _prompt_of(session.messages, session.open_run_id)
    return prompts, session.open_run_id if session else None


def _prompt_of(messages: list[Message], run_id: str) -> Message | None:
    """The run that goes on with a call in the background has none."""
    first = next((message for message in messages if message.run_id == run_id), None)
    return first if first and first.role == "user" else None


@dataclass(slots=True, kw_only=True)
class _RunTimeline:
    """Turns one run's events into entries."""

    changes: Changes
    project: str
    prompt: Message | None
    sequence: int = 0
    ended: bool = False
    usage: Tally = field(default_factory=Tally)
    asked: dict[str, Entry] = field(default_factory=dict)

    async def entries_for(self, event: AgentEvent, *, drafts: bool) -> list[Entry]:
        entries = []
        if self.prompt and not self.sequence:
            text = fitted("\n".join(map(_describe, self.prompt.content)))
            entries.append(Entry(id=self.prompt.message_id, kind="prompt", at=event.timestamp, text=text))
        self.sequence = event.logical_sequence
        if event.type in ("run.completed", "run.failed", "run.cancelled"):
            self.ended = True
            entries += [
                await self._answer(id, partial(abandoned, at=event.timestamp)) for id in [*self.asked]
            ]
        if event.type == "interrupt.resolved":
            entries += [
                await self._answer(each.approval_id, partial(resumed, used=each))
                for each in event.decisions
                if each.approval_id in self.asked
            ]
        if event.type != "message.part.delta" or drafts:
            entries += self._entries(event, event.event_id, event.timestamp)
        return entries

    def _entries(self, event: AgentEvent, id: str, at: datetime) -> list[Entry]:
        def entry(kind: Any, text: str, **fields: Any) -> Entry:
            return Entry(**{"id": id, "kind": kind, "at": at, "text": fitted(text), **fields})

        match event.type:
            case "message.part.delta":
                kind = _kind(event.part)
                return [entry(kind, _describe(event.part), id=f"{event.message_id}/{kind}", draft=True)]
            case "message.completed" if event.role == "user":
                return [entry("prompt", "\n".join(map(_describe, event.content)), id=event.message_id)]
            case "agent.changed":
                return [entry("note", f"Handed to {event.agent or 'the first agent'}.")]
            case "message.completed":
                parts = [] if event.status == "discarded" else event.content
                said = [(number, part) for number, part in enumerate(parts) if part.type != "tool-call"]
                final = [entry(_kind(part), _describe(part), id=f"{id}/{number}") for number, part in said]
                return [entry("retraction", ""), *final]
            case "tool.called":
                call = event.tool_call
                input = call.input if call.malformed_input is None else call.malformed_input
                return [call_entry(id, at, tool=call.name, tool_call_id=call.tool_call_id, input=input)]
            case "tool.completed":
                return [entry("result", shown(event.result.output), tool_call_id=event.result.tool_call_id)]
            case "tool.failed":
                return [
                    entry("result", event.error.message, tool_call_id=event.error.tool_call_id, failed=True)
                ]
            case "interrupt.required" if not for_reviewers(event.interrupt.actions):
                asked = [
                    each.prompt or f"the result of {each.tool_call.name}" for each in event.interrupt.actions
                ]
                return [entry("note", f"Waiting for the user: {'; '.join(asked)}")]
            case "interrupt.required":
                for request in event.interrupt.actions:
                    ref, call = change_ref(self.project, event.run_id, request.approval_id), request.tool_call
                    self.asked[request.approval_id] = entry(
                        "approval",
                        "",
                        id=ref,
                        tool=call.name,
                        tool_call_id=call.tool_call_id,
                        outcome=Outcome(),
                    )
                return list(self.asked.values())
            case "usage.updated":
                before, self.usage = self.usage, tally_of(event.usage)
                return [entry("usage", "", usage=self.usage - before)] if self.usage != before else []
            case "run.failed":
                return [entry("error", f"{event.message} ({event.code})")]
            case "run.cancelled":
                return [entry("note", f"The run was cancelled. {event.reason}")]
        return []

    async def _answer(self, approval_id: str, step: Callable[[Outcome], Outcome]) -> Entry:
        """The events lack a reviewer's decision that the run didn't use, so this starts from the change."""
        entry = self.asked.pop(approval_id)
        change = await self.changes.get(entry.id)
        return entry.model_copy(update={"outcome": step(Outcome.of(change) if change else Outcome())})


def _kind(part: Part) -> str:
    return "reasoning" if part.type == "reasoning" else "text"


def _describe(part: Part) -> str:
    return part.text if part.type == "text" or part.type == "reasoning" else f"[{part.type}]"
