"""The entry point."""

import os
import re
import weakref
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, Self, overload

import anthropic
import httpx2

from . import clients
from .api import Api
from .approvals import Policy
from .middleware import Reporter
from .scopes import Scope
from .sessions import Connection
from .writes import WRITE_TOOLS

_YEAR = 366 * 86_400


class AgentDockHub:
    """A project in a hub, which wrapped clients report to.

    Args:
        api_key: The project's key. By default `AGENTDOCK_API_KEY`.
        base_url: By default `AGENTDOCK_BASE_URL`, or else `http://localhost:3000`.
        require_approval: Whether a write reaches the caller only once a reviewer has approved it.
        approval_timeout: How long to wait for that, in seconds or as a `timedelta`.
        on_no_decision: What follows a timeout or an unavailable hub: an error, or a warning and the write.
        write_tools: The names of the tools whose calls are writes, or of their toolsets.
    """

    def __init__(
        self,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        require_approval: bool = False,
        approval_timeout: float | timedelta = 300,
        on_no_decision: Literal["raise", "allow"] = "raise",
        write_tools: Iterable[str] = WRITE_TOOLS,
    ) -> None:
        self._key = _key(os.environ.get("AGENTDOCK_API_KEY", "") if api_key is None else api_key)
        self._url = _url(base_url or os.environ.get("AGENTDOCK_BASE_URL") or "http://localhost:3000")
        if isinstance(approval_timeout, timedelta):
            approval_timeout = approval_timeout.total_seconds()
        if not isinstance(approval_timeout, int | float) or not 0 < approval_timeout <= _YEAR:
            raise ValueError(f"approval_timeout must be over 0 and at most a year, not {approval_timeout!r}.")
        if on_no_decision not in ("raise", "allow"):
            raise ValueError(f"on_no_decision must be 'raise' or 'allow', not {on_no_decision!r}.")
        names = frozenset(write_tools)
        if isinstance(write_tools, str) or not all(isinstance(name, str) for name in names):
            raise TypeError("write_tools must be a list of names, such as ['Write', 'Bash'].")
        self._policy = Policy(
            write_tools=names,
            require_approval=require_approval,
            approval_timeout=approval_timeout,
            on_no_decision=on_no_decision,
            key=self._key,
        )
        self._tls = httpx2.create_ssl_context()  # It reads files, which a call shouldn't wait for.
        self._connections: dict[int, Connection] = {}

    @overload
    def wrap_anthropic(self, client: anthropic.Anthropic) -> clients.WrappedAnthropic: ...
    @overload
    def wrap_anthropic(self, client: anthropic.AsyncAnthropic) -> clients.WrappedAsyncAnthropic: ...
    @overload
    def wrap_anthropic(self, client: anthropic.AnthropicBedrock) -> clients.WrappedAnthropicBedrock: ...
    @overload
    def wrap_anthropic(
        self, client: anthropic.AsyncAnthropicBedrock
    ) -> clients.WrappedAsyncAnthropicBedrock: ...
    @overload
    def wrap_anthropic(
        self, client: anthropic.AnthropicBedrockMantle
    ) -> clients.WrappedAnthropicBedrockMantle: ...
    @overload
    def wrap_anthropic(
        self, client: anthropic.AsyncAnthropicBedrockMantle
    ) -> clients.WrappedAsyncAnthropicBedrockMantle: ...
    @overload
    def wrap_anthropic(self, client: anthropic.AnthropicVertex) -> clients.WrappedAnthropicVertex: ...
    @overload
    def wrap_anthropic(
        self, client: anthropic.AsyncAnthropicVertex
    ) -> clients.WrappedAsyncAnthropicVertex: ...
    def wrap_anthropic(self, client: object) -> Any:
        """A copy of the client that reports here. The two share their connections, as with `with_options`."""
        return clients.wrap(client, Reporter(self._policy, Scope(self._connection)))

    def close(self) -> None:
        """Withdraw waiting writes, end the open sessions, briefly wait for the hub, and free the threads.

        This also happens when the program exits.
        """
        if connection := self._connections.pop(os.getpid(), None):
            connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connection(self) -> Connection:
        """This process's connection, made on first use: threads and connections don't survive a fork."""
        pid = os.getpid()
        if pid not in self._connections:
            connection = Connection(Api(self._url, self._key, self._tls))
            if self._connections.setdefault(pid, connection) is connection:
                connection.start()
                weakref.finalize(self, connection.release).atexit = False
        return self._connections[pid]


def _key(key: str) -> str:
    if not (key := key.strip()):
        raise ValueError(
            "Pass api_key or set AGENTDOCK_API_KEY. `agentdock-hub keys create PROJECT` makes a key."
        )
    if key.startswith("sk-ant-") or not re.fullmatch(r"[!-~]+", key):
        raise ValueError("api_key isn't a key of the hub. `agentdock-hub keys create PROJECT` makes one.")
    return key


def _url(text: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(text)
        if url.scheme in ("http", "https") and url.host and not (url.userinfo or url.query or url.fragment):
            return url
    raise ValueError("base_url must be like http://localhost:3000, with no password or query.")
