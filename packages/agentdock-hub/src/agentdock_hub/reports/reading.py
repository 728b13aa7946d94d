"""What a reported event means: for the timeline, and for its session's summary."""

from collections import defaultdict
from datetime import UTC, date, datetime
from typing import NamedTuple

from ..entries import Entry, call_entry, fitted
from ..previews import clip
from ..sessions import Session
from ..tally import DailyUsage, Tally
from .prices import priced
from .wire import Event

_ENDINGS = {
    "done": "The session finished.",
    "failed": "The session failed.",
    "terminated": "The session ended.",
}


class Report(NamedTuple):
    event: Event
    entry: Entry


def read(events: list[Event], now: datetime) -> list[Report]:
    """The events that keep the sequence rising. This blocks: it makes diffs, and may load the prices."""
    reports: list[Report] = []
    for event in events:
        if not reports or event.sequence > reports[-1].event.sequence:
            # A client whose clock is ahead must not hold the top of the list, or spend tomorrow's money.
            reports.append(Report(event, _entry(event, min(event.at, now).astimezone(UTC))))
    return reports


def counted(session: Session, reports: list[Report]) -> Session:
    """The session after those reports that it has not counted yet."""
    if not (fresh := [report for report in reports if report.event.sequence > session.sequence]):
        return session
    session = session.waiting_for(session.waiting)  # No longer idle
    spent: defaultdict[tuple[date, str], Tally] = defaultdict(Tally)
    for event, entry in fresh:
        session = _after(session, event)
        if entry.usage:
            spent[entry.at.date(), entry.text] += entry.usage
    charges = [DailyUsage(day=day, model=model, usage=usage) for (day, model), usage in spent.items()]
    return session.charged(charges).but(
        sequence=fresh[-1].event.sequence,
        started_at=min(session.started_at, fresh[0].entry.at),
        updated_at=max(session.updated_at, fresh[-1].entry.at),
    )


def _after(session: Session, event: Event) -> Session:
    if event.type == "session_started":
        return session.but(name=event.name, agent_type=event.agent_type, model=event.model or session.model)
    if event.type == "cost_recorded" and not session.model:
        return session.but(model=event.model)
    if event.type == "session_ended" and session.status != "stopped":
        return session.but(status=event.status, error=event.error and clip(event.error, 500))
    return session


def _entry(event: Event, at: datetime) -> Entry:
    id = str(event.sequence)
    match event.type:
        case "session_started":
            return Entry(id=id, kind="note", at=at, text="The session started.")
        case "prompt" | "text" | "reasoning":
            return Entry(id=id, kind=event.type, at=at, text=fitted(event.text))
        case "tool_call" | "file_write":
            return call_entry(id, at, tool=event.tool, tool_call_id=event.tool_call_id, input=event.input)
        case "tool_result":
            text, call = fitted(event.text), event.tool_call_id
            return Entry(id=id, kind="result", at=at, text=text, tool_call_id=call, failed=event.is_error)
        case "cost_recorded":
            return Entry(id=id, kind="usage", at=at, text=event.model, usage=priced(event, at))
        case "change_ended":
            return Entry(id=id, kind="approval", at=at)
        case "error":
            return Entry(id=id, kind="error", at=at, text=fitted(event.message))
        case "session_ended":
            text = fitted(f"{_ENDINGS[event.status]} {event.error or ''}".strip())
            return Entry(id=id, kind="error" if event.status == "failed" else "note", at=at, text=text)
