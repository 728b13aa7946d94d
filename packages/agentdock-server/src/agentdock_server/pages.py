"""Sending a list, so that no request makes the server hold more than a bounded part of it.

A page is never cut short, since clients take a short page for the last.
"""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from typing import Any, TypeVar

from starlette.responses import Response, StreamingResponse

from .encoding import dumps
from .errors import ApiError
from .streaming import slices

_T = TypeVar("_T")

PAGE_BYTES = 16 * 1024 * 1024
DEFAULT_LIMIT = 10
"""Clients ask for this many without a choice, so a page of this size is sent however large it is."""


async def json_list(
    items: AsyncIterable[Any], *, limit: int, headers: Mapping[str, str] | None = None, field: str = ""
) -> Response:
    """An array, or an object with the array in `field`. `headers` may be filled in as `items` are read."""
    opening, closing = (b'{"%b":[' % field.encode(), b"]}") if field else (b"[", b"]")
    encoded = (dumps(item) async for item in items)
    pieces, size = [], 0
    async for piece in encoded:
        pieces.append(piece)
        size += len(piece)
        if size <= PAGE_BYTES:
            continue
        if limit > DEFAULT_LIMIT:
            fits = max(len(pieces) - 1, DEFAULT_LIMIT)
            raise ApiError(413, f"limit: The page would take more than {PAGE_BYTES:,} bytes. Ask for {fits}.")
        body = _rest(opening + b",".join(pieces), encoded, closing)
        return StreamingResponse(body, headers=headers, media_type="application/json")
    return Response(opening + b",".join(pieces) + closing, headers=headers, media_type="application/json")


async def _rest(piece: bytes, encoded: AsyncIterator[bytes], closing: bytes) -> AsyncIterator[bytes]:
    """The next item is made only once the client has taken the one before."""
    while True:
        for part in slices(piece):
            yield part
        if not (piece := await anext(encoded, b"")):
            break
        yield b","
    yield closing


async def listed(items: Iterable[_T]) -> AsyncIterator[_T]:
    for item in items:
        yield item
