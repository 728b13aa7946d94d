"""Sync tools on Django: `django_shop.py URL pool|persistent`. Prints how each round of calls went."""

import asyncio
import json
import sys
import threading
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.db import connection

from agentdock import AgentDock, tool
from agentdock_checkpoint.coordination import calling
from agentdock_models import ScriptedModel

URL, MODE = urlsplit(sys.argv[1]), sys.argv[2]
AT_ONCE = 12
together = threading.Barrier(AT_ONCE)
opened = []


def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        opened.append(connection.connection)
        return cursor.fetchone()[0]


@tool
def without_database() -> int:
    return 1


@tool
def count(wait: bool = False, sql: str = "SELECT 1") -> int:
    if wait:
        together.wait(60)
    return query(sql)


def in_pool():
    return connection.pool.get_stats()["pool_available"] if connection.pool else 0


async def succeeded(*turns):
    async with AgentDock(ScriptedModel([*turns, "Done."]), tools=[count, without_database]) as agent:
        result = await agent.run("Go.", session_id="s", max_concurrent_tools=AT_ONCE)
    return sum(each.output for each in result.tool_results)


async def idle_threads_end():
    for thread in threading.enumerate():
        if thread.name == "agentdock-call":
            await asyncio.to_thread(thread.join, 60)


async def main():
    call, report = ScriptedModel.call, {}
    calling._IDLE_SECONDS = 0.5
    report["before setup"] = await succeeded(call("without_database"))
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": URL.path[1:],
        "USER": URL.username,
        "PASSWORD": URL.password,
        "HOST": URL.hostname,
        "PORT": URL.port,
        **({"OPTIONS": {"pool": {"timeout": 10}}} if MODE == "pool" else {"CONN_MAX_AGE": None}),
    }
    settings.configure(DATABASES={"default": database})
    django.setup()
    report["in turn"] = await succeeded(*[call("count") for _ in range(6)])
    report["at once"] = await succeeded([call("count", {"wait": True}) for _ in range(AT_ONCE)])
    await succeeded([call("count", {"wait": True, "sql": "SELECT 1/0"}) for _ in range(AT_ONCE)])
    await idle_threads_end()
    report["left open"] = max(0, sum(not each.closed for each in set(opened)) - in_pool())
    report["after idling"] = await succeeded([call("count", {"wait": True}) for _ in range(AT_ONCE)])
    print(json.dumps(report))


asyncio.run(main())
