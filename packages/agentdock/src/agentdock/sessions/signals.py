"""Signals: news from the application that a call in the background waits for."""

from dataclasses import replace
from functools import partial
from secrets import token_urlsafe

from pydantic_core import to_json

from agentdock_checkpoint import Content, Store
from agentdock_contracts import InvalidArgumentError, InvalidValueError

from ..values import normalize
from .catalog import Address
from .lines import LINES, Item, Line, Lines

_MAX_PAYLOAD_BYTES = 256 * 1024
_SIGNALS = "signals"
_KEPT_FOR = 7 * 24 * 3600


def payload_of(value: object) -> bytes:
    try:
        payload = to_json(normalize(value))
    except InvalidValueError as error:
        raise InvalidArgumentError(f"Invalid payload: {error}.") from None
    if len(payload) > _MAX_PAYLOAD_BYTES:
        raise InvalidArgumentError(
            f"The payload has {len(payload):,} bytes as JSON, and the limit is {_MAX_PAYLOAD_BYTES:,}."
        )
    return payload


async def read_signal(store: Store, key: str) -> bytes | None:
    document = await store.get(_SIGNALS, key)
    return document.body if document else None


async def send_signal(lines: Lines, key: str, payload: bytes) -> list[Line]:
    """Store the signal, and wake the calls that wait for it. Of several payloads, the first stays."""
    store = lines.store
    if not await store.put(_SIGNALS, key, Content(body=payload, ttl=_KEPT_FOR), expected=None):
        payload = await read_signal(store, key) or payload
    # A call enters its line and then looks for the signal, so one of the two finds the other.
    waiting = [lines.codec.decode(document).address async for document in store.scan(LINES, key)]
    return [await wake_calls(lines, address, key, payload) for address in waiting]


async def wake_calls(lines: Lines, address: Address, key: str, payload: bytes) -> Line:
    """Each call gets its own copy of the payload, since its turn may come after the signal has expired."""
    now = await lines.store.now()

    def waits(item: Item) -> bool:
        return item.signal == key and not item.taken and (item.due is None or now < item.due)

    line = await lines.get(address.key) or Line(address=address)
    for item in filter(waits, line.items):
        woken = replace(item, due=now, signal=None, data=token_urlsafe(12))
        assert woken.data is not None
        await lines.put_data(address, woken.data, payload)
        line = await lines.change(address, partial(_swap, item, woken), now)
        if woken not in line.items:
            await lines.delete_data(woken.data)
    return line


def _swap(old: Item, new: Item, line: Line) -> Line:
    return line.changing(old, new) if old in line.items else line
