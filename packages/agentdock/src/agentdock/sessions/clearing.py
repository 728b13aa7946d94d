"""Removing what a session's line holds, when the session is deleted."""

from dataclasses import replace

from agentdock_checkpoint.coordination import due
from agentdock_contracts import StorageError

from .catalog import RUNS, SESSIONS, Address, head_of, line_tag, record_of
from .lines import DATA, Line, Lines

IN_FLIGHT = 60
"""Seconds for which a record or a prompt that isn't in its line may still be on its way there."""


async def clear_queued(lines: Lines, address: Address) -> bool:
    """Delete the queued runs, under the session's lease. Returns whether anything was waiting.

    Calls keep their places until the session is gone, so that they still end if the deletion is cut short.
    """
    store, before = lines.store, await _readable(lines, address.key)
    for item in before.items if before else ():
        # A worker that died while it began the run has taken the line's tag off the record.
        record = await store.get(RUNS, address.key_of(item.id)) if item.kind == "run" and item.taken else None
        if record and record_of(record).address == address and record_of(record).status == "running":
            await store.delete(RUNS, record.key, expected=record.version)

    def calls_only(line: Line) -> Line:
        return replace(line, items=tuple(each for each in line.items if each.kind == "call"), paused=False)

    after = await lines.change(address, calls_only)
    await _delete_unlisted(lines, address.key, after, await store.now() + IN_FLIGHT)
    return before is not None


async def clear_leftovers(lines: Lines, session_key: str) -> None:
    """After a session has gone, remove its calls and what crashes left. A new one may have its id by now."""
    line = await _readable(lines, session_key)
    if line and (calls := [item for item in line.items if item.kind == "call"]):
        head = head_of(await lines.store.get(SESSIONS, session_key))
        if not (head and (head.run or head.has_background)):
            for item in calls:
                await lines.remove(line.address, item)
            line = await lines.get(session_key)
    await _delete_unlisted(lines, session_key, line, await lines.store.now() - IN_FLIGHT)


async def _readable(lines: Lines, session_key: str) -> Line | None:
    """A damaged line goes with its session."""
    try:
        return await lines.get(session_key)
    except StorageError:
        await lines.delete(session_key)
        return None


async def _delete_unlisted(lines: Lines, session_key: str, line: Line | None, until: float) -> None:
    store, tag, items = lines.store, line_tag(session_key), line.items if line else ()
    runs = {line.address.key_of(item.id) for item in items if line and item.kind == "run"}
    data = {item.data for item in items}
    async for record in due(store, RUNS, tag, until):
        if record.key not in runs:
            await store.delete(RUNS, record.key, expected=record.version)
    async for piece in due(store, DATA, tag, until):
        if piece.key.partition(".")[0] not in data:
            await store.delete(DATA, piece.key)
