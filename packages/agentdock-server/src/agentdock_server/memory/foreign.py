"""An application's own LangGraph `BaseStore`, which the routes use as they do an `ItemStore`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from ..encoding import Json
from ..errors import ApiError
from .items import Item
from .matching import begins_with, compile_filter

_BATCH = 100


class ForeignStore:
    """See `ItemStore` for what each method does."""

    def __init__(self, store: Any) -> None:
        if not hasattr(store, "abatch"):
            raise TypeError(
                f"store must be an ItemStore or a LangGraph BaseStore, not {type(store).__name__}."
            )
        self._store = store
        ttl = store.ttl_config or {}
        self.default_ttl: float | None = ttl.get("default_ttl")
        self.refresh_on_read: bool = ttl.get("refresh_on_read", True)
        # LangGraph's own stores have this attribute. One that doesn't may well search by meaning.
        self.index = getattr(store, "index_config", True)

    async def put(
        self,
        namespace: Sequence[str],
        name: str,
        value: Mapping[str, Any],
        *,
        index: Sequence[str] | Literal[False] | None,
        ttl: float | None,
    ) -> None:
        if ttl is not None and not self._store.supports_ttl:
            raise ApiError(422, "ttl: This server's store doesn't support it.")
        await self._store.aput(_labels(namespace), name, value, index, ttl=ttl)

    async def get(self, namespace: Sequence[str], name: str, *, refresh: bool) -> Item | None:
        found = await self._store.aget(_labels(namespace), name, refresh_ttl=refresh)
        return _item(found) if found else None

    async def delete(self, namespace: Sequence[str], name: str) -> None:
        await self._store.adelete(_labels(namespace), name)

    async def search(
        self, prefix: Sequence[str], *, filter: Json | None, refresh: bool, query: str | None, **paging: int
    ) -> AsyncIterator[Item]:
        compile_filter(filter or {})
        read = partial(self._store.asearch, _labels(prefix), filter=filter, query=query, refresh_ttl=refresh)
        async for each in _page(read, lambda each: each.namespace[: len(prefix)] == tuple(prefix), **paging):
            yield _item(each)

    async def namespaces(
        self, *, prefix: Sequence[str], suffix: Sequence[str], max_depth: int | None, **paging: int
    ) -> list[tuple[str, ...]]:
        named = {"prefix": _labels(prefix), "suffix": tuple(suffix), "max_depth": max_depth}
        read = partial(self._store.alist_namespaces, **named)
        return [
            each async for each in _page(read, lambda each: begins_with(each, prefix[: len(each)]), **paging)
        ]


async def _page(
    read: Callable[..., Awaitable[list[Any]]], belongs: Callable[[Any], bool], *, limit: int, offset: int
) -> AsyncIterator[Any]:
    """Some stores match a prefix as text, so that the namespace "ann" also finds "anna".

    Leaving those out of the store's own page would make it look like the last, so this counts from the start.
    """
    position = count = 0
    while True:
        size = min(offset + limit, _BATCH)
        batch = await read(limit=size, offset=position)
        for each in filter(belongs, batch):
            count += 1
            if count > offset:
                yield each
            if count == offset + limit:
                return
        if len(batch) < size:
            return
        position += size


def _labels(namespace: Sequence[str]) -> tuple[str, ...]:
    """An auth handler may have added a label, such as an email address, that a `BaseStore` can't hold."""
    if any("." in label for label in namespace):
        raise ApiError(422, "namespace: This server's store takes no label with a period in it.")
    return tuple(namespace)


def _item(found: Any) -> Item:
    return Item.model_construct(
        namespace=found.namespace,
        name=found.key,
        value=found.value,
        created_at=found.created_at,
        updated_at=found.updated_at,
        score=getattr(found, "score", None),
    )
