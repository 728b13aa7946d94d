"""Counting and sorting 20,000 threads over HTTP, with no auth and as their owner under the default auth.

    cd tests && ../.venv/bin/python -m benchmarks.threads [DATABASE_URL]

The default is a new SQLite file. Any other database must be empty, and keeps the threads.
"""

import asyncio
import statistics
import sys
import time
from datetime import UTC, datetime, timedelta
from tempfile import TemporaryDirectory
from uuid import uuid4

import httpx
from langgraph_sdk import Auth

from agentdock_checkpoint import open_checkpoint
from agentdock_server import create_app
from agentdock_server.threads import Thread
from support.serving import serving

THREADS, ROUNDS = 20_000, 21
SORTS = ("created_at", "updated_at", "state_updated_at", "status", "thread_id")
REQUESTS = [("count", {}), ("count", {"status": "idle"}), *(("search", {"sort_by": by}) for by in SORTS)]

auth = Auth()


@auth.authenticate
async def authenticate():
    return "ann"


def thread(number):
    at = datetime.now(UTC) - timedelta(seconds=number)
    return Thread(thread_id=str(uuid4()), owner="ann", created_at=at, updated_at=at, state_updated_at=at)


async def measure(http, route, body):
    began = time.perf_counter()
    answer = (await http.post(f"/threads/{route}", json=body)).raise_for_status().json()
    assert answer == THREADS if route == "count" else len(answer) == 10
    return (time.perf_counter() - began) * 1000


async def main(database):
    async with create_app(graphs={}, checkpoint=open_checkpoint(database)).state.server as server:
        for start in range(0, THREADS, 500):
            await asyncio.gather(*(server.threads.save(thread(n)) for n in range(start, start + 500)))
    print(f"| Caller | Request | Median of {ROUNDS}, ms |\n|---|---|--:|")
    for caller, given in (("No auth", None), ("The owner", auth)):
        app = create_app(graphs={}, checkpoint=open_checkpoint(database), auth=given)
        async with serving(app) as url, httpx.AsyncClient(base_url=url, trust_env=False) as http:
            for route, body in REQUESTS:
                times = [await measure(http, route, body) for _ in range(ROUNDS)]
                print(f"| {caller} | {route} {body} | {statistics.median(times):.1f} |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/threads.sqlite"))
