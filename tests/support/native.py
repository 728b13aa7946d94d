"""A host application for the native API, which believes what a request's headers say."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager, suppress

import httpx
from starlette.applications import Starlette
from starlette.routing import Mount

from agentdock_server.native import Caller, agent_api

from .serving import serving


def as_user(name, tenant="acme", approves=None, sees="own"):
    """A user whose name starts with "boss" reviews everyone's runs."""
    approves = approves or ("any" if "boss" in name else "none")
    return {"user": name, "tenant": tenant, "approves": approves, "sees": sees}


def identify(request):
    user, tenant, approves = (request.headers[name] for name in ("user", "tenant", "approves"))
    sees = {"sees": "any"} if request.headers.get("sees") == "any" else {}
    imports = {"imports": request.headers["imports"]} if "imports" in request.headers else {}
    return Caller(
        principal=user, namespace=tenant, context={"user": user}, approves=approves, **sees, **imports
    )


async def context_for(principal, namespace):
    return {"user": principal}


@asynccontextmanager
async def hosted(agent, **options):
    """A client of the mounted API, signed in as ann."""
    api = agent_api(agent, **{"identify": identify, "context_for": context_for, **options})
    async with (
        serving(Starlette(routes=[Mount("/agent", api)])) as url,
        httpx.AsyncClient(base_url=f"{url}/agent", headers=as_user("ann"), timeout=60) as http,
    ):
        yield http


def frames(text):
    """The data of each server-sent event."""
    return [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.startswith("data: ")]


_ENDLESS = """
import asyncio, sys
from agentdock import AgentDock, open_checkpoint
from agentdock_models import ScriptedModel

async def main():
    model = ScriptedModel(["word " * 10_000], delay=0.02)
    agent = AgentDock(model, checkpoint=open_checkpoint(sys.argv[1]), lease_ttl=3)
    ids = {"session_id": "s1", "run_id": "r1", "session_namespace": "acme", "principal": "ann"}
    run = await agent.stream("Refund A17.", **ids)
    print("started", flush=True)
    await run.result()

asyncio.run(main())
"""


@asynccontextmanager
async def doomed_run(database_url):
    """Starts ann's run r1 in another process, and gives a function that kills that process."""
    arguments = (sys.executable, "-c", _ENDLESS, database_url)
    process = await asyncio.create_subprocess_exec(*arguments, stdout=asyncio.subprocess.PIPE)

    def kill():
        with suppress(ProcessLookupError):
            process.kill()

    try:
        assert await process.stdout.readline() == b"started\n"
        yield kill
    finally:
        kill()
        await process.wait()
