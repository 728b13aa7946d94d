"""Writes one phase of a run to the journal, and publishes its events."""

from collections.abc import Callable
from dataclasses import replace
from secrets import token_urlsafe
from typing import TYPE_CHECKING

from agentdock_contracts import AgentDockError, Usage
from agentdock_models import DeltaKind

from ..journal.codec import encode_commit
from ..journal.entries import CallProgressed, Deltas, Ended, Entry, Paused, PhaseOpened, ReplyOpened, Spent
from ..journal.narrator import Narrator, Told
from ..sessions.catalog import RUNS, Head, Listing, ended
from ..sessions.held import HeldSession
from ..sessions.leases import taken_over
from .answers import closing_entries
from .commits import Commits
from .feed import Feed

if TYPE_CHECKING:
    from ..runtime import Runtime

_MAX_UNSENT_PROGRESS = 10_000
_CHANGES_HEAD = frozenset({"phase", "paused", "summary", "ended"})


class Writer:
    """An entry changes the state at once, and its events are published when it is stored.

    Only text is published ahead of the journal. Entries added with no `await` between them are stored
    atomically.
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
        self.commits = Commits(runtime.tasks, self._append, self._abandon)
        self.sealed = False
        """The phase is ending, and takes no more from tools or children."""
        self.on_usage: Callable[[Usage, bool], None] | None = None
        self._runtime = runtime
        self._listing_version = listing_version
        self._closing = closing
        self._release = False
        self._pending: list[Entry] = []
        self._unsent: list[Told] = []
        self._deltas: Deltas | None = None
        self._texts: list[str] = []

        held.written = True
        if opening:
            self._stage(opening)
        assert self.state.run is not None
        self.run = self.state.run
        phase = PhaseOpened(phase_id=token_urlsafe(9), first_sequence=self.run.next_sequence, closing=closing)
        self.listing = replace(listing, phase_id=phase.phase_id)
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
            if self.on_usage and entry.kind == "reply":
                self.on_usage(entry.usage, entry.finish_reason is not None)
            elif self.on_usage and entry.kind == "spent":
                self.on_usage(entry.usage, entry.finished)
        self.commits.soon()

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
        if not self.sealed and len(self._unsent) < _MAX_UNSENT_PROGRESS:
            self.add(CallProgressed(call_id=call_id, text=text))

    def spend(self, usage: Usage, finished: bool = True) -> None:
        if not self.sealed:
            self.add(Spent(usage=usage, finished=finished))

    async def pause(self, entry: Paused) -> None:
        """Store the pause and give up the lease."""
        self.sealed = self._release = True
        self.add(entry)
        entry.next_sequence = self._narrator.next_sequence
        await self.commits.wait()

    async def end(self, entry: Ended, *, release: bool = True) -> None:
        """Close what the run left open, and store its end."""
        if self.commits.failure:
            raise self.commits.failure
        self.sealed = True
        self._close_deltas()
        closing = closing_entries(self.run, entry, crashed=self._closing)
        usage = sum((each.usage for each in closing if each.kind == "reply"), self.run.usage)
        await self._update_listing(ended(self.listing, entry.status, usage, entry.code, self.held.hold.now()))
        if self.run.decisions or self.run.paused or self._closing:
            await self._runtime.graph.forget(self.state.incarnation)
        self._release = release
        self.add(*closing, entry)
        await self.commits.wait()

    def _abandon(self, error: AgentDockError) -> None:
        """Nothing more can be written. The lease lapses, and the run becomes an orphan."""
        self.sealed = True
        self.held.hold.lose()
        self.feed.close(error)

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
