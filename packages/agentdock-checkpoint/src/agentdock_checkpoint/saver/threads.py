"""Translates between LangGraph's checkpoints and stored entries."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from ..documents import make_key
from .entries import Address, Snapshot, Step, Task, Value, Write
from .layout import Chunks, EntryStore, split, tag_of
from .lineage import channel_history
from .serializer import load

_INLINE_VALUE_BYTES = 256
"""A channel's value up to this size is repeated in each checkpoint, which costs less than pointing at it."""
_INLINE_WRITE_BYTES = 16 * 1024


class Threads:
    """The saver's reads and writes, with one serializer."""

    def __init__(self, entries: EntryStore, serde: SerializerProtocol) -> None:
        self._entries = entries
        self._serde = serde

    async def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new: ChannelVersions,
    ) -> RunnableConfig:
        parent = _address(config)
        metadata = get_checkpoint_metadata(config, metadata)
        live, versions = checkpoint["channel_values"], dict(checkpoint["channel_versions"])
        chunks: Chunks = {}

        def dump(value: Any) -> Value:
            return split(*self._serde.dumps_typed(value), chunks, above=_INLINE_VALUE_BYTES)

        # The graph runs on while this waits for the database, so what it has just changed is taken first.
        values = {name: dump(value) for name, value in live.items() if name in new or _is_small(value)}
        rest = {
            key: item for key, item in checkpoint.items() if key not in ("channel_values", "channel_versions")
        }
        snapshot = Snapshot(
            address=parent._replace(id=checkpoint["id"]),
            parent=parent.id or None,
            run=_run(metadata),
            rest=Value(*self._serde.dumps_typed(rest)),
            metadata=Value(*self._serde.dumps_typed(metadata)),
            versions=versions,
            values=values,
        )
        # Forks reuse version numbers, so a version names a value only between a checkpoint and its parent.
        unchanged = [name for name in live if name not in values]
        before = await self._entries.get(parent) if unchanged and parent.id else None
        for name in unchanged:
            if before and name in before.values and before.versions.get(name, "") == versions.get(name):
                values[name] = before.values[name]
            else:
                values[name] = dump(live[name])
        await self._entries.write_chunks(parent.thread, chunks)
        await self._entries.add(
            snapshot, lambda old, snapshot: replace(snapshot, parent=old.parent, inherited=old.inherited)
        )
        return _config(snapshot.address)

    async def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> None:
        address, run = _address(config), _run(get_checkpoint_metadata(config, {}))
        chunks: Chunks = {}
        stored = [
            Write(
                task_id,
                WRITES_IDX_MAP.get(channel, position),
                channel,
                split(*self._serde.dumps_typed(value), chunks, above=_INLINE_WRITE_BYTES),
                run,
            )
            for position, (channel, value) in enumerate(writes)
        ]
        await self._entries.write_chunks(address.thread, chunks)
        await self._entries.add(
            Task(address=address, id=task_id, path=task_path, writes=stored), _merge_tasks
        )

    async def get(self, config: RunnableConfig) -> CheckpointTuple | None:
        address = _address(config)
        async for step in self._entries.steps(
            tag_of(address.thread, address.namespace), start=address.id, page=4
        ):
            return (await self._tuples([step]))[0] if address.id in ("", step.snapshot.address.id) else None
        return None

    async def page(
        self, config: RunnableConfig | None, filter: Mapping[str, Any], before: str | None, size: int
    ) -> list[CheckpointTuple]:
        """At least `size` matches if there are that many, ending between two checkpoint ids."""
        options = (config or {}).get("configurable", {})
        thread, only = options.get("thread_id"), options.get("checkpoint_id")
        namespace = options.get("checkpoint_ns")
        tag = tag_of() if thread is None else tag_of(str(thread), namespace)
        found: list[Step] = []
        async for step in self._entries.steps(tag, start=only, before=before, page=4 * size + 4):
            address = step.snapshot.address
            if (only and address.id != only) or (
                len(found) >= size and address.id != found[-1].snapshot.address.id
            ):
                break
            metadata = self._load(step.snapshot.metadata, {}) if filter else {}
            if namespace in (None, address.namespace) and all(
                metadata.get(k) == v for k, v in filter.items()
            ):
                found.append(step)
        return await self._tuples(found)

    async def history(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> dict[str, DeltaChannelHistory]:
        if not channels:
            return {}
        address = _address(config)
        result: dict[str, DeltaChannelHistory] = {}
        for channel, (seed, writes) in (await channel_history(self._entries, address, channels)).items():
            values = [write.value for write in writes] + ([seed] if seed else [])
            chunks = await self._entries.read_chunks(address.thread, _chunk_ids(values))
            result[channel] = {"writes": [(w.task_id, channel, self._load(w.value, chunks)) for w in writes]}
            if seed:
                result[channel]["seed"] = self._load(seed, chunks)
        return result

    async def _tuples(self, steps: list[Step]) -> list[CheckpointTuple]:
        needed: dict[str, list[Value]] = {}
        for step in steps:
            values = needed.setdefault(step.snapshot.address.thread, [])
            values += [*step.snapshot.values.values(), *(write.value for write in step.writes())]
        chunks: Chunks = {}
        for thread, values in needed.items():
            chunks |= await self._entries.read_chunks(thread, _chunk_ids(values))
        return [self._tuple(step, chunks) for step in steps]

    def _tuple(self, step: Step, chunks: Chunks) -> CheckpointTuple:
        snapshot = step.snapshot
        checkpoint = self._load(snapshot.rest, chunks)
        checkpoint["channel_versions"] = snapshot.versions
        checkpoint["channel_values"] = {
            name: self._load(value, chunks) for name, value in snapshot.values.items()
        }
        return CheckpointTuple(
            config=_config(snapshot.address),
            checkpoint=checkpoint,
            metadata=self._load(snapshot.metadata, chunks),
            parent_config=_config(snapshot.address._replace(id=snapshot.parent)) if snapshot.parent else None,
            pending_writes=[(w.task_id, w.channel, self._load(w.value, chunks)) for w in step.writes()],
        )

    def _load(self, value: Value, chunks: Chunks) -> Any:
        data = value.data if isinstance(value.data, bytes) else b"".join([chunks[id] for id in value.data])
        return load(self._serde, value.type, data)


def _merge_tasks(old: Task, new: Task) -> Task:
    """A plain write is stored once. An interrupt or resume hides the last, which a rollback brings back."""
    taken = {write.position for write in old.writes if write.position >= 0}
    added = [write for write in new.writes if write.position not in taken]
    replaced = {(write.position, write.run) for write in added}
    writes = [write for write in old.writes if (write.position, write.run) not in replaced] + added
    return replace(old, path=old.path or new.path, writes=writes)


def _is_small(value: Any) -> bool:
    """Whether storing the value again is sure to be cheaper than looking for it in the parent."""
    return value is None or type(value) in (bool, int, float) or (type(value) is str and len(value) <= 64)


def _chunk_ids(values: Iterable[Value]) -> list[str]:
    return [chunk for value in values for chunk in value.chunks]


def _run(metadata: CheckpointMetadata) -> str | None:
    return make_key(str(metadata["run_id"])) if metadata.get("run_id") else None


def _address(config: RunnableConfig) -> Address:
    options = config.get("configurable", {})
    if options.get("thread_id") is None:
        raise ValueError('The saver needs a thread: pass config={"configurable": {"thread_id": ...}}.')
    return Address(
        str(options["thread_id"]), options.get("checkpoint_ns") or "", str(options.get("checkpoint_id") or "")
    )


def _config(address: Address) -> RunnableConfig:
    thread, namespace, checkpoint_id = address
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}
