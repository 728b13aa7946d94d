"""Stored bytes: a format version, a flag, a checksum, then JSON."""

import struct
from collections import deque
from collections.abc import AsyncIterator, Collection, Sequence
from typing import Annotated, NamedTuple, TypeVar
from zlib import crc32

from pydantic import Field, TypeAdapter, ValidationError

from agentdock_checkpoint import MAX_BYTES, Document, Store
from agentdock_contracts import StorageError

from .entries import Entry

FORMAT = 2
"""Format 2 only adds to format 1, so one reader serves both."""

_T = TypeVar("_T")
_HEADER = struct.Struct(">B?I")
_PIECE = MAX_BYTES - _HEADER.size
_BATCH_BYTES = 1024 * 1024
_MAX_BATCH = 512
_ENTRIES: TypeAdapter[list[Entry]] = TypeAdapter(list[Annotated[Entry, Field(discriminator="kind")]])


class Commit(NamedTuple):
    """Entries that were appended together, in the records from `start` up to `stop`."""

    start: int
    stop: int
    size: int
    checksum: bytes
    """Of its last record."""
    entries: list[Entry]


def encode_commit(entries: Sequence[Entry], position: int) -> list[bytes]:
    """One record, or several if the entries are too large for one."""
    json = _ENTRIES.dump_json(list(entries), exclude_none=True, by_alias=False)
    return [
        _seal(json[start : start + _PIECE], position + index, more=start + _PIECE < len(json))
        for index, start in enumerate(range(0, len(json), _PIECE))
    ]


def checksum_of(record: bytes) -> bytes:
    return record[: _HEADER.size]


async def read_commits(store: Store, document: Document, position: int) -> AsyncIterator[Commit]:
    """The commits from `position` on.

    Reads start small, so that a reader may stop early cheaply, and stay small while the records are large.
    """
    pieces: list[bytes] = []
    batch = 8
    while position < document.length:
        stop = min(position + batch, document.length)
        records = deque(await store.read(document, position, stop))
        if len(records) < stop - position:
            raise await _missing(store, document)
        batch = _next_batch(records, _MAX_BATCH)
        while records:
            checksum = checksum_of(records[0])
            piece, more = _unseal(records.popleft(), position, document)
            pieces.append(piece)
            position += 1
            if not more:
                yield _commit(pieces, position, checksum, document)


async def read_commits_backward(store: Store, document: Document, position: int) -> AsyncIterator[Commit]:
    """The commits before `position`, newest first."""
    pieces: list[bytes] = []
    stop, checksum, batch = position, b"", 8
    while position:
        records = await store.read(document, start := max(position - batch, 0), position)
        if len(records) < position - start:
            raise await _missing(store, document)
        batch = _next_batch(records, 64)
        while records:
            piece, more = _unseal(records[-1], position - 1, document)
            if pieces and not more:
                yield _commit(pieces, stop, checksum, document)
            if not more:
                stop, checksum = position, checksum_of(records[-1])
            pieces.insert(0, piece)
            del records[-1]
            position -= 1
    if pieces:
        yield _commit(pieces, stop, checksum, document)


def _next_batch(records: Collection[bytes], most: int) -> int:
    return min(len(records) * _BATCH_BYTES // (sum(map(len, records)) + 1) + 1, len(records) * 32, most)


def _commit(pieces: list[bytes], stop: int, checksum: bytes, document: Document) -> Commit:
    """It empties `pieces`, so that a reader which stalls holds the entries and not their bytes too."""
    start, json = stop - len(pieces), b"".join(pieces)
    pieces.clear()
    return Commit(start, stop, len(json), checksum, _parse(_ENTRIES, json, document))


def encode_body(kind: TypeAdapter[_T], value: _T) -> bytes:
    return _seal(kind.dump_json(value, exclude_none=True, by_alias=False), 0)


def decode_body(kind: TypeAdapter[_T], document: Document) -> _T:
    return _parse(kind, _unseal(document.body, 0, document)[0], document)


def _seal(json: bytes, position: int, *, more: bool = False) -> bytes:
    # The checksum covers the position too, so a record that was moved or repeated is caught.
    return _HEADER.pack(FORMAT, more, crc32(json, position * 2 + more)) + json


def _unseal(record: bytes, position: int, document: Document) -> tuple[bytes, bool]:
    if len(record) < _HEADER.size:
        raise damaged(document, "a record is cut short")
    version, more, checksum = _HEADER.unpack_from(record)
    json = record[_HEADER.size :]
    # Versions stay below 32, so text written over a record isn't taken for one.
    if FORMAT < version < 32:
        raise StorageError(
            f"{document.key!r} is stored in format {version}, and this version of Agentdock reads format "
            f"{FORMAT}. Upgrade Agentdock. Nothing was changed.",
            code="storage_format_unsupported",
        )
    if not 1 <= version <= FORMAT or checksum != crc32(json, position * 2 + more):
        raise damaged(document, f"record {position} fails its checksum")
    return json, more


def _parse(kind: TypeAdapter[_T], json: bytes, document: Document) -> _T:
    try:
        return kind.validate_json(json, by_alias=False, by_name=True)
    except ValidationError:
        raise damaged(document, "a record has an unknown shape") from None


def damaged(document: Document, cause: str) -> StorageError:
    return StorageError(
        f"The stored data of {document.key!r} is damaged: {cause}. Restore it from a backup, or delete the "
        "session. Nothing was changed.",
        code="storage_damaged",
    )


async def _missing(store: Store, document: Document) -> StorageError:
    current = await store.get(document.collection, document.key)
    if current and current.incarnation == document.incarnation:
        return damaged(document, "records are missing")
    return StorageError(f"{document.key!r} was deleted while it was being read.", code="session_deleted")
