"""An async node that blocks its server's event loop, beside a second server that looks for dead runs."""

import asyncio
import sys
from pathlib import Path

from langgraph_sdk import get_client

from agentdock_server import Settings
from support import graphs
from support.serving import until

TTL = 2
SERVER = f"""
import asyncio, sys
from agentdock_checkpoint import open_checkpoint
from agentdock_langgraph import langgraph_resolver
from agentdock_server import Settings, create_app
from support import graphs, serving

async def charge(state):
    await asyncio.sleep(0.2)
    print("blocking", flush=True)
    return {{"log": [sys.stdin.readline().strip()]}}

async def main():
    served = langgraph_resolver({{"graph": graphs.chain(charge=charge).compile()}})
    settings = Settings(lease_ttl={TTL})
    app = create_app(graphs=served, checkpoint=open_checkpoint(sys.argv[1]), settings=settings)
    async with serving.serving(app) as url:
        print(url, flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_a_node_that_blocks_runs_once_and_is_named_in_the_log(database, serve):
    command, folder = (sys.executable, "-c", SERVER, database.url), Path(graphs.__file__).parents[1]
    process = await asyncio.create_subprocess_exec(*command, stdin=-1, stdout=-1, stderr=-1, cwd=folder)
    try:
        async with get_client(url=(await process.stdout.readline()).decode().strip(), api_key=None) as client:
            thread = (await client.threads.create())["thread_id"]
            run = await client.runs.create(thread, "graph", input={"log": []})
        assert await process.stdout.readline() == b"blocking\n"
        adapter, graph = database.open(), graphs.chain(charge=lambda _: {"log": ["again"]}).compile()
        other = await serve({"graph": graph}, checkpoint=adapter, settings=Settings(sweep_interval=0.1))
        await adapter.store.acquire("clock", "unrenewed", TTL * 1.3)

        async def lapsed():
            return await adapter.store.get("clock", "unrenewed") is None

        await until(lapsed)
        process.stdin.write(b"once\n")
        assert await other.runs.join(thread, run["run_id"]) == {"log": ["once"]}
    finally:
        process.kill()
        _, log = await process.communicate()
    assert b"in charge" in log
