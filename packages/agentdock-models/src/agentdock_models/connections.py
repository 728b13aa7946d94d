"""The connections of each event loop, which all its models share.

A server may make a model for each run and never close it, so no model owns a connection. Nothing of a
tenant's is kept here: each request brings its own headers, proxy and certificates, and cookies are dropped.
"""

import asyncio
import atexit
from collections.abc import AsyncGenerator
from contextlib import suppress
from weakref import WeakSet

import aiohttp


class Pool:
    """One loop's HTTP session. It ends with the loop, or when its last living user is closed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=15),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._loop = loop
        self._users: WeakSet[object] = WeakSet()
        self._calls = 0
        self._lifetime = self._live()

    @classmethod
    async def acquire(cls, user: object) -> "Pool":
        """This loop's pool, for one call. `release` must follow."""
        loop = asyncio.get_running_loop()
        if (pool := _pools.get(loop)) is None:
            for ended in [other for other in list(_pools) if other.is_closed()]:
                _abandon(ended)
            pool = _pools[loop] = cls(loop)
            await anext(pool._lifetime)
        pool._users.add(user)
        pool._calls += 1
        return pool

    async def release(self) -> None:
        """End one call."""
        self._calls -= 1
        await self._close_if_unused()

    @staticmethod
    async def leave(user: object) -> None:
        """Close this loop's connections unless another model uses them. Calls in flight go on."""
        if pool := _pools.get(asyncio.get_running_loop()):
            pool._users.discard(user)
            await pool._close_if_unused()

    async def _close_if_unused(self) -> None:
        if not (self._calls or self._users):
            await self._lifetime.aclose()

    async def _live(self) -> AsyncGenerator[None, None]:
        """asyncio closes a started generator when its loop ends, and so the session too."""
        try:
            yield
        finally:
            _pools.pop(self._loop, None)
            await self.session.close()


_pools: dict[asyncio.AbstractEventLoop, Pool] = {}


def _abandon(loop: asyncio.AbstractEventLoop) -> None:
    """Close the session of a loop that was closed by hand, so that aiohttp doesn't warn of it."""
    if pool := _pools.pop(loop, None):
        with suppress(StopIteration):
            pool.session.close().send(None)  # With its loop closed, it has nothing to wait for.


@atexit.register
def _close_all() -> None:
    for loop, pool in list(_pools.items()):
        if loop.is_closed():
            _abandon(loop)
        elif not loop.is_running():
            loop.run_until_complete(pool._lifetime.aclose())
