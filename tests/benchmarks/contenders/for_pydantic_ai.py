"""pydantic-ai on its harness's SQLite store, given one open connection in place of one for each call."""

import sqlite3
from contextlib import asynccontextmanager, closing

from pydantic_ai import Agent, Conversation, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai_harness.conversation_store import SqliteConversationStore

from ..script import SYSTEM_PROMPT, functions
from . import API_KEY, MODEL


@asynccontextmanager
async def open_agent(setup):
    agent = Agent(_model(setup), instructions=SYSTEM_PROMPT, tools=functions(setup.tools))
    limits = UsageLimits(request_limit=None)  # The default of 50 counts through a whole conversation.

    async def stream(prompt, session):
        conversation = await store.load(session) or Conversation(conversation_id=session)
        async with agent.iter(prompt, conversation=conversation, usage_limits=limits) as run:
            async for node in run:
                if Agent.is_model_request_node(node):
                    async with node.stream(run.ctx) as events:
                        async for event in events:
                            if event.event_kind == "part_delta" and event.delta.part_delta_kind == "text":
                                yield event.delta.content_delta
                            elif event.event_kind == "part_start" and event.part.part_kind == "text":
                                yield event.part.content
        await store.save(run.result)

    with closing(
        sqlite3.connect(setup.database, isolation_level=None, check_same_thread=False)
    ) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        store = SqliteConversationStore(connection=connection)
        async with agent:
            yield stream


def _model(setup):
    if setup.api == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(MODEL, provider=AnthropicProvider(base_url=setup.provider, api_key=API_KEY))
    kind = OpenAIResponsesModel if setup.api == "responses" else OpenAIChatModel
    return kind(MODEL, provider=OpenAIProvider(base_url=setup.base_url, api_key=API_KEY))
