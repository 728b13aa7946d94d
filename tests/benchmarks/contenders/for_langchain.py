"""LangChain's `create_agent` on the official savers, at its default durability."""

from contextlib import asynccontextmanager

from langchain.agents import create_agent

from ..script import SYSTEM_PROMPT, functions
from . import API_KEY, MODEL, chat_openai


@asynccontextmanager
async def open_agent(setup):
    async with (_postgres if "://" in setup.database else _sqlite)(setup.database) as saver:
        await saver.setup()
        agent = create_agent(
            _model(setup), functions(setup.tools), system_prompt=SYSTEM_PROMPT, checkpointer=saver
        )

        async def stream(prompt, session):
            state, config = {"messages": [("user", prompt)]}, {"configurable": {"thread_id": session}}
            async for message, _ in agent.astream(state, config, stream_mode="messages"):
                if message.type != "tool" and (text := message.text):
                    yield text

        yield stream


def _model(setup):
    if setup.api == "anthropic":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(model=MODEL, base_url=setup.provider, api_key=API_KEY)
    if setup.api != "ollama":
        return chat_openai(setup)
    from langchain_ollama import ChatOllama

    return ChatOllama(model=MODEL, base_url=setup.provider)


def _sqlite(path):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    return AsyncSqliteSaver.from_conn_string(path)


@asynccontextmanager
async def _postgres(url):
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    server, _, schema = url.rpartition("schema=")
    settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    settings["options"] = f"-c search_path={schema}"
    async with AsyncConnectionPool(server[:-1], max_size=20, kwargs=settings, open=False) as pool:
        async with pool.connection() as connection:
            await connection.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        yield AsyncPostgresSaver(pool)
