"""Following a run: from its live feed if it runs here, and from its journal otherwise."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING

from agentdock_contracts import (
    AgentEvent,
    InvalidArgumentError,
    RunNotFoundError,
    RunOrphanedError,
    RunResult,
)

from ..errors import storage_errors
from ..journal.codec import read_commits
from ..journal.entries import Entry
from ..journal.narrator import Narrator
from ..journal.run_state import RunState
from ..sessions.catalog import SESSIONS, Listing, is_of
from ..values import InvalidValueError
from .feed import BATCH, Feed
from .phase import Phase

if TYPE_CHECKING:
    from ..runtime import Runtime


class RunHandle:
    """A run's events and its result. It can be iterated again, and leaving it doesn't cancel the run."""

    def __init__(self, phase: Phase, again: Callable[[], Awaitable["RunHandle"]]) -> None:
        self._phase = phase
        self._again = again

    @property
    def run_id(self) -> str:
        return self._phase.order.run_id

    def __aiter__(self) -> AsyncIterator[AgentEvent]:
        return one_by_one(self._batches())

    async def result(self) -> RunResult:
        """Wait until the run ends or pauses."""
        phase = self._phase
        await phase.done.wait()
        if phase.joined is None:
            assert phase.result is not None
            return phase.result
        if live := phase.order.runtime.live_phase(phase.joined.listing):
            await live.done.wait()
        try:
            async for run, _ in _stored_entries(phase.order.runtime, phase.joined.listing):  # noqa: B007
                pass
        except RunOrphanedError:
            return await (await self._again()).result()
        return result_of(run, phase, None)

    async def _batches(self, after: int | None = None) -> AsyncGenerator[list[AgentEvent], None]:
        phase, runtime = self._phase, self._phase.order.runtime
        if phase.joined:
            listing, feed, after = phase.joined.listing, None, after or 0
        elif writer := getattr(phase, "writer", None):
            listing, feed = writer.listing, writer.feed
            after = writer.first_sequence - 1 if after is None else after
        else:
            return
        try:
            async for events in follow(runtime, listing, after, feed):
                yield events
                after = events[-1].logical_sequence
        except RunOrphanedError:
            if not phase.joined:
                raise
            # The run that this joined has lost its process, so it is recovered here.
            async for events in (await self._again())._batches(after):
                yield events


async def one_by_one(batches: AsyncGenerator[list[AgentEvent], None]) -> AsyncIterator[AgentEvent]:
    async with aclosing(batches):
        async for events in batches:
            for event in events:
                yield event


def result_of(run: RunState, phase: Phase, error: BaseException | None) -> RunResult:
    result = run.result(phase.order.address.session_id)
    if error:
        return result.model_copy(update={"exception": error})
    if phase.output and result.status == "completed":
        try:
            return result.model_copy(update={"output": phase.output.typed(result.output)})
        except InvalidValueError as mismatch:
            raise InvalidArgumentError(
                f"The run's stored output doesn't fit output_type: {mismatch}"
            ) from None
    return result


async def follow(
    runtime: "Runtime", listing: Listing, after: int, feed: Feed | None = None
) -> AsyncGenerator[list[AgentEvent], None]:
    """Events past `after`, as many at a time as there are, until the run ends or waits."""
    async with aclosing(_stored_events(runtime, listing, lambda: after)) as stored:
        while True:
            if feed is None and (live := runtime.live_phase(listing)):
                feed = live.writer.feed
            if not (feed and feed.covers(after)):
                if not (events := await anext(stored, None)):
                    return
            elif not (events := feed.since(after)):
                if feed.error:
                    raise feed.error
                if feed.closed:
                    return
                await feed.changed()
            if events:
                yield events
                after = events[-1].logical_sequence


async def _stored_events(
    runtime: "Runtime", listing: Listing, after: Callable[[], int]
) -> AsyncGenerator[list[AgentEvent], None]:
    """Events past `after()`, which moves on also while the reader is served by the feed."""
    narrator: Narrator | None = None
    async for run, entry in _stored_entries(runtime, listing):
        if entry.kind == "phase":
            narrator = Narrator(run, listing.address.session_id, entry)
        if narrator:
            told = narrator.tell(entry)
            first = narrator.next_sequence - len(told)
            while unseen := told[(start := max(after() + 1 - first, 0)) : start + BATCH]:
                yield list(map(narrator.build, unseen))


async def _stored_entries(runtime: "Runtime", listing: Listing) -> AsyncIterator[tuple[RunState, Entry]]:
    """The run's entries as they are stored, each with the run as it then stands."""
    run: RunState
    position = listing.position
    with storage_errors():
        runtime.ensure_connected()
        session = await runtime.store.get(SESSIONS, listing.address.key)
        while session and is_of(session, listing):
            async for commit in read_commits(runtime.store, session, position):
                for entry in commit.entries:
                    if entry.kind == "run":
                        run = RunState(entry, commit.start)
                    run.apply(entry)
                    yield run, entry
                if run.ended:
                    return
                position = commit.stop
                runtime.ensure_connected()
            if run.paused:
                return
            if not session.leased:
                raise RunOrphanedError(
                    f"The process of run {listing.run_id!r} has died. `recover` continues it."
                )
            session = await runtime.poller.changed(session)
    raise RunNotFoundError(f"The session of run {listing.run_id!r} was deleted.")
