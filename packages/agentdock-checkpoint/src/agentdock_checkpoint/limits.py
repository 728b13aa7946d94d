"""The checks that keep what an adapter is given within the contract."""

import re
from collections.abc import Sequence
from itertools import filterfalse

from .documents import MAX_BYTES, MAX_NAME, MAX_ORDERS, MAX_SELECTED_TAGS, Content, Selection
from .errors import CheckpointError

_NAME = re.compile(rf"[!-z|~]{{0,{MAX_NAME}}}")


def check_names(*names: str) -> None:
    for name in filterfalse(_NAME.fullmatch, names):
        raise CheckpointError(
            f"{name[:80]!r} can't be a collection, key, tag or sort key. Each is at most {MAX_NAME} "
            "printable ASCII characters, with no space and no brace; make_key() makes one of any text."
        )


def check_content(content: Content) -> None:
    check_names(content.sort, *content.tags)
    check_size(content.body)
    if content.orders:
        check_names(*content.orders, *content.orders.values())
        if len(content.orders) > MAX_ORDERS:
            raise CheckpointError(f"A document has {len(content.orders)} orders; the limit is {MAX_ORDERS}.")


def check_size(*values: bytes) -> None:
    if (size := max(map(len, values))) > MAX_BYTES:
        raise CheckpointError(f"A body or record has {size:,} bytes; the limit is {MAX_BYTES:,}.")


def select(
    collection: str, tag: str | Sequence[str], order: str | None, start: str | None, stop: str | None
) -> Selection:
    tags = (tag,) if isinstance(tag, str) else tuple(dict.fromkeys(tag))
    check_names(collection, *tags, *filter(None, (order, start, stop)))
    if not tags and order is None:
        raise CheckpointError("A query needs a tag or an order.")
    if len(tags) > MAX_SELECTED_TAGS:
        raise CheckpointError(f"A query asks for {len(tags)} tags; the limit is {MAX_SELECTED_TAGS}.")
    return Selection(collection=collection, tags=tags, order=order, start=start, stop=stop)
