"""`McpServer`: where a server is, who is calling it, and which of its tools an agent gets."""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar, Unpack

import httpx2
import mcp

from agentdock_checkpoint.coordination import call
from agentdock_contracts import Duration, InvalidArgumentError, Json, to_seconds

from ..definition import ForRun
from ..middleware import RunContext
from ..runs.run import Run
from ..tools.context import ToolContext
from ..tools.definition import Tool, ToolOptions, define_tool
from .calls import McpCall
from .connections import Connect, Connection, Identity, Pool
from .errors import McpError, reason_of
from .listing import ListedTool, legal_name, list_tools
from .requests import CallRequest, HeldRequests
from .transports import checked_environment, checked_headers, over_http

logger = logging.getLogger("agentdock")

_T = TypeVar("_T")


class McpServer:
    """A server, made by `stdio` or `http`. It connects when needed, and any task may use or close it."""

    def __init__(
        self,
        name: str,
        connect: Connect,
        *,
        headers: Mapping[str, str] | ForRun[Mapping[str, str]] | None,
        connect_timeout: Duration,
        max_connections: int,
    ) -> None:
        if type(max_connections) is not int or max_connections < 1:
            raise InvalidArgumentError("max_connections must be a whole number, 1 or more.")
        self._name = name
        self._headers = headers
        self._timeout = to_seconds("connect_timeout", connect_timeout)
        self._new_pool = partial(Pool, name, connect, timeout=self._timeout, limit=max_connections)
        self._pools: dict[asyncio.AbstractEventLoop, Pool] = {}
        self._held = HeldRequests()
        self._warned: set[str] = set()
        self._closed = False

    @classmethod
    def stdio(
        cls,
        command: str | Path,
        *args: str | Path,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        connect_timeout: Duration = 30,
    ) -> Self:
        """A program to start, with no shell. It gets `env`, and of ours only `PATH`, `HOME` and the like."""
        program = mcp.StdioServerParameters(
            command=os.fspath(command),
            args=[os.fspath(arg) for arg in args],
            env=checked_environment(env or {}),
            cwd=cwd,
        )
        return cls(
            Path(command).name,
            lambda _: mcp.stdio_client(program),
            headers=None,
            connect_timeout=connect_timeout,
            max_connections=2,  # One in use, and the one before it while that ends.
        )

    @classmethod
    def http(
        cls,
        url: str,
        *,
        headers: Mapping[str, str] | ForRun[Mapping[str, str]] | None = None,
        connect_timeout: Duration = 30,
        max_connections: int = 100,
    ) -> Self:
        """A server that speaks streamable HTTP. `headers` go with every request.

        They may be a function of the run, sync or async. Each namespace and set of headers has a connection
        of its own. Past `max_connections`, the one that has been idle longest is closed.
        """
        headers = headers if callable(headers) else checked_headers(headers or {})
        with suppress(httpx2.InvalidURL):
            if (address := httpx2.URL(url)).scheme in ("http", "https") and address.host:
                return cls(
                    address.host,
                    partial(over_http, url),
                    headers=headers,
                    connect_timeout=connect_timeout,
                    max_connections=max_connections,
                )
        raise InvalidArgumentError("The URL of an MCP server looks like https://host/mcp.")

    async def tools(
        self,
        run: RunContext | None = None,
        /,
        *,
        include: Collection[str] | Callable[[str], bool] | None = None,
        prefix: str = "",
        policies: Mapping[str, ToolOptions] | None = None,
        **options: Unpack[ToolOptions],
    ) -> list[Tool]:
        """The server's tools. `options` guard each of them, unless its entry in `policies` overrides one.

        With `AgentDock(tools=lambda run: server.tools(run))`, each run gets what the server then offers it.
        `include` and `policies` take the server's names. Its hints, such as "read only", are never used.
        """
        if not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", prefix):
            raise InvalidArgumentError("A prefix has up to 32 ASCII letters, digits, '_' and '-'.")
        if isinstance(include, str):
            raise InvalidArgumentError(f"include takes a list of names: [{include!r}].")
        if not isinstance(run, RunContext | None):
            raise InvalidArgumentError(
                "The first argument of tools() is the run. Give names as include=[...]."
            )
        listed, policies = await self._list(run), policies or {}
        self._check_names(listed, set(() if callable(include) else include or ()), policies, run)
        tools = []
        for name, tool in listed.items():
            if include is not None and not (include(name) if callable(include) else name in include):
                continue
            if tool.problem:
                self._warn(f"The tool {name!r} of the MCP server {self._name} is left out. {tool.problem}")
            else:
                tools.append(self._define(name, prefix, tool, options | policies.get(name, {})))
        return tools

    async def close(self) -> None:
        """Disconnect for good, and end the process of a stdio server. Calls in flight are cut off."""
        self._closed = True
        here = self._pools.pop(asyncio.get_running_loop(), None)
        for loop, pool in list(self._pools.items()):
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(pool.close)
        if here and (ending := here.close()):
            await asyncio.wait(ending)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _list(self, run: RunContext | None) -> dict[str, ListedTool]:
        async def request(connection: Connection) -> dict[str, ListedTool]:
            client = await connection.client()
            async with asyncio.timeout(2 * self._timeout):
                return await list_tools(client)

        if run is None and callable(self._headers):
            raise InvalidArgumentError(
                "The headers are a function of the run, so the list of tools needs one too: "
                "AgentDock(model, tools=lambda run: server.tools(run))."
            )
        try:
            return await self._send(run, request)
        except (mcp.MCPError, TimeoutError, ValueError) as error:
            raise McpError(f"The MCP server {self._name} listed no tools: {reason_of(error)}.") from error

    def _check_names(
        self, listed: Collection[str], included: set[str], policies: Collection[str], run: RunContext | None
    ) -> None:
        """A misspelled policy would leave its tool unguarded, but a run can do without an included tool."""
        for name in sorted({*policies, *included}.difference(listed)):
            missing = f"The MCP server {self._name} has no tool {name!r}."
            if run is None or name not in included:
                advice = " If some runs are to do without it, name it in include too." if run else ""
                raise InvalidArgumentError(f"{missing} It has {sorted(listed)}.{advice}")
            self._warn(missing)

    def _warn(self, message: str) -> None:
        """Once, since the list is read for every run."""
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _define(self, name: str, prefix: str, tool: ListedTool, options: ToolOptions) -> Tool:
        repeatable = bool(options.get("idempotent") or options.get("read_only"))

        async def run(input: dict[str, Json], ctx: ToolContext) -> object:
            send = partial(CallRequest, partial(self._send, _run_of(ctx)), name, input, ctx)
            return await McpCall(send, self._held, ctx, repeatable=repeatable).run()

        return define_tool(
            name=legal_name(prefix + name),
            description=tool.description,
            input=tool.schema,
            run=run,
            **options,
        )

    async def _send(self, run: RunContext | None, request: Callable[[Connection], Awaitable[_T]]) -> _T:
        identity = await self._identity(run)
        if self._closed:
            raise McpError(f"The connection to the MCP server {self._name} has been closed.")
        if (loop := asyncio.get_running_loop()) not in self._pools:
            for closed in [each for each in list(self._pools) if each.is_closed()]:
                self._pools.pop(closed, None)
            self._pools[loop] = self._new_pool()
        return await self._pools[loop].send(identity, request)

    async def _identity(self, run: RunContext | None) -> Identity:
        if self._headers is None:  # A program has one process, for all tenants.
            return Identity()
        namespace = run.session_namespace if run else None
        if not callable(self._headers):
            return Identity(namespace, self._headers)
        subject = f"The function for the headers of the MCP server {self._name}"
        try:
            headers: object = await call(self._headers, run)
        except Exception as error:
            logger.error("%s failed.", subject, exc_info=error)
            raise McpError(f"{subject} raised {type(error).__name__}.") from error
        try:
            return Identity(namespace, checked_headers(headers))
        except InvalidArgumentError as error:
            raise McpError(f"{subject} gave none that can be sent. {error}") from None


def _run_of(ctx: ToolContext) -> RunContext:
    """Always the calling run, whichever run the tool was listed for."""
    if isinstance(ctx._run, Run):
        return ctx._run.view
    return RunContext(context=ctx.context, principal=ctx.principal, session_namespace=ctx.session_namespace)
