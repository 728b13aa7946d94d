"""A support desk: streamed text, an order look-up, and a refund that waits for approval.

Run it with `make demo`. It uses the first of these that the environment names, or else a scripted model:

    OPENAI_API_KEY                OPENAI_MODEL is optional
    OPENROUTER_API_KEY            OPENROUTER_MODEL is optional
    OLLAMA_HOST or OLLAMA_MODEL

Press Ctrl-C at the question and run it again: the refund still waits, in SQLite.
"""

import asyncio
import json
import logging
import os
import re
import sys
from secrets import token_hex
from typing import Annotated

from pydantic import Field

from agentdock import (
    AgentDock,
    AgentDockError,
    ApprovalDecision,
    ApprovalRequest,
    RunHandle,
    RunResult,
    ToolCall,
    ToolError,
    tool,
)
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_contracts import RunInfo
from agentdock_models import AgentDockModel, RecordedRequest, ScriptedModel, ScriptedReply

DATABASE = "data/support_desk.sqlite"
CONTEXT = {"role": "support"}
LOOK_UP, REFUND = "Look up order A17.", "Refund 25 dollars on order A17."
ORDERS = {"A17": ("desk lamp", 40.0)}


@tool
def lookup_order(order_id: str) -> dict[str, object]:
    """Look up an order."""
    item, paid = order(order_id)
    return {"order_id": order_id, "item": item, "paid": paid}


@tool(requires_approval=True, authorize=lambda call, context: context["role"] == "support")
def refund(order_id: str, amount: Annotated[float, Field(gt=0)]) -> dict[str, object]:
    """Refund an amount of dollars on an order."""
    _, paid = order(order_id)
    if amount > paid:
        raise ToolError(f"Only {paid:g} dollars were paid.")
    # A real desk calls its payment provider here, with the `idempotency_key` of a `ToolContext`.
    return {"order_id": order_id, "refunded": amount}


def order(order_id: str) -> tuple[str, float]:
    if order_id not in ORDERS:
        raise ToolError("There is no such order.")
    return ORDERS[order_id]


def open_desk(model: AgentDockModel) -> AgentDock:
    """Each step opens its own agent, as separate requests to a backend might. SQLite alone connects them."""
    return AgentDock(
        model,
        tools=[lookup_order, refund],
        checkpoint=SqliteCheckpoint(path=DATABASE),
        defaults={"system_prompt": "You work at a support desk. Use your tools.", "max_steps": 6},
    )


async def start(model: AgentDockModel, session_id: str, prompt: str) -> RunResult:
    show(f"\nCustomer: {prompt}\n")
    async with open_desk(model) as agent:
        return await watch(await agent.stream(prompt, CONTEXT, session_id=session_id))


async def resume(
    model: AgentDockModel, run: RunResult | RunInfo, decisions: list[ApprovalDecision]
) -> RunResult:
    async with open_desk(model) as agent:
        return await watch(
            await agent.resume_stream(run.run_id, decisions, CONTEXT, session_id=run.session_id)
        )


async def inbox(model: AgentDockModel) -> list[RunInfo]:
    async with open_desk(model) as agent:
        return (await agent.list_runs(status="waiting_for_approval")).items


async def watch(handle: RunHandle) -> RunResult:
    speaking = False
    async for event in handle:
        if event.type == "message.part.delta" and event.part.type == "text":
            show(event.part.text if speaking else f"Agent: {event.part.text}")
            speaking = True
        elif event.type == "message.completed" and speaking:
            show("\n")
            speaking = False
        elif event.type == "tool.called":
            show(f"  call    {describe(event.tool_call)}\n")
        elif event.type == "tool.completed":
            show(f"  result  {json.dumps(event.result.output)}\n")
        elif event.type == "tool.failed":
            show(f"  failed  {event.error.code}: {event.error.message}\n")
    return await handle.result()


def decide(request: ApprovalRequest) -> ApprovalDecision:
    if request.warning:
        show(f"{request.warning}\n")
    show(f"Approve {describe(request.tool_call)}? [y/N] ")
    if not sys.stdin.isatty():
        show("\nThere is no terminal to ask at, so the demo approves it.\n")
        return ApprovalDecision(approval_id=request.approval_id, approved=True, decided_by="demo")
    approved = input().strip().lower() in ("y", "yes")
    return ApprovalDecision(approval_id=request.approval_id, approved=approved, decided_by="terminal")


def finish(model: AgentDockModel, run: RunResult | RunInfo) -> None:
    """Answer a run's requests until it ends."""
    while run.status == "waiting_for_approval":
        run = asyncio.run(resume(model, run, [decide(request) for request in run.approval_requests]))
    if isinstance(run, RunResult) and run.status != "completed":
        raise AgentDockError(run.error or "The run was cancelled.", code=run.error_code)


def describe(call: ToolCall) -> str:
    return f"{call.name} {json.dumps(call.input)}"


def show(text: str) -> None:
    """Print without control characters, by which a model or a tool could rewrite the screen."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "?", text), end="", flush=True)


def choose_model() -> AgentDockModel:
    setting = os.environ.get
    if setting("OPENAI_API_KEY"):
        return AgentDockModel.openai(setting("OPENAI_MODEL") or "gpt-5.4-mini")
    if setting("OPENROUTER_API_KEY"):
        return AgentDockModel.openrouter(setting("OPENROUTER_MODEL") or "openai/gpt-5.4-mini")
    if setting("OLLAMA_HOST") or setting("OLLAMA_MODEL"):
        return AgentDockModel.ollama(setting("OLLAMA_MODEL") or "qwen3")
    return ScriptedModel(script, delay=0.02)


def script(request: RecordedRequest) -> ScriptedReply:
    """Stands in for the model. The tools, the approval and the storage are real either way."""
    last = request.messages[-1].content[-1]
    if last.type != "tool-result":
        if request.messages[-1].text == LOOK_UP:
            return ["Let me find it.", ScriptedModel.call("lookup_order", {"order_id": "A17"})]
        return ["I'll ask for approval.", ScriptedModel.call("refund", {"order_id": "A17", "amount": 25})]
    if last.error_code:
        return "I'm sorry, that didn't go through."
    return "I have refunded 25 dollars." if last.name == "refund" else "It is a desk lamp, for 40 dollars."


def main() -> None:
    model = choose_model()
    if isinstance(model, ScriptedModel):
        show("No real model is in use: the agent's words come from a script.\n")
        show("For a real one, set OPENAI_API_KEY, OPENROUTER_API_KEY or OLLAMA_MODEL.\n")
    else:
        show(f"Model: {model.name} ({model.provider})\n")

    if waiting := asyncio.run(inbox(model)):
        session_id = waiting[0].session_id
        show("\nAn earlier run still waits for approval.\n")
        finish(model, waiting[0])
    else:
        session_id = f"customer-{token_hex(4)}"
        for prompt in (LOOK_UP, REFUND):
            finish(model, asyncio.run(start(model, session_id, prompt)))
    show(f"\nThe session {session_id} is stored in {DATABASE}.\n")


if __name__ == "__main__":
    logging.getLogger("agentdock").setLevel(logging.ERROR)  # A failed run is shown below, not logged too.
    try:
        main()
    except (KeyboardInterrupt, EOFError):
        show("\nStopped. If an approval waits, the next run asks again.\n")
        sys.exit(130)
    except AgentDockError as error:
        show(f"\nFailed ({error.code}): {error}\n")
        sys.exit(1)
