"""Resumes the runs whose requests are decided, whether or not anyone is looking.

A reviewer's request resumes the run itself. This covers a resume that failed, a run whose last request
expired, and a hub that died before it resumed the run. Once resumed, a run is the runtime's to continue.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from agentdock_contracts import AgentClosedError

from ..changes import OWED, Changes
from .approvals import Approvals, refs_of
from .sources import Attached, Source, source_of

logger = logging.getLogger("agentdock.hub")


class Resumer:
    def __init__(self, agents: Mapping[str, Attached], changes: Changes) -> None:
        self._agents = agents
        self._changes = changes
        self._approvals = Approvals(changes)
        self._failed: set[tuple[str, str | None]] = set()

    def has_failed(self, project: str) -> bool:
        return any(failed == project for failed, _ in self._failed)

    async def start_workers(self) -> None:
        """They take up the runs that an earlier hub resumed and left unfinished."""
        for name, attached in self._agents.items():
            with suppress(AgentClosedError):
                await attached.hosted(name).initialize()

    async def resume_decided(self) -> None:
        owed: defaultdict[tuple[str, str | None], list[str]] = defaultdict(list)
        async for change in self._changes.scan(OWED):
            owed[change.project, change.run_id].append(change.ref)
        self._failed &= owed.keys()
        await asyncio.gather(*[self._attempt(*run, refs) for run, refs in owed.items()])

    async def _attempt(self, project: str, run_id: str | None, refs: list[str]) -> None:
        """One run's failure holds up no other, and is logged once."""
        try:
            if run_id and (source := source_of(project, self._agents)):
                await self._advance(source, run_id, refs)
            self._failed.discard((project, run_id))
        except Exception:
            if (project, run_id) not in self._failed:
                logger.exception("Run %r of %s couldn't be resumed. The hub keeps trying.", run_id, project)
            self._failed.add((project, run_id))

    async def _advance(self, source: Source, run_id: str, refs: list[str]) -> None:
        run = await source.run(run_id)
        if run and {*refs} & {*refs_of(source, run)}:
            await self._approvals.deliver(source, run)
        elif not (run and run.status in ("running", "orphaned")):
            await self._approvals.settle(source, refs)
            for ref in refs:
                await self._changes.update(ref, lambda change: change.but(owed=False))
