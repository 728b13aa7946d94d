"""Telling watchers in other processes of a write.

NOTIFY makes commits take turns, so a writer sends one only if someone listens. A listener shows that by
holding a shared advisory lock for what it watches. The lock takes no write, and ends with its connection.
"""

from zlib import crc32

import asyncpg

from agentdock_checkpoint import Watched

_KEY_LOCKS = 1024
"""Keys share this many locks, so that any number of watchers fit in the server's lock table."""


class Notifications:
    """The channel and the locks of one schema."""

    def __init__(self, schema: str) -> None:
        self._space = crc32(f"agentdock {schema}".encode()) >> 1
        self._channel = f"agentdock_{self._space}"
        free = [
            f"pg_try_advisory_lock({lock}) AND pg_advisory_unlock({lock})"
            for lock in (self._lock("$1", "$2"), self._lock("$1", None))
        ]
        self.sending = f"""CASE WHEN {" AND ".join(free)} THEN NULL
            ELSE pg_notify('{self._channel}', $1 || ' ' || $2) END"""
        """SQL that notifies of the document with collection $1 and key $2, if it is watched."""

    async def listen(self, connection: "asyncpg.Connection[asyncpg.Record]", watched: Watched) -> None:
        """Listen until the connection is lost. A lock that several names share is held once for each."""

        def on_notification(_: object, pid: int, channel: str, name: object) -> None:
            watched.wake(*str(name).split(" "))

        await connection.add_listener(self._channel, on_notification)
        sql = f"""SELECT CASE WHEN wanted THEN pg_advisory_lock_shared(space, n) IS NULL
                ELSE pg_advisory_unlock_shared(space, n) END
            FROM unnest($1::text[], $2::text[], $3::bool[]) AS names (collection, key, wanted), LATERAL (
                SELECT {self._lock("collection", None)} WHERE key IS NULL
                UNION ALL SELECT {self._lock("collection", "key")} WHERE key IS NOT NULL
            ) AS locks (space, n)"""
        held: set[tuple[str, str | None]] = set()
        async for names in watched.updates():
            changes = [(*name, name in names) for name in names ^ held]
            await connection.execute(sql, *([each[n] for each in changes] for n in range(3)), timeout=10)
            held = names

    def _lock(self, collection: str, key: str | None) -> str:
        """SQL for the two numbers that name a lock."""
        if key is None:
            return f"{self._space}, hashtext({collection}) | {_KEY_LOCKS}"
        return f"{self._space}, hashtext({collection} || {key}) & {_KEY_LOCKS - 1}"
