"""A worker's turn at one session: whatever is next there is begun, under the session's lease."""

import json
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from agentdock_checkpoint import Document
from agentdock_checkpoint.coordination import Versioned
from agentdock_contracts import ApprovalDecision, RefusedError

from ..definition import AgentDefinition
from ..journal.entries import Noted, Woken
from ..journal.run_state import RunState
from ..runs.decisions import has_expired
from ..runs.lifecycle import Admit, launch
from ..runs.opening import continue_run, open_follow_up, open_run
from ..runs.run import ActiveRuns, Run, new_run_id
from ..runs.stopping import STOPPED
from ..sessions.catalog import open_run_of
from ..sessions.finding import look_up
from ..sessions.lease import SessionLease
from ..sessions.lines import Item, Line, has_left, look_item
from ..sessions.withdrawing import end_unstarted
from .submitting import SUBMISSION

BUSY = 1.0
"""Seconds until a worker looks again at a session in use. A named agent's run also says when it ends."""
_SOON = 0.05


class Turn:
    def __init__(self, active: ActiveRuns, agent: AgentDefinition, claimed: Versioned[Line]) -> None:
        self.run: Run | None = None
        """The run that it has begun."""
        self.emptied = False
        """Whether it took the line's last item, which deletes the line."""
        self._active = active
        self._agent = agent
        self._claimed = claimed
        self._address = claimed.record.address
        self._storage = active.storage
        self._lines = active.storage.lines

    async def take(self) -> float:
        """Returns the seconds after which the line is worth another look."""
        async with self._storage.lease(self._address) as lease:
            if isinstance(lease, Document):
                found = open_run_of(lease)
                return BUSY if found and found.status == "running" else _SOON
            record, state = lease.head.run if lease.head else None, lease.state.run
            if record is None or state is None:
                return await self._next_item(lease)
            if record.agent != self._agent.name:
                return await self._behind_other(lease, state, unattended=bool(record.unattended))
            if state.paused:
                return await self._expire(lease, state)
            await self._launch(
                record.run_id, {}, partial(continue_run, lease=lease, record=record, decisions=None)
            )
            return BUSY

    async def _behind_other(self, lease: SessionLease, state: RunState, *, unattended: bool) -> float:
        """As any new run does, the next one closes an orphan or an expired wait that no agent continues."""
        if state.paused is None:
            return self._storage.leases.ttl if unattended else await self._next_item(lease)
        deadlines = [each.expires_at.timestamp() for each in state.approval_requests if each.expires_at]
        if unattended or len(deadlines) < len(state.approval_requests):
            return await self._stay_paused(lease, None)
        if max(deadlines) > lease.held.now():
            return await self._stay_paused(lease, max(deadlines))
        return await self._next_item(lease)

    async def _expire(self, lease: SessionLease, state: RunState) -> float:
        assert lease.head is not None
        assert lease.head.run is not None
        now = datetime.fromtimestamp(lease.held.now(), UTC)
        if expired := _expired_requests(state, now):
            decisions = [
                ApprovalDecision(approval_id=each, approved=False, reason="It expired.") for each in expired
            ]
            admit = partial(
                continue_run, lease=lease, record=lease.head.run, decisions=decisions, in_part=True
            )
            await self._launch(state.opened.run_id, {}, admit)
            return BUSY
        later = [
            each.expires_at for each in state.approval_requests if each.expires_at and each.expires_at > now
        ]
        return await self._stay_paused(lease, min(later).timestamp() if later else None)

    async def _stay_paused(self, lease: SessionLease, look_at: float | None) -> float:
        look = self._look(look_at)

        def pause(line: Line) -> Line:
            return replace(line.adding(look) if look_at else line.without(look), paused=True)

        await self._lines.change(self._address, pause, lease.held.now(), under=lease.held)
        return 0

    async def _next_item(self, lease: SessionLease) -> float:
        # The lease's clock runs a little behind the time at which an item was accepted.
        def first(line: Line) -> Item | None:
            return next(iter(line.due(max(lease.held.now(), line.at))), None)

        def take(line: Line) -> Line:
            line = replace(line.without(self._look()), paused=False)
            item = first(line)
            own = item and item.agent == self._agent.name
            return line.changing(item, replace(item, taken=True)) if item and own else line

        item = first(await self._lines.change(self._address, take, under=lease.held, known=self._claimed))
        if item is None:
            return 0
        if item.agent != self._agent.name and not await has_left(self._storage.store, item):
            return BUSY
        if item.kind == "run":
            await self._start(lease, item)
        elif item.kind == "call":
            await self._wake(lease, item)
        self.emptied = not (await self._lines.remove(self._address, item)).items
        return BUSY if self.run else 0

    async def _start(self, lease: SessionLease, item: Item) -> None:
        claim, found = await look_up(self._storage.store, self._address.key_of(item.id))
        if found is None or found.status != "queued" or found.record.address != self._address:
            return
        data = None if item.cancelled or not item.data else await self._lines.get_data(item.data)
        if data is None:
            await end_unstarted(self._storage, self._address, item, "cancelled", None, STOPPED)
            return
        submission = SUBMISSION.validate_json(data, by_alias=False, by_name=True)
        options = {**submission.options, "run_id": item.id}
        if submission.output_schema:
            options["output_type"] = self._agent.outputs.with_schema(submission.output_schema).kind
        owner, principal = lease.head and lease.head.principal, found.record.principal or ""
        if options.get("on_other_owner") == "refuse" and owner not in (None, principal):
            message = f"There is no session {self._address.session_id!r}."
            await end_unstarted(self._storage, self._address, item, "failed", "session_not_found", message)
            return

        async def admit(run: Run) -> None:
            await open_run(run, lease, submission.prompt, claim, submitted=True)
            if run.begun and submission.refusal:
                run.fail(RefusedError(submission.refusal[1], code=submission.refusal[0]))

        await self._launch(item.id, options, admit)

    async def _wake(self, lease: SessionLease, item: Item) -> None:
        waiting = lease.state.background.get(item.id)
        if waiting is None or waiting.wait.name != item.wait:
            return
        payload = item.data and await self._lines.get_data(item.data)
        note = Noted(
            call_id=item.id,
            name=waiting.wait.name,
            outcome="done" if payload else "timed_out",
            value=json.loads(payload) if payload else None,
        )
        woken = Woken(
            call=waiting.call,
            message_id=waiting.message_id,
            cancelled=item.cancelled or None,
            started=waiting.started,
        )
        admit = partial(open_follow_up, lease=lease, waiting=waiting, woken=woken, note=note)
        await self._launch(new_run_id(), {}, admit)

    async def _launch(self, run_id: str, options: Mapping[str, object], admit: Admit) -> None:
        run = Run(self._active, self._agent, self._address, run_id, None, options)
        await launch(run, admit)
        self.run = run

    def _look(self, due: float | None = None) -> Item:
        return look_item(self._agent.name or "", due)


def _expired_requests(state: RunState, now: datetime) -> list[str]:
    """The ids of the requests that can be ended now. A call gets the answers to all of its own at once."""
    assert state.paused is not None
    pairs = list(zip(state.paused.call_ids, state.paused.interrupt.actions, strict=True))
    waiting = {call_id for call_id, request in pairs if not has_expired(request, now)}
    # Until every approval of a turn is decided, none of its calls runs.
    if any(not state.turn[call_id].suspended for call_id in waiting):
        return []
    return [request.approval_id for call_id, request in pairs if call_id not in waiting]
