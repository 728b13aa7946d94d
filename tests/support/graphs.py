"""Small LangGraph graphs for the server's tests. Each but `chat` appends to the list `log`."""

import asyncio
import operator
from collections import defaultdict
from typing import Annotated

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from typing_extensions import TypedDict


class Log(TypedDict):
    log: Annotated[list, operator.add]


def chain(state=Log, /, **nodes):
    """A builder whose nodes run in the order given."""
    return StateGraph(state).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def note(text):
    async def node(state):
        get_stream_writer()({"at": text})
        return {"log": [text]}

    return node


def steps():
    return chain(one=note("one"), two=note("two")).compile()


def asking():
    async def ask(state):
        return {"log": [interrupt("Go on?")]}

    return chain(one=note("one"), ask=ask).compile()


def nested():
    return chain(inner=asking()).compile()


def failing():
    async def fail(state):
        raise ValueError("It broke.")

    return chain(one=note("one"), fail=fail).compile()


def mirror():
    """Logs what the server told the graph."""

    async def look(state, config: RunnableConfig, runtime):
        told = {name: value for name, value in config["configurable"].items() if not name.startswith("__")}
        if user := told.get("langgraph_auth_user"):
            told["langgraph_auth_user"] = dict(user)
        return {"log": [{**told, "context": runtime.context}]}

    return chain(look=look).compile()


def chat(reply="Hello there, world"):
    async def answer(state):
        return {"messages": [await GenericFakeChatModel(messages=iter([reply])).ainvoke(state["messages"])]}

    return chain(MessagesState, answer=answer).compile()


class Gate:
    """A graph that logs `before`, waits until the last word of its input is let through, and logs `after`."""

    def __init__(self):
        self.entered = []
        self._reached, self._open = defaultdict(asyncio.Event), defaultdict(asyncio.Event)
        self.graph = chain(before=note("before"), wait=self._wait).compile()

    async def reached(self, word):
        await asyncio.wait_for(self._reached[word].wait(), 60)

    def open(self, *words):
        for word in words:
            self._open[word].set()

    async def _wait(self, state):
        word = state["log"][-2]
        self.entered.append(word)
        self._reached[word].set()
        await self._open[word].wait()
        return {"log": ["after"]}
