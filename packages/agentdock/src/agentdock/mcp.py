"""The tools of an MCP server, as tools of an agent."""

import asyncio
import hashlib
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

try:
    import anyio
    import httpx2
    import mcp
    from mcp import types
    from mcp.client import Transport
    from mcp.client.streamable_http import streamable_http_client
except ImportError as error:
    raise ImportError(
        "MCP servers need the package mcp. Install agentdock with its [mcp] extra, from the same path, wheel "
        "folder or git URL as before."
    ) from error

from agentdock_contracts import (
    AgentDockError,
    AudioPart,
    Duration,
    FilePart,
    ImagePart,
    InvalidArgumentError,
    Json,
    MediaPart,
    to_seconds,
)

from .tools.context import ToolContext, ToolError
from .tools.definition import Tool, ToolOptions, define_tool
from .values import MAX_VALUE_BYTES, as_text

__all__ = ["McpError", "McpServer"]

_T = TypeVar("_T")

MAX_PAGES = 1000
_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


class McpError(AgentDockError):
    """An MCP server can't be reached, or its tools can't be listed."""

    code = "mcp_unavailable"


class McpServer:
    """A server, made by `stdio` or `http`. It connects when needed, and any task may use or close it."""

    def __init__(self, name: str, transport: Callable[[], Transport], connect_timeout: Duration) -> None:
        self._name = name
        self._transport = transport
        self._timeout = to_seconds("connect_timeout", connect_timeout)
        self._links: list[_Link] = []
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
        env = _settings(env, r"[^\0]*", "The environment variable {!r} must be text with no NUL.")
        program = mcp.StdioServerParameters(
            command=os.fspath(command), args=[os.fspath(arg) for arg in args], env=env, cwd=cwd
        )
        return cls(Path(command).name, partial(mcp.stdio_client, program), connect_timeout)

    @classmethod
    def http(
        cls, url: str, *, headers: Mapping[str, str] | None = None, connect_timeout: Duration = 30
    ) -> Self:
        """A server that speaks streamable HTTP. `headers` go with every request."""
        complaint = "The header {!r} must be printable ASCII text, with no space or line break at its ends."
        headers = _settings(headers, r"(?! )[ -~]*(?<! )", complaint)
        with suppress(httpx2.InvalidURL):
            if (address := httpx2.URL(url)).scheme in ("http", "https") and address.host:
                return cls(address.host, partial(_over_http, url, headers), connect_timeout)
        raise InvalidArgumentError("The URL of an MCP server looks like https://host/mcp.")

    async def tools(
        self,
        *,
        include: Collection[str] | Callable[[str], bool] | None = None,
        prefix: str = "",
        policies: Mapping[str, ToolOptions] | None = None,
        **options: Unpack[ToolOptions],
    ) -> list[Tool]:
        """The server's tools. `options` guard each of them, unless its entry in `policies` overrides one.

        `include` and `policies` take the server's names. Its hints, such as "read only", are never used.
        """
        if not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", prefix):
            raise InvalidArgumentError("A prefix has up to 32 ASCII letters, digits, '_' and '-'.")
        if isinstance(include, str):
            raise InvalidArgumentError(f"include takes a list of names: [{include!r}].")
        listed, policies = await self._list(), policies or {}
        # A misspelled name would leave its tool unguarded.
        if unknown := {*policies, *(() if callable(include) else include or ())} - listed.keys():
            raise InvalidArgumentError(
                f"The MCP server {self._name} has no tool {min(unknown)!r}. It has {sorted(listed)}."
            )
        return [
            define_tool(
                name=_legal_name(prefix + name),
                description=tool.description or tool.title or "",
                input=tool.input_schema,
                run=partial(self._call, name),
                **options | policies.get(name, {}),
            )
            for name, tool in listed.items()
            if include is None or (include(name) if callable(include) else name in include)
        ]

    async def close(self) -> None:
        """Disconnect for good, and end the process of a stdio server. Calls in flight are cut off."""
        self._closed = True
        links = [link for link in self._links if not link.task.done()]
        for link in links:
            link.loop.call_soon_threadsafe(link.end)
        if here := [link.task for link in links if link.loop is asyncio.get_running_loop()]:
            await asyncio.wait(here)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _list(self) -> dict[str, types.Tool]:
        listed: dict[str, types.Tool] = {}
        cursor = None
        for _ in range(MAX_PAGES):
            try:
                async with asyncio.timeout(2 * self._timeout):
                    page = await self._send(partial(mcp.Client.list_tools, cursor=cursor))
            except (mcp.MCPError, TimeoutError, ValueError) as error:
                raise McpError(f"The MCP server {self._name} listed no tools: {_reason(error)}.") from error
            listed |= {tool.name: tool for tool in page.tools}
            if not (cursor := page.next_cursor):
                return listed
        raise McpError(f"The MCP server {self._name} lists more than {MAX_PAGES:,} pages of tools.")

    async def _call(self, name: str, input: dict[str, Json], ctx: ToolContext) -> object:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress(message or (f"{progress:g}/{total:g}" if total else f"{progress:g}"))

        meta: Any = {"agentdock/idempotencyKey": ctx.idempotency_key}
        try:
            result = await self._send(
                lambda client: client.call_tool(name, input, progress_callback=report, meta=meta)
            )
        except McpError as error:
            raise ToolError(f"{error} The call was not made.") from error
        except (mcp.MCPError, ValueError, RuntimeError) as error:
            if _was_refused(error):
                raise ToolError(f"The MCP server didn't take the call: {_reason(error)}.") from error
            raise ToolError(
                f"The MCP server gave no result ({_reason(error)}), so the outcome is unknown.",
                outcome_unknown=True,
            ) from error
        return _output(result)

    async def _send(self, request: Callable[[mcp.Client], Awaitable[_T]]) -> _T:
        # A server that has forgotten the session says so before it acts, so only then is asking again safe.
        with suppress(mcp.SessionNotFoundError), self._link().used() as link:
            return await request(await link.client())
        with self._link().used() as link:
            return await request(await link.client())

    def _link(self) -> "_Link":
        if self._closed:
            raise McpError(f"The connection to the MCP server {self._name} has been closed.")
        self._links = [link for link in self._links if not link.task.done()]
        for link in self._links:
            if link.usable and link.loop is asyncio.get_running_loop():
                return link
        self._links.append(link := _Link(self._name, self._transport(), self._timeout))
        return link


