"""Records what the installed version stores. In `tests/`, with the release installed: `python -m stored`.

Arguments name the recordings to make; by default, all. One that exists is left as it is.
"""

import asyncio
import sys
from functools import partial
from importlib.metadata import version

from support import dumps, recordings
from support.databases import DURABLE, Places

from .recorders import hub, saver, server, sessions, toolkit

RECORDERS = {
    "sessions": sessions.record,
    "saver": saver.record,
    "server": partial(server.record, user=None),
    "server-with-auth": partial(server.record, user="ann"),
    "hub": hub.record,
    "toolkit": toolkit.record,
}


async def record(name, kind, database, path):
    facts, local = await RECORDERS[name](database)
    for adapter in database.adapters:
        await adapter.close()
    recordings.write(path, await dumps.dump(kind, database), facts, local)


if __name__ == "__main__":
    with Places() as places:
        for name in sys.argv[1:] or RECORDERS:
            for kind in DURABLE:
                path = recordings.FOLDER / version("agentdock") / f"{name}.{kind}.json.xz"
                if not path.exists():
                    asyncio.run(record(name, kind, places.create(kind), path))
                    print(path.name, path.stat().st_size)
