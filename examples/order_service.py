"""A shop whose orders wait for the payment provider's webhook, while the customer goes on chatting.

An order survives a restart or a crash, and is charged and shipped once. The model is scripted, so this
needs no key. It keeps its data in the current folder:

    WEBHOOK_SECRET=secret uvicorn --app-dir examples order_service:app
"""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Request
from pydantic import BaseModel

from agentdock import AgentDock, ToolContext, ToolError, close_on_signal, open_checkpoint, tool
from agentdock_models import RecordedRequest, ScriptedModel, ScriptedReply
from agentdock_server.native import Caller, agent_api

TOKENS = {"ann-token": "ann"}  # Your own sign-in takes the place of this.
WEBHOOK_SECRET = os.environ["WEBHOOK_SECRET"]


def record(effect: str) -> None:
    """Stands for a call to the payment provider or the warehouse."""
    with Path("effects.log").open("a") as log:
        print(effect, file=log)


def start_payment(customer: str, item: str, key: str) -> str:
    payment = f"pay_{key[-8:]}"
    record(f"Charged {customer} for {item}: {payment}")
    return payment


# After a wait or a crash, the tool starts again from its first line. Each step happens only once.
@tool(idempotent=True)
async def order(item: str, ctx: ToolContext[str]) -> str:
    """Charge for an item, and ship it once the payment clears."""
    payment = await ctx.step("charge", lambda: start_payment(ctx.context, item, key=ctx.idempotency_key))
    if await ctx.wait_for(f"payment:{payment}", timeout=timedelta(days=3)) != "paid":
        raise ToolError("The payment failed, so nothing was shipped.")
    await ctx.step("ship", lambda: record(f"Shipped {item} to {ctx.context}"))
    return f"The {item} has shipped."


def script(request: RecordedRequest) -> ScriptedReply:
    """Stands for a model, such as `AgentDockModel.openai("gpt-5.4-mini")`."""
    last = request.messages[-1]
    if last.role == "system":  # The result of an order that was waiting
        return last.text.partition("\n")[2]
    if last.role == "tool":
        return "I'll tell you when your payment has cleared."
    if last.text.startswith("Order a "):
        return ScriptedModel.call("order", {"item": last.text.removeprefix("Order a ").rstrip(".")})
    return "We are open until six."


agent = AgentDock(
    ScriptedModel(script),
    tools=[order],
    checkpoint=open_checkpoint("sqlite:///orders.sqlite"),
    name="shop",
    context_for=lambda principal, namespace: principal,
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with close_on_signal(agent, grace_period=20):
        yield


async def identify(request: Request) -> Caller:
    customer = TOKENS.get(request.headers.get("authorization", "").removeprefix("Bearer "))
    if customer is None:
        raise HTTPException(401, "Sign in first.")
    return Caller(principal=customer, namespace=None, context=customer)


class Payment(BaseModel):
    id: str
    status: str


app = FastAPI(lifespan=lifespan)
app.mount("/agent", agent_api(agent, identify=identify))


@app.post("/webhooks/payment", status_code=204)
async def payment_settled(payment: Payment, webhook_secret: Annotated[str, Header()] = "") -> None:
    """The provider may call this early, late or twice. The customer can't, as they lack the secret."""
    if not hmac.compare_digest(webhook_secret.encode(), WEBHOOK_SECRET.encode()):
        raise HTTPException(401, "Wrong secret.")
    await agent.signal(f"payment:{payment.id}", payment.status)
