"""openai-agents with a `SQLiteSession` for each conversation, kept open between its turns."""

from contextlib import asynccontextmanager

import agents
from openai import AsyncOpenAI

from ..script import SYSTEM_PROMPT, functions
from . import API_KEY, MODEL


@asynccontextmanager
async def open_agent(setup):
    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=setup.base_url, api_key=API_KEY)
    agent = agents.Agent(
        name="support",
        instructions=SYSTEM_PROMPT,
        model=_model(setup, client),
        tools=[agents.function_tool(function) for function in functions(setup.tools)],
    )
    sessions = {}

    async def stream(prompt, session):
        if session not in sessions:
            sessions[session] = agents.SQLiteSession(session, setup.database)
        result = agents.Runner.run_streamed(agent, prompt, session=sessions[session], max_turns=25)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    async with client:
        yield stream
    for session in sessions.values():
        session.close()


def _model(setup, client):
    if setup.api == "anthropic":
        from agents.extensions.models.any_llm_model import AnyLLMModel

        return AnyLLMModel(f"anthropic/{MODEL}", base_url=setup.provider, api_key=API_KEY)
    kind = agents.OpenAIResponsesModel if setup.api == "responses" else agents.OpenAIChatCompletionsModel
    return kind(MODEL, client)
