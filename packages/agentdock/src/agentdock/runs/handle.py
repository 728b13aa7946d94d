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

from ..awaiting import awaited_as
from ..sessions.catalog import FoundRun
from .following import final_state, follow, one_by_one
from .phase import Phase
from .ticket import Ticket


class RunHandle:
    """A run's events and its result. It can be iterated again, and leaving it doesn't cancel the run."""

    def __init__(self, ticket: Ticket, ask_again: Callable[[], Awaitable["RunHandle"]]) -> None:
        self._ticket = ticket
        self._ask_again = ask_again
        """If a run that this joined loses its process, asking again recovers it here."""

    @property
    def run_id(self) -> str:
        """The id by which `stop`, `resume` and `events` find the run."""
        return self._ticket.order.run_id

    def __aiter__(self) -> AsyncIterator[AgentEvent]:
        return one_by_one(self._batches())

    if not TYPE_CHECKING:  # So that a type checker still refuses `for`.

        def __iter__(self):
            raise TypeError("Write `async for event in handle`.")

    @awaited_as("result = await handle.result()")
    async def result(self) -> RunResult:
        """Wait until the run ends or pauses."""
        await self._ticket.done.wait()
        admission = self._ticket.admission
        if isinstance(admission, FoundRun):
            return await self._joined_result(admission)
        result = admission.result if isinstance(admission, Phase) else admission
        assert isinstance(result, RunResult)
        return result

    def _batches(self, after: int | None = None) -> AsyncGenerator[list[AgentEvent], None]:
        if isinstance(phase := self._ticket.admission, Phase):
            after = phase.writer.first_sequence - 1 if after is None else after
            return follow(phase.order.runtime, phase.writer.listing, after, phase.writer.feed)
        return self._joined_batches(after or 0)

    async def _joined_batches(self, after: int) -> AsyncGenerator[list[AgentEvent], None]:
        if not isinstance(run := self._ticket.admission, FoundRun):
            return
        try:
            async for events in follow(self._ticket.order.runtime, run.listing, after):
                yield events
                after = events[-1].logical_sequence
        except RunOrphanedError:
            async for events in (await self._ask_again())._batches(after):
                yield events

    async def _joined_result(self, run: FoundRun) -> RunResult:
        order, output = self._ticket.order, self._ticket.output
        try:
            result = (await final_state(order.runtime, run.listing)).result(order.address.session_id)
        except RunOrphanedError:
            return await (await self._ask_again()).result()
        if output is None or result.status != "completed":
            return result
        try:
            return result.model_copy(update={"output": output.typed(result.output)})
        except InvalidValueError as error:
            raise InvalidArgumentError(f"The run's stored output doesn't fit output_type: {error}") from None