class _Link:
    """One connection. It lives in a task of its own, since the SDK's must end in the task that began it."""

    def __init__(self, name: str, transport: Transport, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.usable = True
        self._name = name
        self._users = 0
        self._client: mcp.Client | None = None
        self._failure: Exception | None = None
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=self.loop.time() + timeout)
        self.task = asyncio.create_task(self._hold(transport), context=Context())

    def end(self) -> None:
        self.usable = False
        self._scope.cancel()

    async def client(self) -> mcp.Client:
        await self._settled.wait()
        if self._client is None:
            reason = _reason(self._failure or TimeoutError())
            raise McpError(f"The MCP server {self._name} can't be reached: {reason}.") from self._failure
        return self._client

    @contextmanager
    def used(self) -> Iterator[Self]:
        """After a fault the link takes no new request, and ends when those that it has are answered."""
        self._users += 1
        try:
            yield self
        except (mcp.ConnectionClosedError, mcp.SessionNotFoundError):
            self.usable = False
            raise
        finally:
            self._users -= 1
            if not self.usable and not self._users:
                self.end()

    async def _hold(self, transport: Transport) -> None:
        try:
            with self._scope:
                # Checking a result would send a request after the call, whose fault would pass for its own.
                client = mcp.Client(self._watched(transport), cache=None, validate_tool_results=False)
                async with client as self._client:
                    self._scope.deadline = float("inf")
                    self._settled.set()
                    await anyio.sleep_forever()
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
                    await sink.send(message)
            self.usable = False
            if not self._users:
                self.end()

        sink, source = anyio.create_memory_object_stream[Any]()
        async with transport as (incoming, outgoing), anyio.create_task_group() as group:
            group.start_soon(relay)
            yield source, outgoing


class _StatusError(httpx2.RequestError):
    """A status by which a server turns a request away. The SDK would hide which it was."""


async def _raise_if_turned_away(response: httpx2.Response) -> None:
    if response.status_code in (401, 403, 429):
        raise _StatusError(f"HTTP status {response.status_code}", request=response.request)


@asynccontextmanager
async def _over_http(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    async with (
        httpx2.AsyncClient(
            headers=headers,
            timeout=None,  # The tool's timeout applies.
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [_raise_if_turned_away]},
        ) as http,
        streamable_http_client(
            url, http_client=http, max_sse_event_size=MAX_VALUE_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def _settings(given: Mapping[str, str] | None, legal: str, complaint: str) -> dict[str, str]:
    """Checked here because the libraries' errors would quote the value, which may be a key."""
    for name, value in (given or {}).items():
        if not (isinstance(value, str) and re.fullmatch(legal, value)):
            raise InvalidArgumentError(complaint.format(name))
    return dict(given or {})


def _was_refused(error: Exception) -> bool:
    """Whether the tool certainly didn't run."""
    if isinstance(cause := error.__cause__, httpx2.ConnectError | _StatusError):
        return cause.request.method == "POST"  # A GET only tried to rejoin a call that had been made.
    return isinstance(error, mcp.SessionNotFoundError) or getattr(error, "code", None) in _REFUSALS


def _reason(error: BaseException) -> str:
    """What the server or the system said. Other errors' text may quote a header."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, _StatusError):
        return str(error.__cause__)
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return str(error).rstrip(".") if isinstance(error, mcp.MCPError | OSError) else type(error).__name__


def _legal_name(name: str) -> str:
    """A digest keeps a changed name apart from every other, and the same in every process."""
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if legal == name and 0 < len(name) <= 64:
        return name
    return f"{legal[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _output(result: types.CallToolResult) -> object:
    parts = [_part(block) for block in result.content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    structured = result.structured_content
    if result.is_error:
        raise ToolError(text or as_text(structured or ""))
    # By the protocol, the text beside structured content repeats it.
    output = text if structured is None else structured
    media = [part for part in parts if not isinstance(part, str)]
    return [output, *media] if media else output


def _part(block: types.ContentBlock) -> str | MediaPart:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return ImagePart(data=block.data, media_type=block.mime_type)
        case types.AudioContent():
            return AudioPart(data=block.data, media_type=block.mime_type)
        case types.ResourceLink():
            return f"{block.name}: {block.uri}"
    if isinstance(resource := block.resource, types.TextResourceContents):
        return resource.text
    media_type = resource.mime_type or "application/octet-stream"
    if media_type.startswith("image/"):
        return ImagePart(data=resource.blob, media_type=media_type)
    return FilePart(data=resource.blob, media_type=media_type, filename=resource.uri.rpartition("/")[2])
