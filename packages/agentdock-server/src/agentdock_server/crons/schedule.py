"""Crons, and how each firing becomes one run."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, Self
from uuid import UUID, uuid5
from zoneinfo import ZoneInfo

from cronsim import CronSim

from agentdock_checkpoint import make_key

from ..auth import User, identity_only
from ..bodies import parse
from ..encoding import Json, now
from ..engine.requests import RunRequest
from ..engine.run import Run
from ..errors import ApiError, logger
from ..owned import Owned
from ..records import SCHEDULED, Records, Scheduled
from ..server import Server
from ..upgrade import Upgrade


class Cron(Owned, Scheduled, frozen=True):
    """A run's body, and when to run it."""

    cron_id: str
    assistant_id: str
    thread_id: str | None
    schedule: str
    timezone: str | None
    end_time: datetime | None
    enabled: bool
    on_run_completed: Literal["delete", "keep"] | None
    payload: Json
    user: Json | None
    """Whom its runs are authorized as. While it has no next time, only the identity."""

    @property
    def key(self) -> str:
        return self.cron_id

    @property
    def tags(self) -> Sequence[str]:
        return [*super().tags, *([SCHEDULED] if self.due_at else [])]

    @property
    def run_id(self) -> str:
        """The id of the run that is due, which every process arrives at alike."""
        return str(uuid5(UUID(self.cron_id), self.sort))

    def request(self) -> RunRequest:
        fixed = {"metadata": self.metadata, "on_completion": self.on_run_completed}
        return parse(RunRequest, {**self.payload, **fixed})

    def next_after(self, moment: datetime) -> Self:
        """Due at its first time after `moment`, if it has one."""
        times = CronSim(self.schedule, moment.astimezone(ZoneInfo(self.timezone or "UTC")))
        # In the hour that a change of clocks repeats, the next time on the wall may have passed already.
        due = next((time for time in (each.astimezone(UTC) for each in times) if time > moment), None)
        over = due is None or (self.end_time is not None and due > self.end_time)
        if over or not self.enabled:
            return self.but(due_at=None, user=identity_only(self.user))
        return self.but(due_at=due)

    def show(self) -> Json:
        """Its JSON in the protocol."""
        return {
            **self.model_dump(exclude={"due_at", "owner", "user"}),
            "payload": {**self.payload, "metadata": self.metadata},
            "user_id": self.user and self.user["identity"],
            "next_run_date": self.due_at,
        }


async def _upgrade(cron: Cron) -> Json:
    owner = cron.user["identity"] if cron.user and cron.owner is None else cron.owner
    return {"owner": owner, "user": cron.user if cron.due_at else identity_only(cron.user)}


class Scheduler:
    """Fires each time once: one process holds the firing, and after a crash the run's id is the same."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.crons = Records(server.checkpoint.store, "server_crons", Cron)
        server.agenda(self.crons, self._fire, retry_after=server.settings.lease_ttl)
        server.on_run_end.append(self._ended)
        server.upgrades.append(Upgrade(self.crons, _upgrade))

    async def _fire(self, cron: Cron) -> None:
        async def is_still_due() -> bool:
            # This process may have been frozen, while another fired and the run ended and was erased.
            current = await self.crons.get(cron.key)
            return current is not None and current.run_id == cron.run_id

        admission = self._server.admission
        try:
            prepared = await admission.prepare(
                cron.request(),
                thread_id=cron.thread_id,
                user=User(cron.user) if cron.user else None,
                run_id=cron.run_id,
                configurable={"cron_id": cron.cron_id},
            )
            await admission.admit(prepared._replace(still_wanted=is_still_due), attached=False)
        except ApiError as refusal:
            if refusal.status >= 500:
                raise
            if refusal.status == 404 and await self._is_stranded(cron):
                await self.crons.delete(cron.key)
                return
            logger.warning("Cron %s skipped a run: %s", cron.cron_id, refusal.detail)
        await self._advance(cron.key, cron.run_id)

    async def _ended(self, run: Run, _: Any) -> None:
        """A stateless run's record goes when it ends, and until now only that kept it from being repeated."""
        if UUID(run.run_id).version == 5 and (cron_id := run.kwargs["config"]["configurable"].get("cron_id")):
            await self._advance(make_key(str(cron_id)), run.run_id)

    async def _advance(self, key: str, run_id: str) -> None:
        def onward(cron: Cron) -> Cron:
            return cron.next_after(max(now(), cron.due_at)) if cron.due_at and cron.run_id == run_id else cron

        await self.crons.update(key, onward)

    async def _is_stranded(self, cron: Cron) -> bool:
        """Whether its assistant or its thread was deleted."""
        if await self._server.assistants.get(cron.assistant_id) is None:
            return True
        thread = await self._server.threads.get(cron.thread_id) if cron.thread_id else None
        return cron.thread_id is not None and (thread is None or thread.deleted)
