"""The model that an agent is given."""

from collections.abc import Mapping
from functools import cached_property
from typing import Unpack

from agentdock_contracts import Json

from .driver import CallOptions, Driver
from .exchange import ModelReply, ModelRequest, OnDelta


class ModelOptions(CallOptions, total=False):
    """Options of the models that Agentdock connects to itself."""

    params: Mapping[str, Json]
    headers: Mapping[str, str]


class AgentDockModel:
    """A language model. Make one with a constructor below; agents and event loops may share it."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.name = driver.name
        self.provider = driver.provider

    @cached_property
    def context_window(self) -> int | None:
        """How many tokens a request may have, or `None` if that is unknown."""
        return self._driver.context_window()

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        """Stream one reply to `on_delta` and return it whole. Any failure is a `ModelError`."""
        return await self._driver.generate(request, on_delta)

    async def close(self) -> None:
        """Release the connections. Calls in flight go on, and a later call connects again."""
        await self._driver.close()

    @staticmethod
    def openai_compatible(
        model: str, *, base_url: str, api_key: str | None = None, **options: Unpack[ModelOptions]
    ) -> "AgentDockModel":
        """A model of any server that speaks Chat Completions, such as vLLM or llama.cpp."""
        from .chat_completions import ChatCompletionsDriver
        from .http import Endpoint

        endpoint = Endpoint(
            base_url, "/chat/completions", api_key=api_key, headers=options.get("headers", {})
        )
        return AgentDockModel(
            ChatCompletionsDriver(
                endpoint,
                provider="openai-compatible",
                name=model,
                params=options.get("params", {}),
                options=options,
            )
        )
