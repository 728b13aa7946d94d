"""Lets a graph's nodes reach the server's long-term memory."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    ensure_embeddings,
    get_text_at_path,
)

from agentdock_server import ItemStore, SemanticIndex


class StoreBridge(BaseStore):
    """An `ItemStore` as a LangGraph `BaseStore`. Make it on the event loop that the database is used on."""

    supports_ttl = True

    def __init__(self, items: ItemStore) -> None:
        self._items = items
        self._loop = asyncio.get_running_loop()
        self.ttl_config = {"default_ttl": items.default_ttl, "refresh_on_read": items.refresh_on_read}

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Apply the operations from a thread, such as a sync node's."""
        if asyncio._get_running_loop() is self._loop:
            raise RuntimeError(
                "A blocking call to the store would freeze the event loop that has to answer it. "
                "In an async node, use the async methods, such as `await store.aget(...)`."
            )
        return asyncio.run_coroutine_threadsafe(self.abatch(ops), self._loop).result()

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Apply the operations in order, from any event loop."""
        if asyncio.get_running_loop() is not self._loop:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.abatch(ops), self._loop))
        return [await self._apply(op) for op in ops]

    async def _apply(self, op: Op) -> Result:
        match op:
            case GetOp():
                item = await self._items.get(op.namespace, op.key, refresh=op.refresh_ttl)
                return Item(**_fields(item)) if item else None
            case SearchOp():
                found = self._items.search(
                    op.namespace_prefix,
                    filter=op.filter,
                    query=op.query,
                    limit=op.limit,
                    offset=op.offset,
                    refresh=op.refresh_ttl,
                )
                return [SearchItem(**_fields(item), score=item.score) async for item in found]
            case ListNamespacesOp():
                paths = {each.match_type: each.path for each in op.match_conditions or ()}
                if len(paths) < len(op.match_conditions or ()):
                    raise ValueError("Namespaces are listed by at most one prefix and one suffix.")
                return await self._items.namespaces(
                    prefix=paths.get("prefix", ()),
                    suffix=paths.get("suffix", ()),
                    max_depth=op.max_depth,
                    limit=op.limit,
                    offset=op.offset,
                )
            case PutOp() if op.value is not None:
                await self._items.put(op.namespace, op.key, op.value, index=op.index, ttl=op.ttl)
            case PutOp():
                await self._items.delete(op.namespace, op.key)
        return None


def semantic_index(config: IndexConfig) -> SemanticIndex:
    """An index for an `ItemStore`, from LangGraph's `dims`, `embed` and `fields`."""
    return _Index(config)


class _Index:
    def __init__(self, config: IndexConfig) -> None:
        self._embeddings = ensure_embeddings(config.get("embed"))
        self._dims = config.get("dims")
        self._fields = config.get("fields") or ["$"]

    async def embed_item(self, value: dict[str, Any], fields: Sequence[str] | None) -> list[Sequence[float]]:
        paths = self._fields if fields is None else fields
        texts = list(dict.fromkeys(text for path in paths for text in get_text_at_path(value, path) if text))
        return (
            [self._checked(each) for each in await self._embeddings.aembed_documents(texts)] if texts else []
        )

    async def embed_query(self, query: str) -> Sequence[float]:
        return self._checked(await self._embeddings.aembed_query(query))

    def _checked(self, vector: Sequence[float]) -> Sequence[float]:
        if self._dims and len(vector) != self._dims:
            raise ValueError(f"The index has dims={self._dims}, and its model gave {len(vector)} numbers.")
        return vector


def _fields(item: Any) -> dict[str, Any]:
    times = {"created_at": item.created_at, "updated_at": item.updated_at}
    return {"namespace": item.namespace, "key": item.name, "value": item.value, **times}
