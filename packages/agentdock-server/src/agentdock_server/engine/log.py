"""How a run's events are stored: compressed batches in the log of a document that expires."""

import zlib
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from agentdock_checkpoint import Document, Store

from ..encoding import Json, dumps
from ..formats import format_of

EVENTS = "server_events"
END = "end"

_TURN = 10**9
"""Each start of a run has this many ids, so ids rise through a thread and a crash never reuses one."""
_RECORD_BYTES = 1024 * 1024
_MORE, _LAST = b"+", b"."
_PAGE = 32


class Event(NamedTuple):
    """Something that a run sent."""

    id: int
    name: str
    """The mode, and after each `|` a part of the subgraph's namespace."""
    data: bytes
    """One line of JSON."""


class Header(BaseModel, frozen=True):
    """The body of the log's document."""

    thread_id: str
    metadata: Json | None = None
    owner: str | None = None
    """A temporary thread's metadata and owner, by which readers are authorized once it has gone."""
    last_batch: int | None = None
    """Where the batch with the run's end begins."""


def first_id(turn: int) -> int:
    return turn * _TURN


def last_id(turn: int) -> int:
    """The id of the turn's `end` event."""
    return first_id(turn + 1) - 1


def turn_of(id: int) -> int:
    return id // _TURN


def gap(id: int, reason: str) -> Event:
    return Event(id, "gap", dumps({"reason": reason}))


def pack(events: Sequence[Event]) -> list[bytes]:
    lines = b"\n".join([b"%d\n%b\n%b" % (id, name.encode(), data) for id, name, data in events])
    packed = zlib.compress(lines, 1)
    starts = range(0, len(packed), _RECORD_BYTES)
    return [(_LAST if at == starts[-1] else _MORE) + packed[at : at + _RECORD_BYTES] for at in starts]


async def unpack(store: Store, log: Document, start: int) -> AsyncIterator[list[Event]]:
    """The batches from the record `start` on."""
    pieces: list[bytes] = []
    for at in range(start, log.length, _PAGE):
        for record in await store.read(log, at, min(at + _PAGE, log.length)):
            pieces.append(record[1:])
            if record[:1] == _LAST:
                lines = zlib.decompress(b"".join(pieces)).split(b"\n")
                rows = zip(lines[::3], lines[1::3], lines[2::3], strict=True)
                yield [Event(int(id), name.decode(), data) for id, name, data in rows]
                pieces = []


def header_of(log: Document | None) -> Header | None:
    if log is None or not log.body:
        return None
    format_of(log)
    return Header.model_validate_json(log.body)
