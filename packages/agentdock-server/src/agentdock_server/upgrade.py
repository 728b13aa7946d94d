"""Brings records of format 1 to the current format. It can be cut short, and any process may do it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from .auth import identity_only
from .engine.run import Run
from .errors import logger
from .formats import FORMAT
from .owned import FORMAT_1, Owned
from .records import Records
from .threads import Thread

_O = TypeVar("_O", bound=Owned)
_AT_ONCE = 32


class Upgrade(Generic[_O]):
    """One collection's upgrade. `changes` gives the fields to set on a record."""

    def __init__(
        self, records: Records[_O], changes: Callable[[_O], Awaitable[dict[str, Any]]] | None = None
    ) -> None:
        self._records = records
        self._changes = changes
        self._found_any = False

    async def run(self) -> None:
        """It is repeated, since in a rolling deploy the earlier version goes on writing format 1."""
        batch: list[_O] = []
        async for record in self._records.scan(FORMAT_1, skip_newer=True):
            if not self._found_any:
                logger.warning(
                    "Upgrading the %ss that an earlier version stored.", type(record).__name__.lower()
                )
                self._found_any = True
            batch.append(record)
            if len(batch) == _AT_ONCE:
                await asyncio.gather(*map(self._upgrade, batch))
                batch = []
        await asyncio.gather(*map(self._upgrade, batch))

    async def _upgrade(self, record: _O | None) -> None:
        while record and record.format == 1:
            changes = await self._changes(record) if self._changes else {}
            if await self._records.save(record.but(**changes, format=FORMAT)):
                return
            record = await self._records.get(record.key)


async def upgrade_thread(runs: Records[Run], thread: Thread) -> dict[str, Any]:
    """A thread gets the owner of its first run, and its ended runs lose what `authenticate` returned."""
    owner = thread.owner
    async for run in runs.scan(thread.thread_id):
        if not run.ended_at:
            await runs.save(run)  # This lists it as unfinished.
        if run.user:
            owner = run.user["identity"] if owner is None else owner
            if run.ended_at and not thread.open_run(run.run_id) and run.user != identity_only(run.user):
                await runs.change(run, lambda old: old.but(user=identity_only(old.user)))
    return {"owner": owner}
