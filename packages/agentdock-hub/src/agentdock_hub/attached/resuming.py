"""Resumes the runs whose requests are decided, whether or not anyone is looking.

A reviewer's request resumes the run itself. This covers a resume that failed, a run whose last request
expired, and a hub that died before or after it resumed the run.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping

from agentdock_checkpoint.coordination import Tasks

from ..changes import OWED, Changes
from .approvals import Approvals, refs_of
from .sources import Attached, Source, source_of

logger = logging.getLogger("agentdock.hub")


class Resumer:
    def __init__(self, agents: Mapping[str, Attached], changes: Changes, tasks: Tasks) -> None:
        self._agents = agents
        self._changes = changes
        self._approvals = Approvals(changes)
        self._tasks = tasks
        self._failed: set[tuple[str, str | None]] = set()

    def has_failed(self, project: str) -> bool:
        return any(failed == project for failed, _ in self._failed)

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
        elif run and run.status == "orphaned":
            context, where = await source.context_of(run), run.session_id
            # Cancelling `recover` would cancel the run, which is its agent's to end.
            self._tasks.once(
                f"recovering run {run_id!r} of {source.project}",
                lambda: asyncio.shield(
                    source.agent.recover(
                        run_id, context, session_id=where, session_namespace=source.namespace
                    )
                ),
            )
        elif not (run and run.status == "running"):
            await self._approvals.settle(source, refs)
            for ref in refs:
                await self._changes.update(ref, lambda change: change.but(owed=False))
