"""Small things that tests of the runtime share."""

import asyncio

import pytest

from agentdock import AgentDock, ApprovalDecision, ToolContext, tool
from agentdock_models import ScriptedModel

call = ScriptedModel.call


@pytest.fixture
async def dock():
    """Makes agents from a model or a list of scripted replies, and closes them afterwards."""
    agents = []

    def make(model, *tools, **options):
        model = ScriptedModel(model) if isinstance(model, list) or callable(model) else model
        agents.append(AgentDock(model, tools=tools, **options))
        return agents[-1]

    yield make
    for agent in agents:
        await agent.close(0)


class Desk:
    """Tools of a support desk, with a record of what they did."""

    def __init__(self, **refund_options):
        self.effects = []
        self.keys = []
        self.entered = asyncio.Event()
        self.proceed = asyncio.Event()

        @tool
        async def lookup(order_id: str) -> dict:
            """Look up an order."""
            self.effects.append(("lookup", order_id))
            return {"order_id": order_id, "total": 40}

        @tool(**{"requires_approval": True, **refund_options})
        async def refund(order_id: str, amount: float, ctx: ToolContext) -> str:
            """Refund an order."""
            self.effects.append(("refund", order_id, amount))
            self.keys.append(ctx.idempotency_key)
            return f"refunded {amount:g}"

        @tool
        async def slow(ctx: ToolContext) -> str:
            """Wait until the test lets it go on."""
            self.effects.append(("slow",))
            self.keys.append(ctx.idempotency_key)
            self.entered.set()
            await self.proceed.wait()
            return "done at last"

        self.tools = [lookup, refund, slow]


@pytest.fixture
def desk():
    return Desk()


def approve(waiting, approved=True, **fields):
    """The same decision for each request of a waiting result."""
    return [
        ApprovalDecision(approval_id=request.approval_id, approved=approved, **fields)
        for request in waiting.approval_requests
    ]


def codes(result):
    return [error.code for error in result.tool_errors]


def told(body):
    """The tool results in a Chat Completions request."""
    return [message["content"] for message in body["messages"] if message["role"] == "tool"]


async def collect(events):
    return [event async for event in events]


async def until(condition, seconds=20, interval=0.01):
    """Wait until `condition()`, sync or async, gives something true, and return that."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := (await value if asyncio.iscoroutine(value) else value):
                return value
            await asyncio.sleep(interval)


def worker_options(name="support"):
    """Makes an agent continue its own runs. Its context says whom and which tenant it was made for."""
    return {"name": name, "context_for": lambda principal, namespace: (principal, namespace)}


async def ended(agent, run_id, namespace=None):
    """Wait until the run has ended or waits for approval, and return what is known of it."""

    async def info():
        run = await agent.get_run(run_id, session_namespace=namespace)
        return run and run.status not in ("queued", "running", "orphaned") and run

    return await until(info)


async def said(agent, session_id="s", role="user", namespace=None):
    session = await agent.get_session(session_id, session_namespace=namespace)
    return [message.text for message in (session.messages if session else ()) if message.role == role]
