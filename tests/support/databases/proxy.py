"""A TCP proxy in front of a test database, which holds back one request or loses its reply."""

import asyncio
from contextlib import closing, suppress
from urllib.parse import urlsplit

from agentdock_checkpoint import open_checkpoint

from .servers import HOST


class Trap:
    """Set by `Proxy.trap`. The caught request waits for one of the three verdicts."""

    def __init__(self, marker, skip):
        self.marker, self.skip = marker, skip
        self.sprung = asyncio.get_running_loop().create_future()
        self.verdict = asyncio.get_running_loop().create_future()

    async def catches(self, task):
        """Whether `task` ran into the trap, and didn't finish first."""
        await asyncio.wait([self.sprung, task], return_when=asyncio.FIRST_COMPLETED)
        self.skip = -1
        return self.sprung.done()

    def deliver(self):
        self.verdict.set_result("deliver")

    def lose_request(self):
        self.verdict.set_result("lose request")

    def lose_reply(self):
        self.verdict.set_result("lose reply")


class Proxy:
    """`async with Proxy(database) as proxy`. It serves one host, so no cluster or replica set."""

    def __init__(self, database):
        self._target = urlsplit(database.url)
        self._trap = None
        self._links = set()
        self._adapters = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, HOST, 0)
        user, at, _ = self._target.netloc.rpartition("@")
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._target._replace(netloc=f"{user}{at}{HOST}:{port}").geturl()
        return self

    async def __aexit__(self, *_):
        for adapter in self._adapters:
            await adapter.close()
        self._server.close()
        await self.drop_connections()

    def open(self, **options):
        self._adapters.append(open_checkpoint(self.url, **options))
        return self._adapters[-1]

    def point_at(self, url):
        """Send new connections to another server and leave the open ones, as a change of DNS does."""
        self._target = urlsplit(url)

    def trap(self, marker, skip=0):
        """Catch the request that contains `marker`, after letting `skip` such requests through."""
        self._trap = Trap(marker.encode(), skip)
        return self._trap

    async def drop_connections(self):
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)

    def _accept(self, reader, writer):
        link = asyncio.create_task(self._link(reader, writer))
        self._links.add(link)
        link.add_done_callback(self._links.discard)

    async def _link(self, from_client, to_client):
        verdict = None

        async def requests():
            nonlocal verdict
            while data := await from_client.read(1 << 20):
                if (trap := self._trap) and trap.marker in data:
                    trap.skip -= 1
                    if trap.skip == -1:
                        trap.sprung.set_result(None)
                        verdict = await asyncio.shield(trap.verdict)
                if verdict == "lose request":
                    return
                to_server.write(data)

        async def replies():
            while (data := await from_server.read(1 << 20)) and verdict != "lose reply":
                to_client.write(data)

        with closing(to_client), suppress(OSError):
            from_server, to_server = await asyncio.open_connection(self._target.hostname, self._target.port)
            pumps = [asyncio.create_task(requests()), asyncio.create_task(replies())]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                to_server.close()
                for pump in pumps:
                    pump.cancel()
                await asyncio.gather(*pumps, return_exceptions=True)
