"""Hashing passwords, and limiting guesses at them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import scrypt
from secrets import compare_digest, token_hex
from unicodedata import normalize

from agentdock_checkpoint import Store
from agentdock_checkpoint.coordination import in_thread

from ..errors import HubError
from ..records import Record, Records, ref_of

MIN_LENGTH, MAX_LENGTH = 10, 1000
_COST = "32768$8$3"
"""scrypt's N, r and p. A hash takes 32 MiB, and names its own cost, so this can be raised."""
_WINDOW = 15 * 60


class _Failures(Record):
    collection = "hub-failures"
    lifetime = _WINDOW

    count: int = 0


class Passwords:
    def __init__(self, store: Store) -> None:
        self._failures = Records(store, _Failures)
        self._hashing = asyncio.Semaphore(2)

    async def hash(self, password: str) -> str:
        if not MIN_LENGTH <= len(password) <= MAX_LENGTH:
            message = f"A password has {MIN_LENGTH} to {MAX_LENGTH:,} characters."
            raise HubError(422, "invalid_password", message)
        return await self._derive(password, f"{_COST}${token_hex(16)}")

    async def matches(self, password: str, hashed: str | None) -> bool:
        """With no hash it takes as long, so that the time doesn't tell which names exist."""
        hashed = hashed or f"{_COST}$$"
        return compare_digest(await self._derive(password, hashed.rpartition("$")[0]), hashed)

    @asynccontextmanager
    async def attempt(self, name: str, address: str) -> AsyncIterator[None]:
        """Counts as a failure unless the block ends well. Counting first also limits parallel guesses."""
        # The lowest limit is on the pair, so that a stranger elsewhere can't easily lock a reviewer out.
        limits = {
            ref_of("pair", name, address): 10,
            ref_of("address", address): 100,
            ref_of("name", name): 100,
        }
        for key, limit in limits.items():
            await self._count(key, 1, limit)
        yield
        for key, limit in limits.items():
            await self._count(key, -1, limit)

    async def _count(self, key: str, step: int, limit: int) -> None:
        def edit(failures: _Failures) -> _Failures:
            if failures.count + step > limit:
                message = f"Too many failed sign-ins. Try again in {_WINDOW // 60} minutes."
                raise HubError(429, "too_many_attempts", message)
            return _Failures(count=max(failures.count + step, 0))

        await self._failures.update(key, edit, default=_Failures())

    async def _derive(self, password: str, settings: str) -> str:
        n, r, p, salt = settings.split("$")
        secret = normalize("NFKC", password).encode(errors="surrogatepass")
        async with self._hashing:
            digest = await in_thread(
                scrypt, secret, salt=salt.encode(), n=int(n), r=int(r), p=int(p), maxmem=2**30
            )
        return f"{settings}${digest.hex()}"
