"""A plain LangGraph graph, which imports nothing of Agentdock. A large expense waits for a manager."""

from typing import Literal, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

LIMIT = 100


class Expense(TypedDict, total=False):
    amount: float
    approved: bool
    outcome: str


def route(state: Expense) -> Literal["ask_manager", "settle"]:
    return "ask_manager" if state["amount"] > LIMIT else "settle"


def ask_manager(state: Expense) -> Expense:
    return {"approved": interrupt(f"Pay {state['amount']}?") is True}


def settle(state: Expense) -> Expense:
    paid = state["amount"] <= LIMIT or state["approved"]
    return {"outcome": f"Paid {state['amount']}." if paid else "Declined."}


graph = (
    StateGraph(Expense)
    .add_node(ask_manager)
    .add_node(settle)
    .add_conditional_edges(START, route)
    .add_edge("ask_manager", "settle")
    .compile()
)
