"""The only way out of the browser: a SOCKS5 proxy that connects to approved origins alone.

Playwright's routes see neither redirects nor everything that workers send. A proxy sees every connection.
"""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Container
from contextlib import closing, suppress
from urllib.parse import urlsplit

_PORTS = {"http": 80, "https": 443}
_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_LOCAL_HOST = re.compile(r"[^.]+|[\d.]+|.*:.*|.*\.(localhost|local|test|internal|home\.arpa)")
"""An address, or a name that no stranger can register."""
_CONNECT_SECONDS = 5
_TLS_HANDSHAKE = b"\x16"
_CONNECTED, _REFUSED = (b"\x05" + code + b"\x00\x01" + bytes(6) for code in (b"\x00", b"\x02"))


def origin_of(url: str) -> str | None:
    """Such as `https://example.com` or `http://localhost:3000`. A WebSocket has the origin of its server."""
    try:
        parts = urlsplit(url)
        # A browser reads a backslash as a slash, and would go to another host than the one approved.
        if parts.scheme not in _SCHEMES or not parts.hostname or "\\" in parts.netloc:
            return None
        return _origin(_SCHEMES[parts.scheme], parts.hostname.encode("idna").decode(), parts.port)
    except ValueError:
        return None


def _origin(scheme: str, host: str, port: int | None) -> str:
    if ":" in host:
        host = f"[{ipaddress.IPv6Address(host)}]"
    elif not re.fullmatch(r"[a-z0-9._-]+", host):
        raise ValueError(host)
    return f"{scheme}://{host}" + ("" if port in (None, _PORTS[scheme]) else f":{port}")


class Proxy:
    def __init__(self, approved: Container[str], configured: Container[str]) -> None:
        self._configured = configured
        self._approved = approved
        self._server: asyncio.Server | None = None
        self._tunnels: set[asyncio.Task[None]] = set()
        self.last_failure = ""
        """Why the latest connection to an approved origin failed. The browser can't tell."""

    async def open(self) -> str:
        """Start to listen, and give the proxy's URL."""
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        return f"socks5://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for tunnel in self._tunnels:
            tunnel.cancel()
        await asyncio.gather(*self._tunnels, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tunnels.add(tunnel := asyncio.create_task(self._tunnel(reader, writer)))
        tunnel.add_done_callback(self._tunnels.discard)

    async def _tunnel(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, ValueError):
            host, port = await _handshake(reader, writer)
            if not any(_origin(scheme, host, port) in self._approved for scheme in _PORTS):
                writer.write(_REFUSED)
                return
            writer.write(_CONNECTED)
            # SOCKS doesn't name the scheme, but the first byte gives it away.
            first = await reader.readexactly(1)
            origin = _origin("https" if first == _TLS_HANDSHAKE else "http", host, port)
            if origin not in self._approved:
                return
            try:
                if origin in self._configured or _LOCAL_HOST.fullmatch(host):
                    far_reader, far_writer = await asyncio.open_connection(
                        host, port, happy_eyeballs_delay=0.25
                    )
                else:
                    far_reader, far_writer = await _connect_to_public(host, port)
            except OSError as error:
                self.last_failure = f"No connection to {host}:{port}: {error}."
                return
            with closing(far_writer):
                far_writer.write(first)
                await asyncio.gather(_relay(reader, far_writer), _relay(far_reader, writer))


async def _connect_to_public(host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Whoever owns a name can point it at the user's own machine or network, also after it was approved."""
    failure = OSError("it leads to a private address. If that is intended, list it in allowed_origins")
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for address in (str(each[4][0]) for each in found):
        parsed = ipaddress.ip_address(address)
        if (getattr(parsed, "ipv4_mapped", None) or parsed).is_global:
            try:
                return await asyncio.wait_for(asyncio.open_connection(address, port), _CONNECT_SECONDS)
            except OSError as error:
                failure = error
    raise failure


async def _handshake(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> tuple[str, int]:
    _, methods = await reader.readexactly(2)
    await reader.readexactly(methods)
    writer.write(b"\x05\x00")
    *request, length = await reader.readexactly(5)
    if request != [5, 1, 0, 3]:
        raise ValueError("Chromium only ever asks to connect to a name.")
    return (await reader.readexactly(length)).decode(), int.from_bytes(await reader.readexactly(2))


async def _relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
