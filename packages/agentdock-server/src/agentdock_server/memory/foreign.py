"""An application's own LangGraph `BaseStore`, which the routes use as they do an `ItemStore`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..encoding import Json
from ..errors import ApiError
from .items import Item
from .matching import begins_with, compile_filter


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
        self, prefix: Sequence[str], *, filter: Json | None, refresh: bool, **options: Any
    ) -> list[Item]:
        compile_filter(filter or {})
        found = await self._store.asearch(_labels(prefix), filter=filter, refresh_ttl=refresh, **options)
        # Some stores match a prefix as text, so that the namespace "ann" would also find "anna".
        return [_item(each) for each in found if each.namespace[: len(prefix)] == tuple(prefix)]

    async def namespaces(
        self, *, prefix: Sequence[str], suffix: Sequence[str], **options: Any
    ) -> list[tuple[str, ...]]:
        found = await self._store.alist_namespaces(prefix=_labels(prefix), suffix=tuple(suffix), **options)
        return [each for each in found if begins_with(each, prefix[: len(each)])]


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
