"""One `tools/call` request, from when it is sent until the server has a result or a question."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from secrets import token_hex
from typing import Any, TypeAlias

import mcp
from mcp import types
from pydantic import BaseModel

from agentdock_contracts import Json

from ..tools.context import ToolContext, ToolError
from .connections import Connection
from .errors import failure_of
from .listing import list_tools

HOLD_SECONDS = 600
"""How long a request stays open while its question waits for the user."""
_POLL_SECONDS = 0.25

Answers: TypeAlias = dict[str, types.ElicitResult]
Send: TypeAlias = Callable[[Callable[[Connection], Awaitable[Any]]], Awaitable[Any]]
"""Makes a request on the connection of the calling run."""


class Asked(BaseModel):
    """What a server wants to know before it goes on. It is stored with the call."""

    questions: dict[str, types.ElicitRequestParams]
    state: str | None = None
    """What to send back with the answers, in a new request from any process."""
    held: str | None = None
    """The id of the request that is still open, in the process that sent it. Older servers ask this way."""


@dataclass(frozen=True)
class _Question:
    params: types.ElicitRequestParams
    answer: "asyncio.Future[types.ElicitResult]"


class CallRequest:
    """It has a task of its own, so that it can stay open while the run is paused."""

    def __init__(self, send: Send, name: str, input: dict[str, Json], ctx: ToolContext, **reply: Any) -> None:
        """`reply` has the answers and the state for a server that has asked before."""
        self.id = token_hex(12)
        self.ctx = ctx
        self.user: object = (ctx.session_namespace, ctx.principal, None if ctx.principal else ctx.session_id)
        self._name, self._input, self._reply = name, input, reply
        self._questions: deque[_Question] = deque()
        self._news = asyncio.Event()
        self.task = asyncio.ensure_future(send(self._on))
        self.task.add_done_callback(self._ended)

    @property
    def is_asking(self) -> bool:
        return any(not question.answer.done() for question in self._questions)

    async def ask(self, question: types.ElicitRequestParams) -> types.ElicitResult:
        answer: asyncio.Future[types.ElicitResult] = asyncio.get_running_loop().create_future()
        self._questions.append(_Question(question, answer))
        self._news.set()
        return await answer

    def give(self, answers: Answers) -> None:
        """Answer the question that `outcome` gave, unless the server has stopped waiting for it."""
        if not (future := self._questions.popleft().answer).done():
            future.set_result(answers[""])

    async def outcome(self) -> types.CallToolResult | Asked:
        try:
            while not (self.task.done() or self._questions):
                self._news.clear()
                await self._news.wait()
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        if not self.task.done():
            return Asked(questions={"": self._questions[0].params}, held=self.id)
        if self.task.cancelled():
            raise ToolError("The call was cut off, so the outcome is unknown.", outcome_unknown=True)
        try:
            result = self.task.result()
        except Exception as error:
            raise failure_of(error) from error
        return result if isinstance(result, types.CallToolResult) else _asked(result)

    async def _on(self, connection: Connection) -> types.CallToolResult | types.InputRequiredResult:
        client = await connection.client()
        with connection.questions.in_flight(self):
            try:
                result: types.CallToolResult | types.InputRequiredResult = await self._call(client)
            except mcp.MCPError as error:
                if error.code != types.HEADER_MISMATCH:
                    raise
                # The server hasn't acted. A connection learns from the list which arguments go in headers.
                await list_tools(client)
                result = await self._call(client)
            # State with no question means "not yet". The tool's timeout ends this.
            while isinstance(result, types.InputRequiredResult) and not result.input_requests:
                await asyncio.sleep(_POLL_SECONDS)
                self._reply = {"request_state": result.request_state}
                try:
                    result = await self._call(client)
                except mcp.MCPError as error:
                    raise mcp.MCPError(types.INTERNAL_ERROR, error.message) from None  # It had begun.
        return result

    async def _call(self, client: mcp.Client) -> Any:
        meta: Any = {"agentdock/idempotencyKey": self.ctx.idempotency_key}
        return await client.session.call_tool(
            self._name,
            self._input,
            progress_callback=self._report,
            meta=meta,
            allow_input_required=True,
            **self._reply,
        )

    async def _report(self, progress: float, total: float | None, message: str | None) -> None:
        self.ctx.progress(message or (f"{progress:g}/{total:g}" if total else f"{progress:g}"))

    def _ended(self, task: "asyncio.Future[Any]") -> None:
        self._news.set()
        if not task.cancelled():
            task.exception()  # If the run never comes back for it, asyncio would log it.
        for question in self._questions:
            if not question.answer.done():
                question.answer.set_result(types.ElicitResult(action="cancel"))


class HeldRequests:
    """The requests that are open while their runs are paused."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[CallRequest, asyncio.TimerHandle]] = {}

    def hold(self, request: CallRequest) -> None:
        timer = asyncio.get_running_loop().call_later(HOLD_SECONDS, self.drop, request.id)
        self._held[request.id] = request, timer

    def take(self, request_id: str | None) -> CallRequest | None:
        request, timer = self._held.get(request_id or "", (None, None))
        if request is None or timer is None or request.task.get_loop() is not asyncio.get_running_loop():
            return None
        timer.cancel()
        return self._held.pop(request.id)[0]

    def drop(self, request_id: str | None) -> None:
        if request := self.take(request_id):
            request.task.cancel()


def _asked(result: types.InputRequiredResult) -> Asked:
    wanted = result.input_requests or {}
    if other := [each.method for each in wanted.values() if not isinstance(each, types.ElicitRequest)]:
        raise ToolError(f"The MCP server needs {other[0]}, which isn't offered.", outcome_unknown=True)
    questions: Any = {key: each.params for key, each in wanted.items()}
    return Asked(questions=questions, state=result.request_state)
