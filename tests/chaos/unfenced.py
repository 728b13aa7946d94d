"""An adapter with its fencing taken out, to show that the audit can fail."""

import sqlite3
from contextlib import closing

from agentdock_checkpoint import CheckpointAdapter


class Unfenced(CheckpointAdapter):
    """Mixed into SQLite's. A writer that has lost its lease is never told, and never refused."""

    async def renew(self, leases, ttl):
        await super().renew(leases, ttl)
        return list(leases)

    async def append(self, lease, position, records, **changes):
        while not await super().append(lease, position, records, **changes):
            sql = "UPDATE agentdock_documents SET token = ? WHERE collection = ? AND key = ? RETURNING length"
            with closing(sqlite3.connect(self.path)) as db, db:
                rows = db.execute(sql, (lease.token, lease.collection, lease.key)).fetchall()
            if not rows:
                return False
            ((position,),) = rows
        return True
