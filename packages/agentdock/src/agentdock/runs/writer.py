"""Writes one phase of a run to the journal, and publishes its events."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from secrets import token_urlsafe
from typing import TYPE_CHECKING

from agentdock_contracts import AgentClosedError, AgentDockError, Usage
from agentdock_models import DeltaKind

from ..errors import as_public
from ..journal.codec import encode_commit
from ..journal.entries import CallProgressed, Deltas, Ended, Entry, Paused, PhaseOpened, ReplyOpened, Spent
from ..journal.narrator import Narrator, Told
from ..sessions.catalog import RUNS, Head, Listing, ended
from ..sessions.held import HeldSession
from ..sessions.leases import taken_over
from .answers import closing_entries
from .feed import Feed

if TYPE_CHECKING:
    from ..runtime import Runtime

_FLUSH_DELAY = 0.15
_MAX_UNSENT_PROGRESS = 10_000
_CHANGES_HEAD = frozenset({"phase", "paused", "summary", "ended"})


class Writer:
    """An entry changes the state at once, and its events are published when it is stored.

    Only text is published ahead of the journal. Entries added with no `await` between them are stored
    atomically, and an append runs in its own task, so that cancelling a caller never cuts one short.
    """

    def __init__(
        self,
        runtime: "Runtime",
        held: HeldSession,
        listing: Listing,
        *,
        opening: Entry | None = None,
        listing_version: str | None = None,
        closing: bool = False,
    ) -> None:
        self.held = held
        self.state = held.state
        self.listing = listing
        self.on_failure: Callable[[], None] | None = None
        self.on_usage: Callable[[Usage], None] | None = None
        self._runtime = runtime
        self._listing_version = listing_version
        self._closing = closing
        self._pending: list[Entry] = []
        self._unsent: list[Told] = []
        self._deltas: Deltas | None = None
        self._texts: list[str] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._draining: asyncio.Task[None] | None = None
        self._due = self._sealed = self._release = False
        self._failure: AgentDockError | None = None

        held.written = True
        if opening:
            self._stage(opening)
        assert self.state.run is not None
        self.run = self.state.run
        phase = PhaseOpened(phase_id=token_urlsafe(9), first_sequence=self.run.next_sequence, closing=closing)
        self.first_sequence = phase.first_sequence
        self._narrator = Narrator(self.run, held.address.session_id, phase)
        self.feed = Feed(self._narrator)
        self._stage(phase)
        self._unsent += self._narrator.tell(phase)

    def add(self, *entries: Entry) -> None:
        """Apply entries now, and store them at the next commit or in a moment."""
        self._close_deltas()
        for entry in entries:
            self._stage(entry)
            self._unsent += self._narrator.tell(entry)
            if self.on_usage and (entry.kind == "reply" or entry.kind == "spent"):
                self.on_usage(entry.usage)
        self._flush_later()

    def delta(self, kind: DeltaKind, text: str) -> None:
        """Publish text now. Everything before it must have been committed."""
        at, deltas = self._now(), self._deltas
        if deltas is None or deltas.part != kind:
            self.open_reply()
            for event in self._unsent:
                self.feed.publish(event)
            self._unsent = []
            deltas = self._deltas = Deltas(at=at, part=kind)
        self._texts.append(text)
        deltas.lengths.append(len(text))
        deltas.delays.append(at - deltas.at)
        self.feed.publish(self._narrator.delta(kind, text, at))

    def open_reply(self) -> None:
        self.add(*([ReplyOpened()] if self.run.draft is None else []))

    def progress(self, call_id: str, text: str) -> None:
        if not self._sealed and len(self._unsent) < _MAX_UNSENT_PROGRESS:
            self.add(CallProgressed(call_id=call_id, text=text))

    def spend(self, usage: Usage) -> None:
        if not self._sealed:
            self.add(Spent(usage=usage))

    def flush(self) -> None:
        """Begin to store what was added."""
        self._due = True
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._draining and not self._failure:
            self._draining = self._runtime.tasks.spawn(self._drain())

    async def commit(self) -> None:
        """Return once everything that was added is stored."""
        if not self._failure and (self._pending or self._deltas or self._draining):
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            self.flush()
            await waiter
        if self._failure:
            raise self._failure

    async def pause(self, entry: Paused) -> None:
        """Store the pause and give up the lease."""
        self._sealed = self._release = True
        self.add(entry)
        entry.next_sequence = self._narrator.next_sequence
        await self.commit()

    async def end(self, entry: Ended, *, release: bool = True) -> None:
        """Close what the run left open, and store its end."""
        if self._failure:
            raise self._failure
        self._sealed = True
        self._close_deltas()
        closing = closing_entries(self.run, entry, crashed=self._closing)
        usage = sum((each.usage for each in closing if each.kind == "reply"), self.run.usage)
        await self._update_listing(ended(self.listing, entry.status, usage, entry.code, self.held.hold.now()))
        if self.run.decisions or self.run.paused or self._closing:
            await self._runtime.graph.forget(self.state.incarnation)
        self._release = release
        self.add(*closing, entry)
        await self.commit()

    def abandon(self, error: AgentDockError) -> None:
        """Write nothing more. The lease lapses, and the run becomes an orphan."""
        self._failure = self._failure or error
        self._sealed = True
        self.held.hold.forget()
        self.feed.close(self._failure)
        _wake(self._waiters)

    async def _update_listing(self, listing: Listing) -> None:
        # The version is read before the lease is confirmed, so this can't overwrite a later owner's write.
        store, hold, key = self._runtime.store, self.held.hold, self.held.address.key_of(listing.run_id)
        version, conflicted = self._listing_version, False
        while True:
            if version is None or conflicted:
                document = await store.get(RUNS, key)
                version = document.version if document else None
            await hold.confirm(always=conflicted or version is None)
            if await store.put(RUNS, key, listing.content(), expected=version):
                return
            conflicted = True

    def _now(self) -> int:
        return int(self.held.hold.now() * 1000)

    def _stage(self, entry: Entry) -> None:
        entry.at = entry.at or self._now()
        self.state.apply(entry, self.state.position)
        self._pending.append(entry)

    def _close_deltas(self) -> None:
        if deltas := self._deltas:
            deltas.text, self._deltas = "".join(self._texts), None
            self._texts.clear()
            self._stage(deltas)

    def _flush_later(self) -> None:
        if self._timer is None and not self._due:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_DELAY, self.flush)

    async def _drain(self) -> None:
        try:
            while self._due and not self._failure:
                self._due = False
                waiting = len(self._waiters)
                await self._append()
                _wake(self._waiters[:waiting])
                del self._waiters[:waiting]
        except Exception as error:
            self.abandon(as_public(error))
            if self.on_failure:
                self.on_failure()
        except asyncio.CancelledError:
            self.abandon(AgentClosedError("The agent was shut down during a write."))
            raise
        finally:
            self._draining = None

    async def _append(self) -> None:
        self._close_deltas()
        entries, events, next_sequence = self._pending, self._unsent, self._narrator.next_sequence
        if not entries:
            return
        self._pending, self._unsent = [], []
        runtime, held, state, release = self._runtime, self.held, self.state, self._release
        records = encode_commit(entries, state.position)
        head = self._head() if any(entry.kind in _CHANGES_HEAD for entry in entries) else None
        content = head.content(runtime.session_ttl) if head else None
        if not await runtime.store.append(
            held.hold.lease, state.position, records, content=content, release=release
        ):
            raise taken_over()
        held.head = head or held.head
        state.position += len(records)
        state.size += sum(map(len, records))
        for event in events:
            self.feed.publish(event)
        self.feed.stored(next_sequence)
        if release:
            held.hold.forget()
            runtime.cache.put(held.address.key, state)
            self.feed.close()
            self.on_failure = None

    def _head(self) -> Head:
        run, now, previous = self.run, self.held.hold.now(), self.held.head
        listing = replace(
            self.listing,
            status="waiting_for_approval" if run.paused else "running",
            updated_at=now,
            usage=run.usage if run.usage.requests else None,
            pause_position=self.state.position if run.paused else None,
        )
        return Head(
            address=self.held.address,
            created_at=previous.created_at if previous else listing.created_at,
            updated_at=now,
            base=self.state.base,
            run=None if run.ended else listing,
        )


def _wake(waiters: list["asyncio.Future[None]"]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
