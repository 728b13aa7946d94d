"""Each session's line: what waits for its turn in that session, in order.

A line is the truth about queued runs. For everything else it is a reminder that is written ahead of the
journal, so whoever takes an item checks it against the journal, under the session's lease.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal
from zlib import crc32

from pydantic import TypeAdapter

from agentdock_checkpoint import MAX_BYTES, Content, Document, Store, make_key, time_key
from agentdock_checkpoint.coordination import Codec, HeldLease, Records, Versioned

from ..journal.codec import decode_body, encode_body
from .catalog import Address, line_tag

LINES = "lines"
CALLERS = "callers"
MAX_QUEUED = 1000
MAX_BACKGROUND_CALLS = 100
DATA = "line_data"


@dataclass(frozen=True, slots=True, kw_only=True)
class Item:
    kind: Literal["run", "call", "caller", "look", "steer"]
    """A submitted run, a call in the background, a caller who waits, a reason to look at the open
    run, or a prompt that is posted to it, which takes no turn.
    """
    id: str
    agent: str | None = None
    """The name of the agent whose worker takes it. A caller takes its own turn."""
    due: float | None = None
    """When it was accepted or falls due. A call that waits for a signal with no timeout has none."""
    data: str | None = None
    """The key of a run's request, or of the payload of the signal that woke a call."""
    wait: str | None = None
    """Which of its waits a call is in, or the phase of the run that a prompt is posted to."""
    signal: str | None = None
    taken: bool = False
    """A worker that had the session's lease has set about it."""
    cancelled: bool = False

    def same_as(self, other: "Item") -> bool:
        return (self.kind, self.id, self.wait) == (other.kind, other.id, other.wait)


@dataclass(frozen=True, slots=True, kw_only=True)
class Line:
    address: Address
    items: tuple[Item, ...] = ()
    at: float = 0
    """The database's time at the last change."""
    not_before: float = 0
    """Workers leave it alone until then, because one has it, its session is busy, or an attempt failed."""
    failures: int = 0
    paused: bool = False
    """Its session waits for approval. Whoever ends that wait clears this first."""

    def find(self, kind: str, id: str) -> Item | None:
        return next((item for item in self.items if (item.kind, item.id) == (kind, id)), None)

    def due(self, now: float) -> list[Item]:
        """What wants the session now, in the order of its turns."""
        waiting = [
            item for item in self.items if item.kind != "look" and item.due is not None and item.due <= now
        ]
        return sorted(waiting, key=lambda item: item.due or 0)

    def adding(self, item: Item) -> "Line":
        """With `item` in place of any of the same kind and id."""
        others = [each for each in self.items if (each.kind, each.id) != (item.kind, item.id)]
        return replace(self, items=(*others, item))

    def changing(self, item: Item, changed: Item) -> "Line":
        return replace(self, items=tuple(changed if each.same_as(item) else each for each in self.items))

    def without(self, item: Item) -> "Line":
        return replace(self, items=tuple(each for each in self.items if not each.same_as(item)))


def look_item(agent: str, due: float | None = None) -> Item:
    return Item(kind="look", id=agent, agent=agent, due=due)


async def has_left(store: Store, item: Item) -> bool:
    """Whether it is a caller whose process has died."""
    return item.kind == "caller" and not ((lease := await store.get(CALLERS, item.id)) and lease.leased)


def ready_order(agent: str) -> str:
    """Lists the lines that have work for an agent now, by namespace and then by time."""
    return make_key("ready", agent)


def later_tag(agent: str) -> str:
    """Lists by time the lines that will have. As a tag, it is cheap to ask on an adapter with no orders."""
    return make_key("later", agent)


def signal_key(namespace: str | None, key: str) -> str:
    return make_key("signal", namespace or "", key)


class _LineCodec(Codec[Line]):
    _KIND = TypeAdapter(Line)

    def encode(self, record: Line) -> Content:
        first: dict[str, float] = {}
        for item in record.items:
            if item.agent and item.due is not None and (item.kind == "look" or not record.paused):
                first[item.agent] = min(item.due, first.get(item.agent, item.due))
        tenant, orders = f"{crc32((record.address.namespace or '').encode()):08x}", {}
        later: dict[str, float] = {}
        for agent, due in first.items():
            if max(due, record.not_before) <= record.at:
                orders[ready_order(agent)] = f"{tenant}/{time_key(due)}"
            else:
                later[later_tag(agent)] = max(due, record.not_before)
        signals = {item.signal for item in record.items if item.signal}
        sort = time_key(min(later.values(), default=0))
        return Content(
            body=encode_body(self._KIND, record), tags=(*signals, *later), sort=sort, orders=orders
        )

    def decode(self, document: Document) -> Line:
        return decode_body(self._KIND, document)

    def is_empty(self, record: Line) -> bool:
        return not record.items


class Lines(Records[Line]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, LINES, _LineCodec())

    async def change(
        self,
        address: Address,
        edit: Callable[[Line], Line],
        now: float = 0,
        *,
        under: HeldLease | None = None,
        known: Versioned[Line] | None = None,
    ) -> Line:
        """Store `edit(line)`. With `now`, whatever has fallen due by then is listed as ready.

        An edit that is right only while this process has the session gives the lease that it is `under`.
        `known` saves a read if it is still the stored line.
        """

        async def timed(line: Line) -> Line | None:
            # The line is read before the lease is confirmed, so this can't undo a later holder's change.
            if under:
                await under.confirm()
            edited = edit(line)
            return None if edited == line else replace(edited, at=max(now, edited.at))

        return await self.update(address.key, timed, default=Line(address=address), known=known)

    async def wake(self, address: Address, now: float, *items: Item) -> None:
        """The session is free, so workers may take what waits for it, these items too."""

        def edit(line: Line) -> Line:
            return replace(reduce(Line.adding, items, line), not_before=0) if line.items or items else line

        await self.change(address, edit, now)

    async def end_pause(self, address: Address, now: float) -> None:
        """Call it under the session's lease, before the run that waits is resumed or ended."""
        if not address.owner:
            # The new time makes it a write, which a pause that an earlier holder has yet to store fails on.
            await self.change(address, lambda line: replace(line, paused=False, at=max(now, line.at + 1e-6)))

    async def put_data(self, address: Address, key: str, data: bytes, now: float) -> None:
        # The last piece is the first that isn't full.
        for start in range(0, len(data) + 1, MAX_BYTES):
            content = Content(
                body=data[start : start + MAX_BYTES], tags=(line_tag(address),), sort=time_key(now)
            )
            await self.store.put(DATA, f"{key}.{start // MAX_BYTES}", content, expected=None)

    async def get_data(self, key: str) -> bytes | None:
        pieces: list[bytes] = []
        while document := await self.store.get(DATA, f"{key}.{len(pieces)}"):
            pieces.append(document.body)
            if len(document.body) < MAX_BYTES:
                return b"".join(pieces)
        return None

    async def delete_data(self, key: str | None) -> None:
        number = 0
        while key and await self.store.delete(DATA, f"{key}.{number}"):
            number += 1

    async def remove(self, address: Address, item: Item) -> Line:
        """Take the item out, with its data, and return what is left."""
        line = await self.change(address, lambda line: line.without(item))
        await self.delete_data(item.data)
        return line
