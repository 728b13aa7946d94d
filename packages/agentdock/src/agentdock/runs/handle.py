"""What `stream` returns."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

from agentdock_contracts import (
    AgentEvent,
    InvalidArgumentError,
    InvalidValueError,
    RunOrphanedError,
    RunResult,
)

from ..sessions.catalog import FoundRun
from .following import follow, follow_found, one_by_one, result_of
from .run import Run


class RunHandle:
    """A run's events and its result. It can be iterated again, and leaving it doesn't cancel the run."""

    def __init__(self, run: Run, ask_again: Callable[[], Awaitable["RunHandle"]]) -> None:
        self._run = run
        self._ask_again = ask_again
        """If a run that this joined loses its process, asking again recovers it here."""

    @property
    def run_id(self) -> str:
        """The id by which `stop`, `resume` and `events` find the run."""
        return self._run.joined.record.run_id if self._run.joined else self._run.run_id

    def __aiter__(self) -> AsyncIterator[AgentEvent]:
        return one_by_one(self._batches())

    if not TYPE_CHECKING:  # So that a type checker still refuses `for`.

        def __iter__(self):
            raise TypeError("Write `async for event in handle`.")

    async def result(self) -> RunResult:
        """Wait until the run ends or pauses."""
        await self._run.done.wait()
        if self._run.joined:
            return await self._joined_result(self._run.joined)
        if self._run.result is None:
            raise self._run.writer.handed_over_error()
        return self._run.result

    def _batches(self, after: int | None = None) -> AsyncGenerator[list[AgentEvent], None]:
        if self._run.begun:
            writer = self._run.writer
            after = writer.first_sequence - 1 if after is None else after
            return follow(self._run.active, writer.record, after, writer.feed)
        return self._joined_batches(after or 0)

    async def _joined_batches(self, after: int) -> AsyncGenerator[list[AgentEvent], None]:
        if (joined := self._run.joined) is None:
            return
        try:
            async for events in follow_found(self._run.active, joined, after):
                yield events
                after = events[-1].logical_sequence
        except RunOrphanedError:
            async for events in (await self._ask_again())._batches(after):
                yield events

    async def _joined_result(self, joined: FoundRun) -> RunResult:
        run, output = self._run, self._run.output
        try:
            result = await result_of(run.active, joined)
        except RunOrphanedError:
            return await (await self._ask_again()).result()
        if output is None or result.status != "completed":
            return result
        try:
            return result.model_copy(update={"output": output.typed(result.output)})
        except InvalidValueError as error:
            raise InvalidArgumentError(f"The run's stored output doesn't fit output_type: {error}") from None
