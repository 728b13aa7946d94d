"""What the saver stores for a thread, and its form as bytes."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ormsgpack
from langgraph.checkpoint.base import ChannelVersions, writes_sort_key

from ..documents import make_key
from ..errors import CheckpointError

FORMAT = 1
"""The first byte of everything stored."""


class Value(NamedTuple):
    """A serialized value: its bytes, or the ids of the chunks that hold them."""

    type: str
    data: bytes | tuple[str, ...]

    @property
    def chunks(self) -> tuple[str, ...]:
        return () if isinstance(self.data, bytes) else self.data


class Write(NamedTuple):
    """One update that a task made to one channel."""

    task_id: str
    position: int
    """Its place among the task's writes. Errors, interrupts and resumes have fixed negative ones."""
    channel: str
    value: Value
    run: str | None


class History(NamedTuple):
    """What a delta channel is rebuilt from: its last whole value, and the writes since, oldest first."""

    seed: Value | None
    writes: list[Write]


class Address(NamedTuple):
    """Names one checkpoint."""

    thread: str
    namespace: str
    id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    """A checkpoint, without the writes made after it."""

    address: Address
    parent: str | None
    run: str | None
    rest: Value
    """The fields of LangGraph's checkpoint that the saver doesn't look into."""
    metadata: Value
    versions: ChannelVersions
    values: dict[str, Value]
    inherited: dict[str, History] | None = None
    """Stands in for its ancestors once any of them has been removed."""

    @property
    def key(self) -> str:
        return make_key("checkpoint", *self.address)

    @property
    def runs(self) -> set[str]:
        return {self.run} if self.run else set()

    def all_values(self) -> Iterator[Value]:
        yield from (self.rest, self.metadata, *self.values.values())
        for seed, writes in (self.inherited or {}).values():
            yield from [seed] if seed else []
            yield from (write.value for write in writes)


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """The writes that one task made after a checkpoint, in the order they arrived."""

    address: Address
    id: str
    path: str
    writes: list[Write]

    @property
    def key(self) -> str:
        return make_key("task", *self.address, self.id)

    @property
    def runs(self) -> set[str]:
        return {write.run for write in self.writes if write.run}

    def all_values(self) -> Iterator[Value]:
        return (write.value for write in self.writes)


Entry = Snapshot | Task


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """A checkpoint with the tasks that followed it."""

    snapshot: Snapshot
    tasks: list[Task] = field(default_factory=list)

    def writes(self) -> list[Write]:
        """The writes in force, in the order that LangGraph applied them."""
        latest = {
            writes_sort_key(task.path, task.id, write.position): write
            for task in self.tasks
            for write in task.writes
        }
        return [latest[place] for place in sorted(latest)]


def encode(entry: Entry) -> bytes:
    # Ids go as bytes, since MessagePack text can't hold a lone surrogate.
    address = [part.encode(errors="surrogatepass") for part in entry.address]
    if isinstance(entry, Task):
        fields: list[Any] = ["task", address, entry.id, entry.path, entry.writes]
    else:
        fields = ["checkpoint", address, entry.parent, entry.run, entry.rest, entry.metadata]
        fields += [entry.versions, entry.values, entry.inherited]
    return ormsgpack.packb(fields, default=list)


def decode(data: bytes) -> Entry:
    kind, parts, *fields = ormsgpack.unpackb(data)
    address = Address(*[part.decode(errors="surrogatepass") for part in parts])
    if kind == "task":
        return Task(address=address, id=fields[0], path=fields[1], writes=_writes(fields[2]))
    parent, run, rest, metadata, versions, values, inherited = fields
    return Snapshot(
        address=address,
        parent=parent,
        run=run,
        rest=_value(rest),
        metadata=_value(metadata),
        versions=versions,
        values={channel: _value(value) for channel, value in values.items()},
        inherited=inherited
        and {
            channel: History(seed and _value(seed), _writes(writes))
            for channel, (seed, writes) in inherited.items()
        },
    )


def add_header(data: bytes) -> bytes:
    """Put the format version and a checksum in front."""
    return bytes([FORMAT]) + zlib.crc32(data).to_bytes(4) + data


def strip_header(key: str, body: bytes) -> bytes:
    data = body[5:]
    if len(body) < 5 or body[1:5] != zlib.crc32(data).to_bytes(4):
        raise CheckpointError(f"The stored graph data {key!r} is damaged.")
    if body[0] != FORMAT:
        raise CheckpointError(
            f"The stored graph data {key!r} has format {body[0]}, and this version reads format {FORMAT}. "
            "Upgrade agentdock-checkpoint."
        )
    return data


def _value(raw: Any) -> Value:
    return Value(raw[0], raw[1] if isinstance(raw[1], bytes) else tuple(raw[1]))


def _writes(raw: Any) -> list[Write]:
    return [Write(task, position, channel, _value(value), run) for task, position, channel, value, run in raw]
