"""Lays a thread's entries out as documents.

Entries sort by checkpoint id, with a checkpoint's tasks just above it, so one descending query returns a
checkpoint with its writes. Large values are chunks, which never change and are written before whatever points
at them.
"""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from itertools import islice
from secrets import token_urlsafe
from typing import Any, NamedTuple, TypeVar

import ormsgpack

from ..coordination import run_all
from ..documents import Content, Cursor, Document, make_key
from ..errors import CheckpointError
from ..store import Store
from .entries import Address, Entry, Snapshot, Step, Task, Value, add_header, decode, encode, strip_header

_T = TypeVar("_T")
_E = TypeVar("_E", Snapshot, Task)

COLLECTION = "graph_entries"
MAX_ID_BYTES = 120
_CHUNK_BYTES = 1024 * 1024
_ENTRY_BYTES = 64 * 1024
"""A larger entry moves into chunks, so that a page of entries stays small."""
_BATCH = 64
_SNAPSHOT, _TASK, _ABOVE = ".0", ".1", ".2"
_CHUNK = "~"
"""Above every entry's sort key, so that a scan of a thread's entries can start below its chunks."""

Chunks = dict[str, bytes]


class Stored(NamedTuple):
    """An entry as it was read."""

    entry: Entry
    version: str
    overflow: tuple[str, ...]
    """The chunks that hold the entry itself, if it is large."""


def tag_of(thread: str | None = None, namespace: str | None = None) -> str:
    """The tag of one namespace's entries, one thread's, or all."""
    return make_key("in", *[part for part in (thread, namespace) if part is not None])


def split(kind: str, data: bytes, chunks: Chunks, *, above: int) -> Value:
    """The value, with its bytes moved to `chunks` if there are more than `above`."""
    if len(data) <= above:
        return Value(kind, bytes(data))
    pieces = {token_urlsafe(12): data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES)}
    chunks.update(pieces)
    return Value(kind, tuple(pieces))


class EntryStore:
    """Reads and writes entries and chunks."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, address: Address) -> Snapshot | None:
        document = await self._store.get(COLLECTION, make_key("checkpoint", *address))
        entry = (await self._open(document)).entry if document else None
        return entry if isinstance(entry, Snapshot) else None

    async def scan(
        self, tag: str, *, start: str | None = None, before: str | None = None, page: int = _BATCH
    ) -> AsyncIterator[Stored]:
        """Newest first, from the checkpoint id `start` or from just below `before`."""
        bounds = [_sort(id, mark) for id, mark in ((start, _ABOVE), (before, "")) if id]
        after = Cursor(min(bounds, default=_CHUNK), "")
        async for document in self._store.scan(COLLECTION, tag, after=after, descending=True, page=page):
            yield await self._open(document)

    async def steps(
        self, tag: str, *, start: str | None = None, before: str | None = None, page: int = _BATCH
    ) -> AsyncIterator[Step]:
        """The same, grouped. LangGraph may store a task before its checkpoint; until then it is left out."""
        tasks: dict[Address, list[Task]] = {}
        async for entry, _, _ in self.scan(tag, start=start, before=before, page=page):
            if isinstance(entry, Task):
                tasks.setdefault(entry.address, []).append(entry)
            else:
                yield Step(snapshot=entry, tasks=tasks.pop(entry.address, []))

    async def threads_of(self, run: str) -> set[str]:
        return {stored.entry.address.thread async for stored in self.scan(make_key("run", run))}

    async def add(self, entry: _E, merge: Callable[[_E, _E], _E]) -> None:
        """Store the entry, or `merge(existing, entry)` if its key is taken."""
        merged, expected = entry, None
        while not await self.write(merged, expected=expected):
            merged, expected = entry, None
            if document := await self._store.get(COLLECTION, entry.key):
                existing = (await self._open(document)).entry
                assert isinstance(existing, type(entry))
                merged, expected = merge(existing, entry), document.version

    async def write(self, entry: Entry, *, expected: str | None) -> bool:
        thread, namespace, checkpoint_id = entry.address
        overflow: Chunks = {}
        value = split("", encode(entry), overflow, above=_ENTRY_BYTES)
        await self.write_chunks(thread, overflow)
        owner = thread.encode(errors="surrogatepass") if overflow else None
        runs = [make_key("run", run) for run in sorted(entry.runs)]
        content = Content(
            body=add_header(ormsgpack.packb([owner, value.data])),
            tags=(tag_of(), tag_of(thread), tag_of(thread, namespace), *runs),
            sort=_sort(checkpoint_id, _SNAPSHOT if isinstance(entry, Snapshot) else _TASK),
        )
        return await self._store.put(COLLECTION, entry.key, content, expected=expected) is not None

    async def write_chunks(self, thread: str, chunks: Mapping[str, bytes]) -> None:
        async def write(chunk: str) -> None:
            content = Content(body=add_header(chunks[chunk]), tags=(tag_of(thread),), sort=_CHUNK)
            await self._store.put(COLLECTION, chunk_key(thread, chunk), content, expected=None)

        await _each(write, chunks)

    async def read_chunks(self, thread: str, ids: Iterable[str]) -> Chunks:
        found: Chunks = {}
        for batch in batches(set(ids)):
            keys = {chunk_key(thread, chunk): chunk for chunk in batch}
            documents = await self._store.get_many(COLLECTION, list(keys))
            if len(documents) < len(keys):
                raise CheckpointError(f"A value of thread {thread!r} was deleted meanwhile, or is damaged.")
            found |= {chunk: strip_header(key, documents[key].body) for key, chunk in keys.items()}
        return found

    async def remove(self, *, checkpoints: Iterable[str], others: Iterable[str]) -> None:
        """Checkpoints go first, newest to oldest, so that those which a crash leaves are whole."""
        for key in checkpoints:
            await self._store.delete(COLLECTION, key)
        await _each(lambda key: self._store.delete(COLLECTION, key), others)

    async def remove_thread(self, thread: str) -> None:
        """Opens nothing, so it also removes a damaged thread."""
        documents = self._store.scan(COLLECTION, tag_of(thread), descending=True, page=32)
        found = [(item.key, item.sort.endswith(_SNAPSHOT)) async for item in documents]
        await self.remove(
            checkpoints=[key for key, is_snapshot in found if is_snapshot],
            others=[key for key, is_snapshot in found if not is_snapshot],
        )

    async def _open(self, document: Document) -> Stored:
        owner, data = ormsgpack.unpackb(strip_header(document.key, document.body))
        if owner is None:
            return Stored(decode(data), document.version, ())
        chunks = await self.read_chunks(owner.decode(errors="surrogatepass"), data)
        return Stored(decode(b"".join([chunks[chunk] for chunk in data])), document.version, tuple(data))


def chunk_key(thread: str, chunk: str) -> str:
    return make_key("chunk", thread, chunk)


def batches(items: Iterable[_T]) -> Iterable[list[_T]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, _BATCH)), [])


async def _each(action: Callable[[_T], Coroutine[Any, Any, object]], items: Iterable[_T]) -> None:
    for batch in batches(items):
        await run_all([action(item) for item in batch])


def _sort(checkpoint_id: str, mark: str) -> str:
    raw = checkpoint_id.encode(errors="surrogatepass")
    if len(raw) > MAX_ID_BYTES:
        raise ValueError(f"A checkpoint id has {len(raw):,} bytes; the limit is {MAX_ID_BYTES}.")
    return raw.hex() + mark
