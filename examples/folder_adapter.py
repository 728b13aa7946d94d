"""A storage adapter of your own: sessions as files in a folder, for the processes of one Unix machine.

    python examples/folder_adapter.py    # runs the conformance suite

One lock covers the folder and a query reads its whole collection, so it is for study, not for load.
"""

import asyncio
import fcntl
import json
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Concatenate, ParamSpec, TypeVar

from agentdock_checkpoint import Acquisition, CheckpointAdapter, Content, Cursor, Document, Lease
from agentdock_checkpoint.conformance import CHECKS, run_conformance

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(kw_only=True)
class Row:
    """A document's file. Writing it commits a change: records past its `length` don't count."""

    collection: str
    key: str
    incarnation: str
    version: str = ""
    body: str = ""
    tags: list[str] = field(default_factory=list)
    sort: str = ""
    expires_at: float | None = None
    token: str | None = None
    leased_until: float = 0
    length: int = 0

    def is_live(self) -> bool:
        return self.expires_at is None or max(self.expires_at, self.leased_until) > time.time()

    def fill(self, content: Content, version: str) -> None:
        self.body, self.tags, self.sort = content.body.hex(), list(content.tags), content.sort
        self.expires_at = None if content.ttl is None else time.time() + content.ttl
        self.version = version

    def document(self) -> Document:
        return Document(
            collection=self.collection,
            key=self.key,
            body=bytes.fromhex(self.body),
            sort=self.sort,
            version=self.version,
            incarnation=self.incarnation,
            length=self.length,
            leased=self.leased_until > time.time(),
        )


def atomic(
    method: Callable[Concatenate["FolderCheckpoint", P], T],
) -> Callable[Concatenate["FolderCheckpoint", P], Coroutine[Any, Any, T]]:
    """Run a blocking method off the event loop, while no other thread or process runs one."""

    def locked(self: "FolderCheckpoint", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return method(self, *args, **kwargs)

    return lambda self, /, *args, **kwargs: asyncio.to_thread(locked, self, *args, **kwargs)


class FolderCheckpoint(CheckpointAdapter):
    """Keeps a document in COLLECTION/KEY/row, and each record of its log in a numbered file beside it."""

    bound_to_loop = False

    def __init__(self, folder: str | Path) -> None:
        super().__init__()
        self.folder = Path(folder)

    async def connect(self) -> None:
        await asyncio.to_thread(make_folder, self.folder)

    async def disconnect(self) -> None:
        """Nothing stays open between operations."""

    def is_transient(self, error: Exception) -> bool:
        return False

    async def now(self) -> float:
        return time.time()

    @atomic
    def get(self, collection: str, keys: Sequence[str]) -> list[Document]:
        return [row.document() for key in keys if (row := self._find(collection, key))]

    @atomic
    def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        rows = map(load, (self.folder / digest(collection)).glob("*/row"))
        index = {Cursor(row.sort, row.key): row for row in rows if row and tag in row.tags}
        places = [at for at in index if after is None or (at < after if descending else at > after)]
        return [index[at].document() for at in sorted(places, reverse=descending)[:limit]]

    @atomic
    def put(self, collection: str, key: str, content: Content, *, version: str, expected: str | None) -> bool:
        row = self._find(collection, key)
        if (row.version if row else None) != expected:
            return False
        row = row or Row(collection=collection, key=key, incarnation=version)
        row.fill(content, version)
        self._save(row)
        return True

    @atomic
    def delete(self, collection: str, key: str, *, expected: str | None, token: str | None) -> bool:
        row = self._find(collection, key)
        if row is None or expected not in (None, row.version) or token not in (None, row.token):
            return False
        remove(self._place(collection, key))
        return True

    @atomic
    def acquire(self, lease: Lease, ttl: float) -> Acquisition:
        if not (row := self._find(lease.collection, lease.key)):
            row = Row(collection=lease.collection, key=lease.key, incarnation=lease.token)
            row.fill(Content(ttl=0), lease.token)
        now = time.time()
        if granted := row.leased_until <= now or row.token == lease.token:
            row.token, row.leased_until = lease.token, now + ttl
            self._save(row)
        return Acquisition(granted, row.document(), now)

    @atomic
    def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        held = {lease: row for lease in leases if (row := self._held(lease))}
        for row in held.values():
            row.leased_until = time.time() + ttl
            self._save(row)
        return list(held)

    @atomic
    def release(self, lease: Lease) -> None:
        if row := self._held(lease):
            row.token, row.leased_until = None, 0
            self._save(row)

    @atomic
    def append(
        self,
        lease: Lease,
        position: int,
        records: Sequence[bytes],
        *,
        content: Content | None,
        version: str,
        release: bool,
    ) -> bool:
        row = self._held(lease)
        if row is None or row.length != position:
            return False
        for at, record in enumerate(records, position):
            write(self._place(row.collection, row.key) / str(at), record)
        row.length += len(records)
        if content:
            row.fill(content, version)
        if release:
            row.token, row.leased_until = None, 0
        self._save(row)
        return True

    @atomic
    def read(self, document: Document, start: int, stop: int) -> list[bytes]:
        row = self._find(document.collection, document.key)
        if row is None or row.incarnation != document.incarnation:
            return []
        place = self._place(row.collection, row.key)
        return [(place / str(at)).read_bytes() for at in range(start, stop)]

    async def purge(self) -> AsyncIterator[None]:
        await self._remove_expired()
        yield

    @atomic
    def _remove_expired(self) -> None:
        for place in list(self.folder.glob("*/*/")):
            if not load(place / "row"):
                remove(place)

    def _place(self, collection: str, key: str) -> Path:
        return self.folder / digest(collection) / digest(key)

    def _find(self, collection: str, key: str) -> Row | None:
        return load(self._place(collection, key) / "row")

    def _held(self, lease: Lease) -> Row | None:
        row = self._find(lease.collection, lease.key)
        return row if row and row.token == lease.token else None

    def _save(self, row: Row) -> None:
        write(self._place(row.collection, row.key) / "row", json.dumps(asdict(row)).encode())


def digest(name: str) -> str:
    """Names may hold slashes and dots, and may differ only in case."""
    return sha256(name.encode()).hexdigest()


def load(path: Path) -> Row | None:
    row = Row(**json.loads(path.read_bytes())) if path.exists() else None
    return row if row and row.is_live() else None


def write(path: Path, data: bytes) -> None:
    """A power cut leaves the old file or the new one."""
    make_folder(path.parent)
    draft = path.with_name("draft")
    draft.write_bytes(data)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def remove(place: Path) -> None:
    (place / "row").unlink(missing_ok=True)
    sync(place)
    shutil.rmtree(place)


def make_folder(path: Path) -> None:
    if not path.exists():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


async def main() -> None:
    with TemporaryDirectory() as folder:
        async with FolderCheckpoint(folder) as adapter, FolderCheckpoint(folder) as peer:
            await run_conformance(adapter, peer=peer)
    print(f"All {len(CHECKS)} checks passed.")


if __name__ == "__main__":
    asyncio.run(main())
