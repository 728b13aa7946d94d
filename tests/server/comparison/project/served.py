import asyncio

from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode

from support import graphs


async def linger(state):
    await asyncio.sleep(600 if state["log"][-2] == "long" else 0)
    return {"log": ["after"]}


async def ask(state):
    return {"messages": [AIMessage("", tool_calls=[{"id": "call", "name": "double", "args": {"number": 2}}])]}


async def double(number: int) -> int:
    """Double a number."""
    return 2 * number


steps, asking, nested = graphs.steps(), graphs.asking(), graphs.nested()
failing, chat = graphs.failing(), graphs.chat("Hello there")
tools = graphs.chain(MessagesState, ask=ask, tools=ToolNode([double])).compile()
slow = graphs.chain(before=graphs.note("before"), linger=linger).compile()
