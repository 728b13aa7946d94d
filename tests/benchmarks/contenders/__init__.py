"""Each runtime, set up as its documentation advises: one agent and one client for every run.

A module's `open_agent(setup)` is an async context manager. It gives a function of a prompt and a session id
that yields the answer's text as it arrives, and returns when the run is stored.
"""

from dataclasses import dataclass
from typing import Literal

MODULES = {
    "agentdock": "for_agentdock",
    "langchain": "for_langchain",
    "pydantic-ai": "for_pydantic_ai",
    "openai-agents": "for_openai_agents",
    "agno": "for_agno",
    "agno-async": "for_agno_async",
}
SERVERS = ("agentdock", "langgraph-dev", "aegra")
WORKERS = {"agentdock": "background_agentdock", "pydantic-ai-dbos": "background_dbos"}
"""These have `open_client` in place of `open_agent`: it submits runs, sends signals and reads answers."""
BASELINE = "baseline"
"""Agentdock at the commit that `--baseline` names."""
CONTENDERS = list(dict.fromkeys(("agentdock", BASELINE, *MODULES, *SERVERS, *WORKERS)))
MODEL = "bench"
API_KEY = "unused"


@dataclass(frozen=True, kw_only=True)
class Setup:
    provider: str
    """The provider's origin."""
    database: str
    """A SQLite file's path, or a server's URL."""
    api: Literal["chat", "responses", "anthropic", "ollama", "ChatOpenAI"] = "chat"
    """`ChatOpenAI` is Chat Completions through that LangChain class."""
    tools: int = 1

    @property
    def base_url(self):
        return f"{self.provider}/v1"


def chat_openai(setup):
    """The object that both `create_agent` and Agentdock's LangChain driver are given."""
    from langchain_openai import ChatOpenAI

    responses = setup.api == "responses"
    return ChatOpenAI(
        model=MODEL, base_url=setup.base_url, api_key=API_KEY, stream_usage=True, use_responses_api=responses
    )
