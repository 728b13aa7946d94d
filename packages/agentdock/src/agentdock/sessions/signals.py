"""Signals: news from the application that a call in the background waits for."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from secrets import token_urlsafe

from pydantic_core import to_json

from agentdock_checkpoint import Content, Store
from agentdock_contracts import InvalidArgumentError, InvalidValueError, StorageError

from ..values import normalize
from .catalog import Address
from .lines import Item, Line, Lines

_MAX_PAYLOAD_BYTES = 256 * 1024
_SIGNALS = "signals"
_UNDELIVERED = "undelivered"
"""Tags a signal until every call that waited for it has been woken."""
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
    content = Content(body=payload, tags=(_UNDELIVERED,), ttl=_KEPT_FOR)
    while not (version := await lines.store.put(_SIGNALS, key, content, expected=None)):
        if first := await lines.store.get(_SIGNALS, key):
            return await _deliver(lines, key, first.body, first.version)
    return await _deliver(lines, key, payload, version)


async def deliver_left_signals(lines: Lines) -> None:
    """Finish for senders that died. It does no harm to one that is still at work."""
    async for signal in lines.store.scan(_SIGNALS, _UNDELIVERED):
        with suppress(StorageError):  # A damaged line holds up no other signal.
            await _deliver(lines, signal.key, signal.body, signal.version)


async def _deliver(lines: Lines, key: str, payload: bytes, version: str) -> list[Line]:
    # A call enters its line and then looks for the signal, so one of the two finds the other.
    waiting = [line.address async for line in lines.scan(key)]
    woken = [await wake_calls(lines, address, key, payload) for address in waiting]
    await lines.store.put(_SIGNALS, key, Content(body=payload, ttl=_KEPT_FOR), expected=version)
    return woken


async def wake_calls(lines: Lines, address: Address, key: str, payload: bytes) -> Line:
    """Each call gets its own copy of the payload, since its turn may come after the signal has expired."""
    now = await lines.store.now()

    def waits(item: Item) -> bool:
        return item.signal == key and not item.taken and (item.due is None or now < item.due)

    line = await lines.get(address.key) or Line(address=address)
    for item in filter(waits, line.items):
        woken = replace(item, due=now, signal=None, data=token_urlsafe(12))
        assert woken.data is not None
        await lines.put_data(address, woken.data, payload, now)
        line = await lines.change(address, partial(_swap, item, woken), now)
        # If the reply to that write was lost, a worker may have taken the item since.
        if all(each.data != woken.data for each in line.items):
            await lines.delete_data(woken.data)
    return line


def _swap(old: Item, new: Item, line: Line) -> Line:
    return line.changing(old, new) if old in line.items else line
