"""Connecting with a URL that was written for libpq, PostgreSQL's own client.

asyncpg knows only some of libpq's options, and sends the rest to the server, which refuses them.
"""

import re
import socket
import ssl
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urlsplit

import asyncpg

from .asyncpg_private import socket_of

_POOL_SIZE = 10
_CONNECT_TIMEOUT = 10

_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}

_SATISFIED = {
    "channel_binding": ("disable", "prefer", "require"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    # Only the primary is ever chosen, so the order in which hosts are tried makes no difference.
    "load_balance_hosts": ("disable", "random"),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "require_auth": (),
    "requirepeer": (),
    "requiressl": ("0", "1"),
    "ssl": ("true",),
    "sslcertmode": ("allow",),
    "sslcompression": ("0", "1"),
    "sslcrldir": (),
    "sslsni": ("1",),
}
"""Options that asyncpg doesn't know, with the values that a connection meets. Any other is refused."""


class Connector:
    """Makes connections from a URL. It refuses an option that it can't honour, and ignores no safeguard."""

    def __init__(self, url: str) -> None:
        place, _, query = url.partition("?")
        self._options = dict(option.split("=", 1) for option in query.split("&") if option)
        self._arguments: dict[str, Any] = {
            # As in libpq, zero is no limit. The store's own limit still applies.
            "timeout": self._take_number("connect_timeout", _CONNECT_TIMEOUT) or None,
            # A standby is passed over even for reads, which it would answer from the past.
            "target_session_attrs": "read-write",
        }
        self._socket_options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, self._take_number("keepalives", 1))]
        for name, constant in _TCP_OPTIONS.items():
            if (value := self._take_number(name, 0)) and hasattr(socket, constant):
                self._socket_options.append((socket.IPPROTO_TCP, getattr(socket, constant), value))
        if name := self._options.pop("fallback_application_name", ""):
            self._options.setdefault("application_name", name)
        # asyncpg decodes the text itself, and always asks for UTF-8.
        self._options.pop("client_encoding", None)
        self._settle_security()
        self._settle_address(place)
        self._url = f"{place}?{'&'.join(map('='.join, self._options.items()))}"

    async def connect(self, *_: object, **options: Any) -> "asyncpg.Connection[asyncpg.Record]":
        """It takes the arguments that a pool gives."""
        if self._trusts_system:
            options["ssl"] = self._system_context
        try:
            connection: asyncpg.Connection[asyncpg.Record] = await asyncpg.connect(
                self._url, **self._arguments, **options
            )
        except ssl.SSLCertVerificationError as error:
            if not self._wants_binding:
                raise
            raise ssl.SSLCertVerificationError(
                error.errno,
                f"{error}. For channel_binding=require the server's certificate must be valid for its name. "
                "Give the certificate of its authority as sslrootcert.",
            ) from error
        if (link := socket_of(connection)).family in (socket.AF_INET, socket.AF_INET6):
            for option in self._socket_options:
                link.setsockopt(*option)
        return connection

    async def is_direct(self) -> bool:
        """A pooler shows itself by announcing a process id of its own."""
        probe = await self.connect(statement_cache_size=0)
        try:
            return bool(await probe.fetchval("SELECT pg_backend_pid()") == probe.get_server_pid())
        finally:
            probe.terminate()

    async def create_pool(self, *, direct: bool) -> "asyncpg.Pool[asyncpg.Record]":
        # A prepared statement saves a round trip and a plan, but a pooler may run the next transaction on
        # another server connection.
        return await asyncpg.create_pool(
            connect=self.connect,
            min_size=0,
            max_size=_POOL_SIZE,
            statement_cache_size=100 if direct else 0,
            reset=_leave_as_is,
        )

    def _take_number(self, name: str, default: int) -> int:
        value = self._options.pop(name, "") or str(default)
        if not re.fullmatch(r"-?[0-9]{1,9}", value):
            raise ValueError(f"The URL's option {name} must be a whole number.")
        return max(int(value), 0)

    def _settle_security(self) -> None:
        options = self._options
        given = {name: value for name in _SATISFIED if (value := options.pop(name, ""))}
        for name, value in given.items():
            if value not in _SATISFIED[name]:
                others = f", or set it to {' or '.join(_SATISFIED[name])}" if _SATISFIED[name] else ""
                raise ValueError(
                    f"The asyncpg driver can't honour the URL's option {name}. Remove it{others}."
                )
        if "ssl" in given or given.get("requiressl") == "1":
            options.setdefault("sslmode", "require")
        # Channel binding proves that nobody stands between client and server. asyncpg doesn't have it, so
        # the server's certificate has to prove that.
        self._wants_binding = given.get("channel_binding") == "require"
        self._trusts_system = (options.get("sslrootcert") or self._wants_binding) in ("system", True)
        if self._wants_binding or self._trusts_system:
            options["sslmode"] = "verify-full"

    def _settle_address(self, place: str) -> None:
        if addresses := unquote(self._options.pop("hostaddr", "")):
            if self._options.get("sslmode") == "verify-full":
                raise ValueError(
                    "The asyncpg driver can't verify a host's name at a hostaddr. Remove hostaddr."
                )
            self._arguments["host"] = addresses.split(",")
            hosts = urlsplit(place).netloc.rpartition("@")[2]
            self._arguments["port"] = re.findall(r":([0-9]+)(?:,|$)", hosts) or None

    @cached_property
    def _system_context(self) -> ssl.SSLContext:
        """Trusts the system's authorities. asyncpg reads no TLS option of a URL once it has a context."""
        options = {name: unquote(value) for name, value in self._options.items() if value}
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
        context.set_alpn_protocols(["postgresql"])
        if "sslcert" in options:
            context.load_cert_chain(options["sslcert"], options.get("sslkey"), options.get("sslpassword", ""))
        if "sslcrl" in options:
            context.load_verify_locations(options["sslcrl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        for end, attribute in (("min", "minimum_version"), ("max", "maximum_version")):
            if version := options.get(f"ssl_{end}_protocol_version"):
                setattr(context, attribute, ssl.TLSVersion[version.replace(".", "_")])
        return context


async def _leave_as_is(connection: object) -> None:
    """No statement here changes a session's state, so the pool's reset would be a wasted round trip."""
