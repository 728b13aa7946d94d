"""The pass that rebuilds a collection's tags and sort keys, and the record of how far it has come."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from .documents import Content, Document

_PROGRESS = "agentdock-indexes"
_BATCH = 50


class _Documents(Protocol):
    async def get_many(self, collection: str, keys: Sequence[str]) -> dict[str, Document]: ...

    async def put(
        self, collection: str, key: str, content: Content, *, expected: str | None
    ) -> str | None: ...


class _Progress(NamedTuple):
    version: int
    done: bool
    reached: str | None
    """Every key up to this one is at `version`."""

    def rank(self) -> tuple[int, bool, bool, str]:
        """Greater for further progress."""
        return self.version, self.done, self.reached is not None, self.reached or ""


async def reindex(
    store: _Documents,
    collection: str,
    name: str,
    version: int,
    keys_after: Callable[[str | None], AsyncIterator[list[str]]],
    rebuild: Callable[[Document], Awaitable[bool]],
) -> None:
    """Rebuild each document in order of key. Passes of the same `name` skip what another has done."""
    finished = _Progress(version, True, None)
    progress = await _advance(store, name, _Progress(version, False, None))
    if progress.rank() >= finished.rank():
        return
    async for keys in keys_after(progress.reached):
        for start in range(0, len(keys), _BATCH):
            reached = progress.reached
            if batch := [key for key in keys[start : start + _BATCH] if reached is None or key > reached]:
                await _rebuild_all(store, collection, batch, rebuild)
                progress = await _advance(store, name, _Progress(version, False, batch[-1]))
                if progress.rank() >= finished.rank():
                    return
    await _advance(store, name, finished)


async def _rebuild_all(
    store: _Documents, collection: str, keys: list[str], rebuild: Callable[[Document], Awaitable[bool]]
) -> None:
    """A document that a writer changed meanwhile is read again."""
    while keys:
        documents = [each for each in (await store.get_many(collection, keys)).values() if each.body]
        # Failures are raised afterwards, so that no write outlives the pass.
        outcomes = await asyncio.gather(*map(rebuild, documents), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        keys = [each.key for each, rebuilt in zip(documents, outcomes, strict=True) if not rebuilt]


async def _advance(store: _Documents, name: str, progress: _Progress) -> _Progress:
    """Store `progress` unless another process has come further, and return the furthest."""
    while True:
        document = (await store.get_many(_PROGRESS, [name])).get(name)
        if document and (stored := _Progress(*json.loads(document.body))).rank() >= progress.rank():
            return stored
        content = Content(body=json.dumps(progress).encode())
        if await store.put(_PROGRESS, name, content, expected=document.version if document else None):
            return progress
