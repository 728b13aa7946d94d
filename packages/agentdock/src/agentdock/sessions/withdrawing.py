"""Taking back a queued run, or a call in the background, before its turn has come."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Literal

from agentdock_checkpoint import Document

from .catalog import RUNS, Address, record_of
from .finding import look_up
from .lease import RETRY_INTERVAL
from .lines import Item, Line
from .storage import SessionStorage


async def withdraw_run(storage: SessionStorage, address: Address, run_id: str, reason: str) -> bool:
    """Returns whether it did. If not, the run has begun or someone else withdrew it."""

    async def is_queued() -> bool:
        _, found = await look_up(storage.store, address.key_of(run_id))
        return found is not None and found.status == "queued"

    item, first = await mark_cancelled(storage, address, "run", run_id, is_queued)
    if item:
        await end_unstarted(storage, address, item, "cancelled", None, reason)
    return first


async def end_unstarted(
    storage: SessionStorage,
    address: Address,
    item: Item,
    status: Literal["cancelled", "failed"],
    code: str | None,
    message: str,
) -> None:
    """Such a run has no journal, so its record holds its end."""
    claim, found = await look_up(storage.store, address.key_of(item.id))
    if claim and found and found.status == "queued":
        now = await storage.store.now()
        record = replace(record_of(claim), incarnation="", status=status, error_code=code, updated_at=now)
        await storage.store.put(
            RUNS, claim.key, replace(record, message=message).content(), expected=claim.version
        )
    await storage.lines.remove(address, item)


async def mark_cancelled(
    storage: SessionStorage, address: Address, kind: str, id: str, still_waits: Callable[[], Awaitable[bool]]
) -> tuple[Item | None, bool]:
    """The item once it is marked, or `None` if it waits no longer, and whether this call marked it."""
    now, first = await storage.store.now(), False

    async def mark(*, even_if_taken: bool) -> Item | None:
        def edit(line: Line) -> Line:
            nonlocal first
            item = line.find(kind, id)
            first = item is not None and not item.cancelled and (even_if_taken or not item.taken)
            if item is None or not first:
                return line
            return line.changing(
                item, replace(item, cancelled=True, signal=None, due=min(item.due or now, now))
            )

        return (await storage.lines.change(address, edit, now)).find(kind, id)

    while await still_waits():
        item = await mark(even_if_taken=False)
        if item is None or item.cancelled:
            return item, first
        # A worker has set about it, or died doing so. Whoever has the session's lease can tell which.
        async with storage.lease(address) as lease:
            if not isinstance(lease, Document) and await still_waits():
                return await mark(even_if_taken=True), first
        await asyncio.sleep(RETRY_INTERVAL)
    return None, False
