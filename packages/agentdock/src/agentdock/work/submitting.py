"""Storing a run for a worker to start."""

from dataclasses import dataclass, replace
from secrets import token_urlsafe

from pydantic import TypeAdapter

from agentdock_contracts import InvalidArgumentError, Json, Part, QueueFullError

from ..runs.admission import refuse_other_owner, refuse_other_use
from ..runs.editing import check_target
from ..runs.opening import digest_of
from ..runs.preparing import checked_prompt
from ..runs.run import Run
from ..sessions.catalog import RUNS, SESSIONS, RunRecord, record_of
from ..sessions.clearing import IN_FLIGHT
from ..sessions.finding import look_up
from ..sessions.lines import MAX_QUEUED, Item, Line


@dataclass(frozen=True, kw_only=True)
class Submission:
    """All that a worker needs to start the run."""

    prompt: list[Part]
    options: dict[str, Json]
    """Those that the caller gave. The worker's agent supplies the rest."""
    output_schema: dict[str, Json] | None = None
    refusal: tuple[str, str] | None = None
    """The code and the message with which the run is to fail, if its prompt didn't pass."""


SUBMISSION = TypeAdapter(Submission)


async def submit(run: Run, prompt: list[Part], *, after: float, at: float | None) -> Line | None:
    """Put the run in its session's line, unless its id shows that it was submitted before."""
    storage, refusal = run.storage, None
    if callable(run.options.get("system_prompt")):
        raise InvalidArgumentError(
            "A function can't be stored. Put this system_prompt in the agent's defaults."
        )
    unchecked = bool(run.agent.hooks.prompt)
    while True:
        claim, found = await look_up(storage.store, run.key) if run.settings.run_id else (None, None)
        if unchecked and not (found and found.record.prompt_digest == digest_of(run, prompt)):
            unchecked, (prompt, refusal) = False, await checked_prompt(run, prompt)
        if claim:
            await refuse_other_use(run, claim, found, prompt)
        if found:
            return None
        if run.settings.on_other_owner == "refuse":
            await refuse_other_owner(run, await storage.store.get(SESSIONS, run.address.key))
        if run.settings.replacing or run.settings.after_run:
            await check_target(run)
        now = await storage.store.now()
        record = _record(run, prompt, now)
        # A repeat of this request may have claimed the id a moment ago. Then both add it to the line.
        earlier = record_of(claim) if claim else None
        recent = earlier and now < earlier.created_at + IN_FLIGHT / 2
        twin = earlier and recent and replace(earlier, created_at=now, updated_at=now) == record
        if twin or await storage.store.put(
            RUNS, run.key, record.content(), expected=claim.version if claim else None
        ):
            submission = Submission(
                prompt=prompt,
                options=run.settings.model_dump(include=set(run.options) - {"output_type"}),
                output_schema=run.output.schema if run.output and "output_type" in run.options else None,
                refusal=(refusal.code, str(refusal)) if refusal else None,
            )
            return await _enter_line(run, submission, now, max(at or now + after, now))


def _record(run: Run, prompt: list[Part], now: float) -> RunRecord:
    return RunRecord(
        run_id=run.run_id,
        address=run.address,
        incarnation="",
        position=0,
        prompt_digest=digest_of(run, prompt),
        principal=run.settings.principal,
        metadata=run.settings.metadata,
        status="queued",
        created_at=now,
        updated_at=now,
        agent=run.agent.name,
        submitted=True,
    )


async def _enter_line(run: Run, submission: Submission, now: float, due: float) -> Line:
    lines, data = run.storage.lines, token_urlsafe(12)
    item = Item(kind="run", id=run.run_id, agent=run.agent.name, due=due, data=data)

    def enter(line: Line) -> Line:
        return line if line.find("run", item.id) or len(line.items) >= MAX_QUEUED else line.adding(item)

    await lines.put_data(run.address, data, SUBMISSION.dump_json(submission, by_alias=False), now)
    line = await lines.change(run.address, enter, now)
    entered = line.find("run", item.id)
    if entered is None or entered.data != data:
        await lines.delete_data(data)
    if entered is None:
        raise QueueFullError(f"Session {run.address.session_id!r} has {MAX_QUEUED:,} runs queued.")
    # A deletion of the session may have taken the record. A worker would notice only when the run is due.
    if due > now and not await run.storage.store.get(RUNS, run.key):
        await lines.remove(run.address, entered)
    return line
