"""A FastAPI service for two shops. Answers stream, and a refund waits for a supervisor of the same shop.

All state is in PostgreSQL, so run as many replicas as you like. One that gets SIGTERM hands its runs to the
others. It needs DATABASE_URL and OPENAI_API_KEY:

    uvicorn --app-dir examples tenant_service:app
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

import asyncpg
from fastapi import FastAPI, HTTPException, Request
from pydantic import Field

from agentdock import AgentDock, ToolContext, ToolError, close_on_signal, tool
from agentdock_checkpoint_postgres import PostgresCheckpoint
from agentdock_models import AgentDockModel
from agentdock_server.native import Caller, agent_api

# Your own sign-in takes the place of these two.
TOKENS = {
    "acme-clerk-token": ("acme", "clerk"),
    "acme-supervisor-token": ("acme", "supervisor"),
    "globex-supervisor-token": ("globex", "supervisor"),
}
SUPERVISORS = {("acme", "supervisor"), ("globex", "supervisor")}

SCHEMA = """
    SELECT pg_advisory_xact_lock(1);  -- Replicas may start at the same moment.
    CREATE TABLE IF NOT EXISTS orders (shop text, id text, item text, cents int, PRIMARY KEY (shop, id));
    CREATE TABLE IF NOT EXISTS refunds (
        key text PRIMARY KEY, shop text, order_id text, cents int, asked_by text,
        FOREIGN KEY (shop, order_id) REFERENCES orders
    );
    INSERT INTO orders VALUES ('acme', 'A17', 'desk lamp', 4000), ('globex', 'A17', 'kettle', 2500)
        ON CONFLICT DO NOTHING;
"""


@dataclass(frozen=True, kw_only=True)
class Staff:
    """What tools know of whom they act for. The model can neither see nor set it."""

    shop: str
    user: str
    database: asyncpg.Pool


@tool
async def find_order(order_id: str, ctx: ToolContext[Staff]) -> dict[str, object]:
    """Look up an order's item, and its price in cents."""
    query = "SELECT item, cents FROM orders WHERE shop = $1 AND id = $2"
    if order := await ctx.context.database.fetchrow(query, ctx.context.shop, order_id):
        return dict(order)
    raise ToolError(f"There is no order {order_id}.")


@tool(requires_approval=True, idempotent=True)
async def refund(order_id: str, cents: Annotated[int, Field(gt=0)], ctx: ToolContext[Staff]) -> str:
    """Refund part or all of an order."""
    staff = ctx.context
    # After a crash the call comes again with the same key, which makes it safe to repeat.
    await staff.database.execute(
        "INSERT INTO refunds VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        *(ctx.idempotency_key, staff.shop, order_id, cents, staff.user),
    )
    return f"Refunded {cents} cents."


def desk(database: asyncpg.Pool) -> tuple[AgentDock, FastAPI]:
    """The agent and its routes. A shop is a namespace, so no id reaches another shop's sessions."""

    async def context_for(principal: str | None, namespace: str | None) -> Staff:
        if principal is None or namespace is None:
            raise ValueError("Every run of this service has a user and a shop.")
        return Staff(shop=namespace, user=principal, database=database)

    async def identify(request: Request) -> Caller:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token not in TOKENS:
            raise HTTPException(401, "Sign in first.")
        shop, user = TOKENS[token]
        return Caller(
            principal=user,
            namespace=shop,
            context=await context_for(user, shop),
            approves="any" if (shop, user) in SUPERVISORS else "none",
            options={"system_prompt": f"You work at the support desk of {shop}."},
        )

    agent = AgentDock(
        AgentDockModel.openai(os.environ.get("OPENAI_MODEL", "gpt-5.4-mini")),
        tools=[find_order, refund],
        checkpoint=PostgresCheckpoint(pool=database),
        name="desk",
        context_for=context_for,
    )
    return agent, agent_api(agent, identify=identify, context_for=context_for)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=1) as database:
        await database.execute(SCHEMA)
        agent, routes = desk(database)
        app.mount("/agent", routes)
        async with close_on_signal(agent, grace_period=float(os.environ.get("GRACE_PERIOD", "20"))):
            yield


app = FastAPI(lifespan=lifespan)
