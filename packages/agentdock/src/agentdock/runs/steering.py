"""Giving a prompt to a run that is in progress.

The prompt is accepted once it is in that run's journal. Only the holder of the session's lease can put it
there, so its caller posts it, and watches the journal until it appears or that holder has let go.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from secrets import token_urlsafe

from pydantic import TypeAdapter

from agentdock_checkpoint import CheckpointError, Document, make_key
from agentdock_contracts import Part, QueueFullError

from ..journal.codec import encode_commit, read_commits
from ..journal.entries import Steered
from ..sessions.catalog import RUNS, FoundRun, RunRecord, open_run_of, record_of
from ..sessions.lease import RETRY_INTERVAL, taken_over
from ..sessions.lines import MAX_QUEUED, Item
from .run import Run

_PROMPT = TypeAdapter(list[Part])


def steer_key(record: RunRecord) -> str:
    return make_key(record.phase_id or "", "steer")


def host_for(run: Run, session: Document, claim: Document | None) -> FoundRun | None:
    """The run that the prompt can join. It must act for the same principal, whose rights its tools have."""
    host = open_run_of(session)
    if host is None or host.record.principal != run.settings.principal or host.record.run_id == run.run_id:
        return None
    if host.status == "orphaned":
        return host if run.active.continues(host.record) else None
    # One that has paused takes only a prompt that came while it ran.
    came_in_time = claim is not None and record_of(claim).joins == host.record.run_id
    return host if host.status == "running" or came_in_time else None


async def steer(run: Run, host: FoundRun, prompt: list[Part], digest: str, claim: Document | None) -> None:
    """One attempt. The request's run id leads to the host from now on, so that a retry finds its prompt."""
    record = replace(
        host.record, run_id=run.run_id, prompt_digest=digest, joins=host.record.run_id, metadata=None
    )
    if await run.storage.store.put(
        RUNS, run.key, record.content(), expected=claim.version if claim else None
    ):
        await run.unless_stopped(
            _post(run, host, prompt) if host.status == "running" else _append(run, host, prompt)
        )


async def _post(run: Run, host: FoundRun, prompt: list[Part]) -> None:
    """Returns once the prompt is in the journal, or the run's present holder will never take it."""
    storage, entry = run.storage, Steered(id=run.run_id, prompt=prompt)
    if live := run.active.writing(host.record):
        if len(live.state.unheard) >= MAX_QUEUED:
            raise QueueFullError(f"The run has {MAX_QUEUED:,} prompts that it hasn't read.")
        await (live.writer.commit() if _accept(live, entry) else live.done.wait())
        return
    data = token_urlsafe(12)
    item = Item(kind="steer", id=entry.id, wait=host.record.phase_id, data=data)
    try:
        await storage.lines.put_data(run.address, data, _PROMPT.dump_json(prompt), await storage.store.now())
        await storage.lines.change(run.address, lambda line: line.adding(item))
        await storage.stops.set(steer_key(host.record))
        await _until_decided(run, host)
    finally:
        storage.changes.spawn(storage.lines.remove(run.address, item))


async def _append(run: Run, host: FoundRun, prompt: list[Part]) -> None:
    """For a run that has just paused, or that a worker is about to continue."""
    async with run.storage.lease(run.address) as lease:
        if isinstance(lease, Document):
            await asyncio.sleep(RETRY_INTERVAL)
        elif (
            (state := lease.state.run)
            and state.position == host.record.position
            and not (state.ended or run.run_id in state.steered)
        ):
            position, at = lease.state.position, int(lease.held.now() * 1000)
            records = encode_commit([Steered(id=run.run_id, prompt=prompt, at=at)], position)
            if not await run.storage.store.append(lease.held.lease, position, records):
                raise taken_over()


async def take_posted(run: Run) -> None:
    """The holder's side. If it fails, the flag is set again, or the callers go on when the run ends."""
    storage, record = run.storage, run.writer.record
    with suppress(CheckpointError):
        await storage.stops.clear(steer_key(record))
        line = await storage.lines.get(run.address.key)
        for item in line.items if line else ():
            if item.kind == "steer" and item.data:
                data = await storage.lines.get_data(item.data) if item.wait == record.phase_id else None
                if data and _accept(run, Steered(id=item.id, prompt=_PROMPT.validate_json(data))):
                    await run.writer.commit()
                await storage.lines.remove(run.address, item)


def _accept(run: Run, entry: Steered) -> bool:
    if entry.id in run.state.steered:
        return True
    if run.outcome or run.writer.sealed or run.stop_reason is not None:
        return False
    run.writer.add(entry)
    return True


async def _until_decided(run: Run, host: FoundRun) -> None:
    seen = host.session
    while session := await run.storage.watcher.changed(seen):
        async for commit in read_commits(run.storage.store, session, seen.length):
            if any(entry.kind == "steered" and entry.id == run.run_id for entry in commit.entries):
                return
        now, seen = open_run_of(session), session
        if now is None or now.status != "running" or now.record.phase_id != host.record.phase_id:
            return
