"""The FastAPI services and the service that reads their streams, as processes."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from secrets import token_hex

import asyncpg
import httpx
import pytest

from support.agents import until
from support.databases import Server
from support.provider import HANG, Call

EXAMPLES = Path(__file__).parents[2] / "examples"
CLERK, SUPERVISOR, OUTSIDER = (
    {"authorization": f"Bearer {name}-token"}
    for name in ("acme-clerk", "acme-supervisor", "globex-supervisor")
)
LINES = {"accept": "application/x-ndjson"}
REFUND = Call("refund", {"order_id": "A17", "cents": 1500})
# As in a container, the program is process 1, which the kernel spares any signal that it has no handler for.
CONTAINER = ("unshare", "--map-root-user", "--pid", "--kill-child")


class Example(Server):
    program = "env"

    def __init__(self, *command, within=(), **environment):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [
            *(f"{name}={value}" for name, value in environment.items()),
            *within,
            sys.executable,
            *command,
        ]

    def _arguments(self):
        return [*self._command, self.port]


@pytest.fixture
async def shop_database(postgres):
    """The URL of an empty database, since the example uses the default schemas."""
    name = f"shop_{token_hex(4)}"
    admin = await asyncpg.connect(postgres.server_url)
    await admin.execute(f"CREATE DATABASE {name}")
    yield str(httpx.URL(postgres.server_url).copy_with(path=f"/{name}"))
    await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
    await admin.close()


def served(module, **options):
    return Example("-m", "uvicorn", "--app-dir", EXAMPLES, f"{module}:app", "--port", **options)


@pytest.fixture
def desk(shop_database, provider):
    service = served("tenant_service", DATABASE_URL=shop_database, **provider.env)
    with service, httpx.Client(base_url=f"{service.url}/agent", timeout=60) as service.http:
        yield service


def prompt(text, run_id):
    return {"sessionId": "s1", "runId": run_id, "prompt": text}


def approval(http):
    (run,) = http.get("/approvals", headers=SUPERVISOR).json()["items"]
    return {"decisions": [{"approvalId": run["approvalRequests"][0]["approvalId"], "approved": True}]}


async def test_shops_stay_apart_and_a_refund_waits_for_their_supervisor_across_a_crash(
    desk, provider, shop_database
):
    http = desk.http
    assert http.post("/runs", json=prompt("Hello", "r0")).status_code == 401
    for caller, item in [(CLERK, "desk lamp"), (OUTSIDER, "kettle")]:
        provider.queue(Call("find_order", {"order_id": "A17"}), "Found it.")
        result = http.post("/runs", json=prompt("What is A17?", "r1"), headers=caller).json()
        assert result["toolResults"][0]["output"]["item"] == item

    provider.queue(["One moment.", HANG, REFUND], "It is refunded.")
    kinds = []
    with http.stream(
        "POST", "/runs/stream", json=prompt("Refund 15.", "r2"), headers=CLERK | LINES
    ) as stream:
        for line in filter(None, stream.iter_lines()):
            kinds.append(json.loads(line)["type"])
            if kinds[-1] == "message.part.delta":
                provider.release()
    assert kinds[-1] == "interrupt.required"

    desk.kill()
    desk.start()
    decisions = approval(http)
    assert http.get("/approvals", headers=OUTSIDER).json()["items"] == []
    assert http.post("/runs/r2/resume", json=decisions, headers=OUTSIDER).status_code == 404
    assert http.post("/runs/r2/resume", json=decisions, headers=CLERK).status_code == 403
    for _ in range(2):
        assert (
            http.post("/runs/r2/resume", json=decisions, headers=SUPERVISOR).json()["status"] == "completed"
        )

    database = await asyncpg.connect(shop_database)
    refunds = await database.fetch("SELECT shop, order_id, cents, asked_by FROM refunds")
    await database.close()
    assert [tuple(row) for row in refunds] == [("acme", "A17", 1500, "clerk")]


def test_a_service_with_only_the_contracts_reduces_a_run(desk, provider, tmp_path):
    needs = "agentdock_contracts pydantic pydantic_core annotated_types typing_extensions typing_inspection"
    for spec in map(find_spec, needs.split()):
        source = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        (tmp_path / source.name).symlink_to(source)
    provider.queue(["One moment.", REFUND], "It is refunded.")
    desk.http.post("/runs", json=prompt("Refund 15.", "run 1"), headers=CLERK)

    # With -S, the process sees no installed package but those above.
    with Example("-S", EXAMPLES / "status_service.py", f"{desk.url}/agent", PYTHONPATH=tmp_path) as service:
        url = f"{service.url}/run 1"
        waiting = httpx.get(url, headers=CLERK).json()
        desk.http.post("/runs/run 1/resume", json=approval(desk.http), headers=SUPERVISOR)
        ended = httpx.get(url, headers=CLERK).json()
        refusals = [httpx.get(url, headers=headers).status_code for headers in ({}, OUTSIDER)]
        desk.kill()
        refusals.append(httpx.get(url, headers=CLERK).status_code)

    assert waiting == {
        "status": "waiting_for_approval",
        "text": ["One moment."],
        "called": ["refund"],
        "waitingFor": ["refund"],
        "tokens": 15,
    }
    text = ["One moment.", "It is refunded."]
    assert ended == {
        "status": "completed",
        "text": text,
        "called": ["refund"],
        "waitingFor": [],
        "tokens": 30,
    }
    assert refusals == [401, 404, 502]


@pytest.fixture(params=["plain", "process-1"])
def leaving(request, shop_database, provider):
    """A second replica of the desk, and the id of its uvicorn process."""
    within = CONTAINER if request.param == "process-1" else ()
    if within and subprocess.run(["env", *within, "true"], check=False).returncode:
        pytest.skip("This machine allows no process namespace.")
    settings = {"DATABASE_URL": shop_database, "GRACE_PERIOD": 0.5, **provider.env}
    with served("tenant_service", within=within, **settings) as service:
        pid = service.process.pid
        yield service, int(Path(f"/proc/{pid}/task/{pid}/children").read_text()) if within else pid


async def test_sigterm_ends_open_requests_and_their_runs_finish_on_another_replica(desk, leaving, provider):
    service, pid = leaving
    # These replies never end, so only a hand-over lets the process exit.
    provider.queue(["One moment.", HANG], ["One moment.", HANG], "Done.", "Done.")
    posted, streamed = prompt("Hello", "r1"), prompt("Hello", "r2") | {"sessionId": "s2"}
    async with httpx.AsyncClient(base_url=f"{service.url}/agent", headers=CLERK, timeout=30) as http:
        waiting = asyncio.create_task(http.post("/runs", json=posted))
        async with http.stream("POST", "/runs/stream", json=streamed, headers=LINES) as stream:
            await until(lambda: len(provider.requests) == 2)
            os.kill(pid, signal.SIGTERM)
            lines = [json.loads(line) async for line in stream.aiter_lines() if line]
        refusal = await waiting
    assert await asyncio.to_thread(service.process.wait, 30) in (0, -signal.SIGTERM)
    assert refusal.json()["code"] == "run_handed_over"

    assert desk.http.post("/runs", json=posted, headers=CLERK).json()["content"][0]["text"] == "Done."
    position = {"last-event-id": str(max(line.get("logicalSequence", 0) for line in lines))}
    rest = desk.http.get(desk.url + stream.headers["location"], headers=CLERK | LINES | position)
    assert (json.loads(rest.text.splitlines()[-1])["type"], len(provider.requests)) == ("run.completed", 4)


def test_an_order_waits_for_its_webhook_through_a_chat_and_a_crash_and_ships_once():
    ann, secret = {"authorization": "Bearer ann-token"}, {"webhook-secret": "secret"}
    with (
        served("order_service", WEBHOOK_SECRET="secret") as shop,
        httpx.Client(base_url=shop.url, headers=ann, timeout=60) as http,
    ):
        effects = shop.folder / "effects.log"
        for number, text in enumerate(["Order a lamp.", "When do you close?"]):
            assert http.post("/agent/runs", json=prompt(text, f"r{number}")).json()["status"] == "completed"
        paid = {"id": effects.read_text().split()[-1], "status": "paid"}

        shop.kill()
        shop.start()
        assert http.post("/webhooks/payment", json=paid).status_code == 401
        assert len(http.get("/agent/sessions/s1").json()["backgroundCalls"]) == 1

        def is_told():
            assert http.post("/webhooks/payment", json=paid, headers=secret).status_code == 204
            last = http.get("/agent/sessions/s1").json()["messages"][-1]
            return (last["role"], last["content"][0]["text"]) == ("assistant", "The lamp has shipped.")

        asyncio.run(until(is_told))
        assert is_told()
        shop.stop()
        assert effects.read_text().splitlines() == [
            f"Charged ann for lamp: {paid['id']}",
            "Shipped lamp to ann",
        ]
