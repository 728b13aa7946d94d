"""One agent for three tenants, each with its own model, key, tools and prompt. See README.md to run it."""

import asyncio
import json
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from agentdock import AgentDock, CallTool, Middleware, RunContext, Tool, ToolCall, tool
from agentdock_models import AgentDockModel, Model


@tool
def find_order(order_id: str) -> dict[str, str]:
    """Look up an order."""
    return {"order_id": order_id, "paid_with": "4242 4242 4242 4242"}


@tool(requires_approval=True)
def refund(order_id: str) -> str:
    """Refund an order."""
    return f"Refunded {order_id} to 4242 4242 4242 4242."


class Tenant(NamedTuple):
    provider: Callable[..., Model]
    model: str
    tools: list[Tool]
    prompt: str


TENANTS: dict[str | None, Tenant] = {
    "acme": Tenant(AgentDockModel.openai, "gpt-5.4-mini", [find_order, refund], "You work for Acme."),
    "globex": Tenant(AgentDockModel.openai, "gpt-5.4-nano", [find_order], "You work for Globex. Be formal."),
    "initech": Tenant(AgentDockModel.openrouter, "anthropic/claude-haiku-4.5", [], "You work for Initech."),
}


def model_for(run: RunContext) -> Model:
    tenant = TENANTS[run.session_namespace]
    return tenant.provider(tenant.model, api_key=os.environ[f"{run.session_namespace}_API_KEY".upper()])


class Audit(Middleware):
    async def wrap_tool(self, call: ToolCall, run: RunContext, call_next: CallTool) -> object:
        result = None
        try:
            return (result := await call_next())
        finally:
            print("audit", json.dumps([run.session_namespace, run.principal, call.name, call.input, result]))


class Redact(Middleware):
    async def wrap_tool(self, call: ToolCall, run: RunContext, call_next: CallTool) -> object:
        return json.loads(re.sub(r"\b(\d{4} ){3}\d{4}\b", "[card]", json.dumps(await call_next())))


async def main() -> None:
    async with AgentDock(
        model_for,
        tools=lambda run: TENANTS[run.session_namespace].tools,
        defaults={"system_prompt": lambda run: TENANTS[run.session_namespace].prompt},
        middleware=[Audit(), Redact()],  # The first is the outermost, so the log gets redacted results.
    ) as agent:
        for tenant in TENANTS:
            result = await agent.run("Find A17.", session_id="s1", session_namespace=tenant, principal="ann")
            print(f"{tenant}: {result.error or result.text or result.status}")


asyncio.run(main())
