"""Finding a run by its id. Its record is believed only as far as its session, or that one's line, agrees."""

from dataclasses import replace

from agentdock_checkpoint import Document, Store

from ..journal.branches import read_run
from .catalog import RUNS, SESSIONS, FoundRun, head_of, is_of, record_of
from .lines import LINES, Lines


async def look_up(store: Store, run_key: str) -> tuple[Document | None, FoundRun | None]:
    """A run id's record, and the run if it really exists."""
    document = await store.get(RUNS, run_key)
    if document is None:
        return None, None
    session = await store.get(SESSIONS, record_of(document).address.key)
    return document, await verify(store, document, session)


async def verify(store: Store, document: Document, session: Document | None) -> FoundRun | None:
    """The run that a record stands for, given its session as read afterwards. `None` if there is none."""
    record = record_of(document)
    head = head_of(session) if is_of(session, record) else None
    if record.joins:
        heard = (
            head and session and record.run_id in (await read_run(store, session, record.position)).steered
        )
        return (await look_up(store, record.address.key_of(record.joins)))[1] if heard else None
    if head and session:
        if head.run and head.run.run_id == record.run_id:
            return FoundRun(head.run, session)
        if record.status != "running":
            return FoundRun(record, session)
    elif not record.incarnation and record.status != "queued":
        return FoundRun(record, document)
    line = await store.get(LINES, record.address.key) if record.submitted else None
    if line and Lines(store).codec.decode(line).find("run", record.run_id):
        return FoundRun(replace(record, status="queued", incarnation=""), line)
    if head is None and not record.submitted:
        return None
    # It never started, or it moved on between the reads.
    again = await store.get(RUNS, document.key)
    if again is None or (again.version == document.version and not record.submitted):
        return None
    now = await store.get(SESSIONS, record_of(again).address.key)
    if (again.version, now and now.version) == (document.version, session and session.version):
        return None
    return await verify(store, again, now)
