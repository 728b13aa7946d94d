"""The hub as a process of its own."""

import logging
import re
import socket
from collections.abc import Sequence
from ipaddress import ip_address

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware

from .hub import Hub

_HOST = re.compile(r"\*|(\*\.)?[a-z0-9_.-]+|\[[0-9a-f:]+\]")


async def serve(hub: Hub, *, host: str, port: int, allowed_hosts: Sequence[str]) -> None:
    for allowed in allowed_hosts:
        if not _HOST.fullmatch(allowed):
            raise ValueError(f"--allow-host takes a lower-case name with no scheme or port, not {allowed!r}.")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        name = "localhost" if ip_address(address).is_unspecified else f"[{host}]" if ":" in host else host
        # A page elsewhere can point its own name at loopback, which only the Host header gives away.
        checked = allowed_hosts or ip_address(address).is_loopback
        hosts = [name, "localhost", "127.0.0.1", "[::1]", *allowed_hosts] if checked else ["*"]
        config = uvicorn.Config(
            TrustedHostMiddleware(hub, hosts, www_redirect=False),
            log_config=None,
            access_log=False,
            ws="none",
            # Longer than clients keep an idle connection, so that it is they who close it.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=3,
        )
        print(f"The hub is at http://{name}:{port}/", flush=True)
        if token := await hub.reviewers.set_up_token():
            link = f"http://{name}:{port}/#/set-up/{token}"
            print(f"Make the first reviewer's account, within an hour, at {link}", flush=True)
        await _Server(config, hub).serve([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, hub: Hub) -> None:
        super().__init__(config)
        self._hub = hub

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._hub.drain()
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise ValueError(f"Can't listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
