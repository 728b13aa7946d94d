"""agno on `SqliteDb`, with the whole history in each request (its default is the last three runs)."""

from contextlib import asynccontextmanager, closing

from agno.agent import Agent
from agno.db.sqlite import SqliteDb

from ..script import SYSTEM_PROMPT, WrongAnswerError, functions
from . import API_KEY, MODEL


@asynccontextmanager
async def open_agent(setup):
    with closing(SqliteDb(db_file=setup.database)) as database:
        async with open_on(database, setup) as stream:
            yield stream


@asynccontextmanager
async def open_on(database, setup):
    model = _model(setup)
    agent = Agent(
        id="support",
        model=model,
        instructions=SYSTEM_PROMPT,
        tools=functions(setup.tools),
        db=database,
        add_history_to_context=True,
        num_history_runs=10_000,
        telemetry=False,
    )

    async def stream(prompt, session):
        async for event in agent.arun(prompt, session_id=session, stream=True):
            if event.event == "RunContent" and event.content:
                yield event.content
            elif event.event == "RunError":
                raise WrongAnswerError(event.content)

    yield stream
    await model.get_async_client().close()


def _model(setup):
    if setup.api == "anthropic":
        from agno.models.anthropic import Claude

        return Claude(id=MODEL, api_key=API_KEY, client_params={"base_url": setup.provider})
    if setup.api == "ollama":
        from agno.models.ollama import Ollama

        return Ollama(id=MODEL, host=setup.provider)
    from agno.models.openai import OpenAIChat, OpenAIResponses

    kind = OpenAIResponses if setup.api == "responses" else OpenAIChat
    return kind(id=MODEL, base_url=setup.base_url, api_key=API_KEY)
