"""LangGraph's checkpointer interface, async and blocking."""

import copy
import sys
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from ..documents import make_key
from ..store import Store
from .classes import Name
from .layout import EntryStore
from .lineage import copy_thread, drop_runs, keep_latest
from .loops import LoopRunner
from .serializer import Serializer
from .threads import Threads

_PAGE = 25


class CheckpointSaver(BaseCheckpointSaver[int]):
    """A checkpointer for any LangGraph graph. See `BaseCheckpointSaver` for what each method does.

    It stores plain data, messages and LangGraph's own types. Name any other class with `allow`.
    """

    def __init__(self, store: Store, *, serde: SerializerProtocol | None = None) -> None:
        self.serde = serde or Serializer()
        self._entries = EntryStore(store)
        self._runner = LoopRunner(store)

    def allow(self, *classes: type) -> Self:
        """A saver that also stores these pydantic models, dataclasses, enums and named tuples."""
        if not isinstance(self.serde, Serializer):
            raise TypeError(
                "`allow` configures the default serializer. Tell your own `serde` of the classes."
            )
        if others := [entry for entry in classes if not isinstance(entry, type)]:
            raise TypeError(f"`allow` takes classes, not {others[0]!r}.")
        return self._allowing(self.serde, classes)

    def with_allowlist(self, extra_allowlist: Collection[Name]) -> BaseCheckpointSaver[int]:
        if isinstance(self.serde, Serializer):
            return self._allowing(self.serde, extra_allowlist)
        return super().with_allowlist(extra_allowlist)

    def close(self) -> None:
        """Close the adapter from blocking code."""
        self._runner.close()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._runner.run(self._threads.get(config))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        below, left = get_checkpoint_id(before) if before else None, sys.maxsize if limit is None else limit
        while left > 0:
            page = await self._runner.run(self._threads.page(config, filter or {}, below, min(left, _PAGE)))
            for found in page[:left]:
                yield found
            if len(page) < _PAGE:
                return
            below, left = get_checkpoint_id(page[-1].config), left - len(page)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._runner.run(self._threads.put(config, checkpoint, metadata, new_versions))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._runner.run(self._threads.put_writes(config, writes, task_id, task_path))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._runner.run(self._threads.history(config, channels))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._runner.run(self._entries.remove_thread(str(thread_id)))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        runs = {make_key(run_id) for run_id in _ids("run_ids", run_ids)}
        for thread in {
            name for run in runs for name in await self._runner.run(self._entries.threads_of(run))
        }:
            await self._runner.run(drop_runs(self._entries, thread, runs))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._runner.run(copy_thread(self._entries, str(source_thread_id), str(target_thread_id)))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f'strategy must be "keep_latest" or "delete", not {strategy!r}.')
        for thread in _ids("thread_ids", thread_ids):
            if strategy == "delete":
                await self.adelete_thread(thread)
            else:
                await self._runner.run(keep_latest(self._entries, thread))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._runner.wait(self.aget_tuple(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        source = self.alist(config, filter=filter, before=before, limit=limit)

        async def advance() -> CheckpointTuple | None:
            return await anext(source, None)

        while found := self._runner.wait(advance()):
            yield found

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._runner.wait(self.aput(config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._runner.wait(self.aput_writes(config, writes, task_id, task_path))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._runner.wait(self.aget_delta_channel_history(config=config, channels=channels))

    def delete_thread(self, thread_id: str) -> None:
        self._runner.wait(self.adelete_thread(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self._runner.wait(self.adelete_for_runs(run_ids))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self._runner.wait(self.acopy_thread(source_thread_id, target_thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self._runner.wait(self.aprune(thread_ids, strategy=strategy))

    @property
    def _threads(self) -> Threads:
        # LangGraph copies a saver and then replaces its `serde`, so this can't be made just once.
        return Threads(self._entries, self.serde)

    def _allowing(self, serde: Serializer, classes: Iterable[type | Name]) -> Self:
        clone = copy.copy(self)
        clone.serde = serde.allow(classes)
        return clone


def _ids(name: str, ids: Sequence[str]) -> list[str]:
    if isinstance(ids, str):
        raise TypeError(f"{name} must be a list of ids, not one string.")
    return [str(each) for each in ids]
