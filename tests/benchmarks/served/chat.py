"""The graph that each server runs: one node prepares a reply, and the next streams it as 21 tokens."""

import asyncio

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph


class Parrot(BaseChatModel):
    """Says its prompt back, word by word, with no delay. Like a real model, it lets other tasks run."""

    _llm_type = property(lambda _: "parrot")

    def _generate(self, *_, **__):
        raise NotImplementedError("It only streams.")

    async def _astream(self, messages, *_, **__):
        for word in messages[-1].text.split():
            await asyncio.sleep(0)
            yield ChatGenerationChunk(message=AIMessageChunk(f"{word} "))


class State(MessagesState):
    draft: str


async def prepare(state):
    return {"draft": state["messages"][-1].text + " word" * 20}


async def answer(state):
    return {"messages": [await model.ainvoke(state["draft"], stream=True)]}


model = Parrot()
graph = StateGraph(State).add_sequence([prepare, answer]).add_edge(START, "prepare").compile()
