"""Agentdock with its defaults, except that the model sees a large tool result whole, as with the peers."""

from contextlib import asynccontextmanager
from functools import partial

from agentdock import AgentDock, tool
from agentdock_checkpoint import open_checkpoint
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_models import AgentDockModel

from ..script import SYSTEM_PROMPT, check, functions
from . import API_KEY, MODEL, chat_openai


def build(setup, *, gated=False, **options):
    if "checkpoint" not in options:
        opener = open_checkpoint if "://" in setup.database else SqliteCheckpoint
        options["checkpoint"] = opener(setup.database)
    return AgentDock(
        model=_model(setup),
        tools=[tool(requires_approval=gated)(function) for function in functions(setup.tools)],
        defaults={"system_prompt": SYSTEM_PROMPT, "max_tool_result_chars": None},
        **options,
    )


async def stream(agent, prompt, session):
    handle = await agent.stream(prompt, session_id=session)
    async for event in handle:
        if event.type == "message.part.delta":
            yield event.part.text
    result = await handle.result()
    check("the run's end", (result.status, result.error), ("completed", None))


@asynccontextmanager
async def open_agent(setup, **options):
    async with build(setup, **options) as agent:
        yield partial(stream, agent)


def _model(setup):
    if setup.api == "ChatOpenAI":
        return AgentDockModel.from_langchain(chat_openai(setup))
    if setup.api == "responses":
        return AgentDockModel.openai(MODEL, base_url=setup.base_url, api_key=API_KEY, api="responses")
    if setup.api == "anthropic":
        return AgentDockModel.anthropic(MODEL, base_url=setup.provider, api_key=API_KEY)
    if setup.api == "ollama":
        return AgentDockModel.ollama(MODEL, base_url=setup.provider, context_window=32_768)
    return AgentDockModel.openai_compatible(MODEL, base_url=setup.base_url, api_key=API_KEY)
