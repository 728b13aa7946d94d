"""Writes a run to its session's journal, and publishes its events."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from secrets import token_urlsafe

from agentdock_contracts import AgentClosedError, AgentDockError, Usage
from agentdock_models import DeltaKind

from ..errors import as_public
from ..journal.answers import closing_entries
from ..journal.codec import checksum_of, encode_commit
from ..journal.entries import (
    CallProgressed,
    Deltas,
    Ended,
    Entry,
    HandedOver,
    Heard,
    Paused,
    PhaseOpened,
    ReplyOpened,
    Spent,
)
from ..journal.feed import Feed
from ..journal.narrator import Narrator, Told
from ..sessions.catalog import RUNS, Head, RunRecord, ended, title_of
from ..sessions.lease import SessionLease, never_stored, taken_over
from ..sessions.storage import SessionStorage

_FLUSH_DELAY = 0.15
_MAX_UNSENT_PROGRESS = 10_000
_CHANGES_HEAD = frozenset({"phase", "paused", "summary", "handed_over", "ended"})


class JournalWriter:
    """An entry changes the state at once, and its events are published when it is stored.

    Only text is published ahead of the journal. Entries added with no `await` between them are stored
    atomically. Appends happen in the writer's own task, so cancelling a caller never cuts one short.
    """

    def __init__(
        self,
        storage: SessionStorage,
        lease: SessionLease,
        record: RunRecord,
        *,
        opening: Entry | None = None,
        record_version: str | None = None,
        closing: bool = False,
    ) -> None:
        self.lease = lease
        self.session = lease.state
        self.now = lease.held.now
        self.confirm_lease = lease.held.confirm
        self.sealed = False
        """The run is pausing or ending, and takes no more from tools or children."""
        self.failure: AgentDockError | None = None
        self.on_usage: Callable[[Usage, bool], None] | None = None
        self._storage = storage
        self._record_version = record_version
        self._closing = closing
        self._release = False
        self._pending: list[Entry] = []
        self._unsent: list[Told] = []
        self._deltas: Deltas | None = None
        self._texts: list[str] = []
        self._timer: asyncio.TimerHandle | None = None
        self._due = asyncio.Event()
        self._appending = False
        self._waiters: list[asyncio.Future[None]] = []

        lease.written = True
        if opening:
            self._stage(opening)
        assert self.session.run is not None
        self.run = self.session.run
        phase = PhaseOpened(phase_id=token_urlsafe(9), first_sequence=self.run.next_sequence, closing=closing)
        self.record = replace(record, phase_id=phase.phase_id)
        self.first_sequence = phase.first_sequence
        self._narrator = Narrator(self.run, lease.address.session_id, phase)
        self.feed = Feed(self._narrator)
        self._stage(phase)
        self._unsent += self._narrator.tell(phase)
        self._task = storage.tasks.spawn(self._keep_appending())

    def add(self, *entries: Entry) -> None:
        """Apply entries now, and store them at the next commit or in a moment."""
        self._close_deltas()
        for entry in entries:
            self._stage(entry)
            self._unsent += self._narrator.tell(entry)
            if self.on_usage and entry.kind == "reply":
                self.on_usage(entry.usage, entry.finish_reason is not None)
            elif self.on_usage and entry.kind == "spent":
                self.on_usage(entry.usage, entry.finished)
        if self._timer is None and not self._due.is_set():
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_DELAY, self.flush)

    def delta(self, kind: DeltaKind, text: str) -> None:
        """Publish text now. Everything before it must have been committed."""
        at, deltas = int(self.now() * 1000), self._deltas
        if deltas is None or deltas.part != kind:
            self.stream()
            deltas = self._deltas = Deltas(at=at, part=kind)
        self._texts.append(text)
        deltas.lengths.append(len(text))
        deltas.delays.append(at - deltas.at)
        self.feed.publish(self._narrator.delta(kind, text, at))

    def stream(self, *entries: Entry) -> None:
        """Add entries to the open reply, and publish them now, in order with its text."""
        self.open_reply()
        self.add(*entries)
        for event in self._unsent:
            self.feed.publish(event)
        self._unsent = []

    def open_reply(self) -> None:
        self.add(*([ReplyOpened()] if self.run.draft is None else []))

    def progress(self, call_id: str, text: str) -> None:
        if not self.sealed and len(self._unsent) < _MAX_UNSENT_PROGRESS:
            self.add(CallProgressed(call_id=call_id, text=text))

    def spend(self, usage: Usage, finished: bool = True) -> None:
        if not self.sealed:
            self.add(Spent(usage=usage, finished=finished))

    def flush(self) -> None:
        """Begin to store what was added."""
        self._due.set()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    async def commit(self) -> None:
        """Return once everything that was added is stored."""
        if not self.failure and (self._timer or self._appending or self._due.is_set()):
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            self.flush()
            await waiter
        if self.failure:
            raise self.failure

    async def pause(self, entry: Paused) -> None:
        """Store the pause and give up the lease."""
        self.sealed = self._release = True
        self.add(entry)
        entry.next_sequence = self._narrator.next_sequence
        await self.commit()

    async def hand_over(self) -> None:
        """Leave the run as it is, and give up the lease."""
        self.sealed = self._release = True
        self.add(HandedOver())
        await self.commit()

    async def end(self, entry: Ended, *, release: bool = True) -> None:
        """Close what the run left open, and store its end."""
        if self.failure:
            raise self.failure
        self.sealed = True
        self._close_deltas()
        closing = closing_entries(self.run, entry, crashed=self._closing)
        usage = sum((each.usage for each in closing if each.kind == "reply"), self.run.usage)
        await self._update_record(ended(self._current_record(), entry.status, usage, entry.code, self.now()))
        self._release = release
        self.add(*closing, *[Heard() for _ in self.run.unheard], entry)
        await self.commit()

    def handed_over_error(self) -> AgentClosedError:
        message = f"The agent was closed, and run {self.record.run_id!r} goes on in another process."
        return AgentClosedError(message, code="run_handed_over")

    def fail(self, error: AgentDockError) -> None:
        """Write nothing more. The lease lapses, and the run becomes an orphan."""
        if self.failure is None:
            self.failure, self.sealed = error, True
            self.lease.held.lose()
            self.feed.close(error)
            self._wake(len(self._waiters))
            self._due.set()

    async def _keep_appending(self) -> None:
        try:
            while not (self.failure or self.feed.closed):
                await self._due.wait()
                self._due.clear()
                self._appending, waiting = True, len(self._waiters)
                await self._append()
                self._appending = False
                self._wake(waiting)
        except Exception as error:
            self.fail(as_public(error))
        except asyncio.CancelledError:
            if self._appending or self._waiters:
                self.fail(AgentClosedError("The agent was shut down during a write."))
            raise
        self._wake(len(self._waiters))

    def _wake(self, count: int) -> None:
        for waiter in self._waiters[:count]:
            if not waiter.done():
                waiter.set_result(None)
        del self._waiters[:count]

    async def _update_record(self, record: RunRecord) -> None:
        # The version is read before the lease is confirmed, so this can't overwrite a later owner's write.
        store, key = self._storage.store, record.address.key_of(record.run_id)
        version, conflicted = self._record_version, False
        while True:
            if version is None or conflicted:
                document = await store.get(RUNS, key)
                version = document.version if document else None
            await self.confirm_lease(always=conflicted or version is None)
            if await store.put(RUNS, key, record.content(), expected=version):
                return
            conflicted = True

    def _stage(self, entry: Entry) -> None:
        entry.at = entry.at or int(self.now() * 1000)
        self.session.apply(entry, self.session.position)
        self._pending.append(entry)

    def _close_deltas(self) -> None:
        if deltas := self._deltas:
            deltas.text, self._deltas = "".join(self._texts), None
            self._texts.clear()
            self._stage(deltas)

    async def _append(self) -> None:
        self._close_deltas()
        entries, events, next_sequence = self._pending, self._unsent, self._narrator.next_sequence
        if self.failure or not entries:
            return
        self._pending, self._unsent = [], []
        storage, lease, session, release = self._storage, self.lease, self.session, self._release
        records = encode_commit(entries, session.position)
        head = self._head() if any(entry.kind in _CHANGES_HEAD for entry in entries) else None
        content = head.content(storage.session_ttl) if head else None
        last = self.run.ended or release
        if not await storage.store.append(
            lease.held.lease, session.position, records, content=content, release=release
        ):
            raise taken_over() if session.position else never_stored()
        lease.head = head or lease.head
        session.position += len(records)
        session.checksum = checksum_of(records[-1])
        session.size += sum(map(len, records))
        for event in events:
            self.feed.publish(event)
        self.feed.stored(next_sequence)
        if release and content:
            lease.held.forget()
            storage.cache.put(lease.address.key, session, content.body)
        if last:
            self.feed.close(self.handed_over_error() if self.run.handed_over else None)

    def _current_record(self) -> RunRecord:
        return replace(self.record, has_paused=True) if self.run.has_asked_approval else self.record

    def _head(self) -> Head:
        run, now, previous = self.run, self.now(), self.lease.head
        record = None
        if not run.ended:
            record = replace(
                self._current_record(),
                status="waiting_for_approval" if run.paused else "running",
                updated_at=now,
                usage=run.usage if run.usage.requests else None,
                pause_position=self.session.position if run.paused else None,
            )
        return Head(
            address=self.lease.address,
            created_at=previous.created_at if previous else self.record.created_at,
            updated_at=now,
            base=self.session.base,
            run=record,
            has_background=bool(self.session.background) or None,
            principal=previous.principal if previous else self.record.principal or "",
            title=previous.title if previous else title_of(run.opened.prompt),
        )
