"""An agent as one node of a LangGraph workflow: triage, then the agent, then closing the ticket.

    python examples/refund_workflow.py open T1        stops at the refund's approval
    python examples/refund_workflow.py approve T1     refunds, and closes the ticket
    python examples/refund_workflow.py continue T1    goes on after a crash

The payment provider is slow to answer, so there is time to kill the second command after the money has moved.
"""

import argparse
import asyncio
import time
from pathlib import Path
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from agentdock import AgentDock, open_checkpoint, tool
from agentdock.graphs import as_node
from agentdock_models import RecordedRequest, ScriptedModel, ScriptedReply

parser = argparse.ArgumentParser(description="A refund workflow.")
parser.add_argument("action", choices=["open", "approve", "continue"])
parser.add_argument("ticket")
parser.add_argument("--delay", type=float, default=5, help="seconds that the payment provider takes")


@tool(requires_approval=True)
def refund(order_id: str, amount: float) -> str:
    """Refund an amount of dollars on an order."""
    with Path("data/refunds.txt").open("a") as ledger:
        ledger.write(f"{order_id} {amount:g}\n")
    print(f"Refunded {amount:g} dollars on order {order_id}.", flush=True)
    time.sleep(arguments.delay)
    return "Refunded."


def script(request: RecordedRequest) -> ScriptedReply:
    """Stands in for the model. For a real one, use AgentDockModel.openai(...) or the like."""
    last = request.messages[-1].content[-1]
    if last.type != "tool-result":
        return ScriptedModel.call("refund", {"order_id": "A17", "amount": 25})
    if last.error_code == "tool_outcome_unknown":
        return "The refund may have gone through. A colleague will check."
    return "I couldn't refund that." if last.error_code else "Your money is on its way."


def triage(state: MessagesState) -> dict[str, Any]:
    return {"messages": [("assistant", "Order A17 cost 25 dollars, and is within its 30 days.")]}


def close_ticket(state: MessagesState) -> None:
    print(f"Closed: {state['messages'][-1].text}")


async def main() -> None:
    checkpoint = open_checkpoint("sqlite:///data/refund_workflow.sqlite")
    async with AgentDock(ScriptedModel(script), tools=[refund], checkpoint=checkpoint, lease_ttl=2) as agent:
        workflow = (
            StateGraph(MessagesState)
            .add_node(triage)
            .add_node("agent", as_node(agent))
            .add_node(close_ticket)
            .add_edge(START, "triage")
            .add_edge("triage", "agent")
            .add_edge("agent", "close_ticket")
            .compile(checkpointer=checkpoint.saver)
        )
        inputs: dict[str, Any] = {
            "open": {"messages": [("user", "My lamp arrived broken. Please refund order A17.")]},
            "approve": Command(resume=True),
            "continue": None,
        }
        config: RunnableConfig = {"configurable": {"thread_id": arguments.ticket}}
        state = await workflow.ainvoke(inputs[arguments.action], config, durability="sync")
        for interrupt in state.get("__interrupt__", ()):
            for action in interrupt.value["action_requests"]:
                print(f"Waiting for approval: {action['name']} {action['args']}")


if __name__ == "__main__":
    arguments = parser.parse_args()
    asyncio.run(main())
