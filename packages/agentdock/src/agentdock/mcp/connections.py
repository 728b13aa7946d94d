"""Connections to one server: one for each tenant and its headers, up to a limit."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import anyio
import mcp
from mcp.client import Transport

from .errors import McpError, reason_of
from .listing import set_tools_aside
from .questions import QuestionRouter

_T = TypeVar("_T")
Connect: TypeAlias = Callable[[Mapping[str, str]], Transport]
"""Makes a transport that sends these headers."""

_SECONDS_TO_END = 2


@dataclass(frozen=True)
class Identity:
    """Requests share a connection only if this is equal, since a server may keep state for each."""

    namespace: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


class Connection:
    """It lives in a task of its own, since the SDK's client must end in the task that began it."""

    def __init__(self, name: str, identity: Identity, connect: Connect, timeout: float) -> None:
        self.identity = identity
        self.usable = True
        self.users = 0
        self.last_used = 0.0
        self.questions = QuestionRouter(timeout)
        self._name = name
        self._client: mcp.Client | None = None
        self._failure: Exception | None = None
        self._settled, self._ending = asyncio.Event(), asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self.task = asyncio.create_task(self._hold(connect(identity.headers)), context=Context())

    def end(self) -> None:
        """An open connection gets a moment to tell the server, which can then free its session."""
        self.usable = False
        self._ending.set()
        seconds = _SECONDS_TO_END if self._client else 0
        self._scope.deadline = min(self._scope.deadline, self.task.get_loop().time() + seconds)

    async def client(self) -> mcp.Client:
        await self._settled.wait()
        if self._client is None:
            reason = reason_of(self._failure or TimeoutError())
            raise McpError(f"The MCP server {self._name} can't be reached: {reason}.") from self._failure
        return self._client

    @contextmanager
    def used(self) -> Iterator[None]:
        """After a fault it takes no new request, and ends when those that it has are answered."""
        self.users += 1
        try:
            yield
        except (mcp.ConnectionClosedError, mcp.SessionNotFoundError):
            self.usable = False
            raise
        finally:
            self.users -= 1
            self.last_used = self.task.get_loop().time()
            if not self.usable and not self.users:
                self.end()

    async def _hold(self, transport: Transport) -> None:
        try:
            with self._scope:
                async with mcp.Client(
                    self._watched(transport),
                    cache=None,
                    # The check sends a request after the call, whose fault would pass for the call's.
                    validate_tool_results=False,
                    elicitation_callback=self.questions.answer,
                    middleware=[set_tools_aside],
                ) as self._client:
                    if not self._ending.is_set():
                        self._scope.deadline = math.inf
                    self._settled.set()
                    await self._ending.wait()
        except Exception as error:
            self._failure = error
        finally:
            self.usable = False
            self._settled.set()

    @asynccontextmanager
    async def _watched(self, transport: Transport) -> AsyncIterator[Any]:
        """The SDK doesn't tell of an idle server's death, so the next call would seem to be cut off by it."""

        async def relay() -> None:
            with sink, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    self.questions.note_origin(message, getattr(incoming, "last_context", None))
                    await sink.send(message)
            self.usable = False
            if not self.users:
                self.end()

        sink, source = anyio.create_memory_object_stream[Any]()
        async with transport as (incoming, outgoing), anyio.create_task_group() as group:
            group.start_soon(relay)
            yield source, outgoing
            group.cancel_scope.cancel()


class Pool:
    """The connections that one event loop has to a server."""

    def __init__(self, name: str, connect: Connect, *, timeout: float, limit: int) -> None:
        self._name = name
        self._connect = connect
        self._timeout = timeout
        self._limit = limit
        self._open: list[Connection] = []
        self._freed = asyncio.Event()
        self._closed = False

    async def send(self, identity: Identity, request: Callable[[Connection], Awaitable[_T]]) -> _T:
        # A server that has forgotten the session says so before it acts, so only then is asking again safe.
        with suppress(mcp.SessionNotFoundError):
            return await self._send_once(identity, request)
        return await self._send_once(identity, request)

    def close(self) -> list["asyncio.Task[None]"]:
        """Returns the tasks that are ending."""
        self._closed = True
        self._freed.set()
        for connection in self._open:
            connection.end()
        return [connection.task for connection in self._open]

    async def _send_once(self, identity: Identity, request: Callable[[Connection], Awaitable[_T]]) -> _T:
        connection = self._find(identity) or await self._wait_for(identity)
        try:
            with connection.used():
                return await request(connection)
        finally:
            self._freed.set()

    def _find(self, identity: Identity) -> Connection | None:
        if self._closed:
            raise McpError(f"The connection to the MCP server {self._name} has been closed.")
        for connection in self._open:
            if connection.usable and connection.identity == identity:
                return connection
        if len(self._open) >= self._limit:
            return None
        self._open.append(connection := Connection(self._name, identity, self._connect, self._timeout))
        connection.task.add_done_callback(lambda _: self._forget(connection))
        return connection

    async def _wait_for(self, identity: Identity) -> Connection:
        ended: Connection | None = None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                while (connection := self._find(identity)) is None:
                    idle = [each for each in self._open if each.usable and not each.users]
                    if idle and ended not in self._open:
                        ended = min(idle, key=lambda each: each.last_used)
                        ended.end()
                    self._freed.clear()
                    await self._freed.wait()
                return connection
        raise McpError(f"All {self._limit} connections to the MCP server {self._name} are in use.")

    def _forget(self, connection: Connection) -> None:
        self._open.remove(connection)
        self._freed.set()
