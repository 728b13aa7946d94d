"""How a run's events are stored: compressed batches in the log of a document that expires."""

import zlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from pydantic import BaseModel

from agentdock_checkpoint import Document, Store

from ..encoding import Json, dumps
from ..formats import format_of

EVENTS = "server_events"
END = "end"

_TURN = 10**9
"""Each start of a run has this many ids, so ids rise through a thread and a crash never reuses one."""
_BATCH_BYTES = 128 * 1024
"""What a reader is given at once, unless one event is larger. No record is larger either."""
_MORE, _LAST = b"+", b"."
_PAGE = 16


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


def batches(events: Sequence[Event]) -> Iterator[list[Event]]:
    batch: list[Event] = []
    size = 0
    for event in events:
        if batch and size + len(event.data) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(event)
        size += len(event.data)
    if batch:
        yield batch


def pack(events: Sequence[Event]) -> list[bytes]:
    return [record for batch in batches(events) for record in _records(batch)]


def _records(events: Sequence[Event]) -> list[bytes]:
    lines = b"\n".join([b"%d\n%b\n%b" % (id, name.encode(), data) for id, name, data in events])
    packed = zlib.compress(lines, 1)
    starts = range(0, len(packed), _BATCH_BYTES)
    return [(_LAST if at == starts[-1] else _MORE) + packed[at : at + _BATCH_BYTES] for at in starts]


class _Batch(list[Event]):
    """Unlike a plain list, it can be held weakly."""


class Unpacker:
    """Reads logs. Readers that are at the same place share a batch, since one event can be very large."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._in_use: WeakValueDictionary[tuple[str, int], _Batch] = WeakValueDictionary()

    async def read(self, log: Document, start: int) -> AsyncIterator[Sequence[Event]]:
        """The batches from the record `start` on."""
        pieces: list[bytes] = []
        for at in range(start, log.length, _PAGE):
            records = await self._store.read(log, at, min(at + _PAGE, log.length))
            for position, record in enumerate(records, at):
                pieces.append(record[1:])
                if record[:1] == _LAST:
                    place = (log.incarnation, position)
                    batch = self._in_use[place] = self._in_use.get(place) or _unpack(pieces)
                    pieces = []
                    yield batch


def _unpack(pieces: Sequence[bytes]) -> _Batch:
    lines = zlib.decompress(b"".join(pieces)).split(b"\n")
    rows = zip(lines[::3], lines[1::3], lines[2::3], strict=True)
    return _Batch(Event(int(id), name.decode(), data) for id, name, data in rows)


def header_of(log: Document | None) -> Header | None:
    if log is None or not log.body:
        return None
    format_of(log)
    return Header.model_validate_json(log.body)
