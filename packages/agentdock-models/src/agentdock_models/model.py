"""The model that an agent is given."""

import logging
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from agentdock_contracts import InvalidArgumentError

from .exchange import DeltaKind, Model, ModelError, ModelReply, ModelRequest, OnDelta
from .options import ModelOptions, RequestOptions, checked
from .tries import Tries

if TYPE_CHECKING:
    from langchain_core.language_models import LanguageModelLike

logger = logging.getLogger("agentdock.models")

_PROVIDERS = (
    "openai",
    "anthropic",
    "azure",
    "gemini",
    "bedrock",
    "openrouter",
    "ollama",
    "openai_compatible",
)
# Another model would hide a wrong key or request, and an overflow is the runtime's to repair.
_NO_FALLBACK = ("model_credentials", "model_request_invalid", "agent_context_capacity")


class AgentDockModel(Model):
    """A `Model` with a constructor for each provider. Agents, threads and event loops may share one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls is AgentDockModel:
            raise InvalidArgumentError('Name the provider, as in AgentDockModel.openai("gpt-5.4-mini").')
        return super().__new__(cls)

    @staticmethod
    def openai(
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        api: Literal["chat", "responses"] | None = None,
        **options: Unpack[ModelOptions],
    ) -> "AgentDockModel":
        """A model of OpenAI, by default with `OPENAI_API_KEY` and `OPENAI_BASE_URL`.

        It uses Chat Completions, unless `api` says otherwise or the model or its options need Responses.
        """
        from .providers import openai

        return _Provided(openai(model, api_key, base_url, api, checked(model, options, ModelOptions)))

    @staticmethod
    def anthropic(
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        citations: bool = False,
        **options: Unpack[ModelOptions],
    ) -> "AgentDockModel":
        """A model of Anthropic, by default with `ANTHROPIC_API_KEY` and `ANTHROPIC_BASE_URL`.

        `base_url` has no `/v1`. With `citations`, Claude cites the pages of the PDFs that it is given.
        """
        from .providers import anthropic

        return _Provided(
            anthropic(model, api_key, base_url, citations, checked(model, options, ModelOptions))
        )

    @staticmethod
    def azure(
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        deployment: str | None = None,
        api: Literal["chat", "responses"] | None = None,
        **options: Unpack[ModelOptions],
    ) -> "AgentDockModel":
        """A model in Azure OpenAI, by default with `AZURE_OPENAI_API_KEY` and `AZURE_OPENAI_ENDPOINT`.

        `deployment` is its name in your resource, if that isn't `model`. It needs the extra `azure`.
        """
        from .integrations import azure

        return _Provided(
            azure(model, api_key, base_url, deployment, api, checked(model, options, ModelOptions))
        )

    @staticmethod
    def gemini(
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        **options: Unpack[ModelOptions],
    ) -> "AgentDockModel":
        """A model of Google, by default with `GOOGLE_API_KEY` or `GEMINI_API_KEY`.

        It needs the extra `gemini`.
        """
        from .integrations import gemini

        return _Provided(gemini(model, api_key, base_url, checked(model, options, ModelOptions)))

    @staticmethod
    def bedrock(
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        region: str | None = None,
        **options: Unpack[ModelOptions],
    ) -> "AgentDockModel":
        """A model in Amazon Bedrock, by default with AWS's usual credentials.

        `api_key` is a Bedrock API key. It needs the extra `bedrock`.
        """
        from .integrations import bedrock

        return _Provided(bedrock(model, api_key, base_url, region, checked(model, options, ModelOptions)))

    @staticmethod
    def openrouter(
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        **options: Unpack[ModelOptions],
    ) -> "AgentDockModel":
        """A model on OpenRouter, by default with `OPENROUTER_API_KEY` and `OPENROUTER_BASE_URL`."""
        from .providers import openrouter

        return _Provided(openrouter(model, api_key, base_url, checked(model, options, ModelOptions)))

    @staticmethod
    def ollama(
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        **options: Unpack[ModelOptions],
    ) -> "AgentDockModel":
        """A model in Ollama, by default at `OLLAMA_HOST` or on this machine. No prompt is cut to fit."""
        from .providers import ollama

        return _Provided(ollama(model, api_key, base_url, checked(model, options, ModelOptions)))

    @staticmethod
    def openai_compatible(
        model: str, *, base_url: str, api_key: str | None = None, **options: Unpack[ModelOptions]
    ) -> "AgentDockModel":
        """A model of any server that speaks Chat Completions. No key is taken from the environment."""
        from .providers import openai_compatible

        return _Provided(openai_compatible(model, api_key, base_url, checked(model, options, ModelOptions)))

    @staticmethod
    def from_langchain(
        chat_model: "LanguageModelLike", **options: Unpack[RequestOptions]
    ) -> "AgentDockModel":
        """Any LangChain chat model, such as `ChatMistralAI` or `ChatCohere`, with its own settings."""
        from .providers import from_langchain

        return _Provided(from_langchain(chat_model, checked("langchain", options, RequestOptions)))

    @staticmethod
    def create(
        model: str | None = None,
        /,
        *,
        provider: str | None = None,
        model_id: str | None = None,
        **options: Any,
    ) -> "AgentDockModel":
        """A model from configuration: `"anthropic:claude-haiku-4-5"`, or `provider` and `model_id`.

        The provider names the constructor that gets the options.
        """
        if isinstance(model, str) and provider is model_id is None:
            provider, _, model_id = (piece.strip() for piece in model.partition(":"))
        elif model is not None:
            provider = None
        if not provider or not model_id:
            raise InvalidArgumentError(
                "Name the provider and the model, either as in 'anthropic:claude-haiku-4-5' or as provider= "
                "and model_id=."
            )
        name = str(provider).lower().replace("-", "_")
        if name not in _PROVIDERS:
            raise InvalidArgumentError(
                f"There is no provider {provider!r}. Use one of {', '.join(_PROVIDERS)}, "
                "or give a LangChain chat model to AgentDockModel.from_langchain."
            )
        if name == "openai_compatible":
            options.setdefault("base_url", "")
        made: AgentDockModel = getattr(AgentDockModel, name)(model_id, **options)
        return made

    @staticmethod
    def fallback(*models: Model) -> "AgentDockModel":
        """The first of these models that answers."""
        if not models or not all(isinstance(model, Model) for model in models):
            raise InvalidArgumentError("fallback takes one or more Model objects, as separate arguments.")
        return _Fallback(models)


class _Provided(AgentDockModel):
    """A driver as an `AgentDockModel`. It can't be a subclass, since the constructors import it."""

    def __init__(self, driver: Model) -> None:
        self._driver = driver
        self.name = driver.name
        self.provider = driver.provider

    def __repr__(self) -> str:
        return f"<AgentDockModel {self.provider} {self.name!r}>"

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        return self._driver.context_window

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        return await self._driver.generate(request, on_delta)

    async def close(self) -> None:
        await self._driver.close()


class _Fallback(AgentDockModel):
    def __init__(self, models: tuple[Model, ...]) -> None:
        self._models = models
        self.name = models[0].name
        self.provider = models[0].provider

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        windows = [model.context_window or 0 for model in self._models]
        return min(windows) or None

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        emitted = False

        def watch(kind: DeltaKind, text: str) -> None:
            nonlocal emitted
            emitted = True
            on_delta(kind, text)

        tries = Tries(request)
        waiting = list(self._models)
        while True:
            model = waiting.pop(0)
            try:
                reply = await model.generate(request, watch)
            except ModelError as error:
                error.usage = tries.fail(error.usage, streamed=emitted)
                if not (waiting and tries.may_repeat) or error.code in _NO_FALLBACK:
                    raise
                logger.warning("%s failed, so the next model is asked. %r", model.name, str(error))
            else:
                return tries.succeed(replace(reply, model=reply.model or model.name))
            await tries.withdraw()

    async def close(self) -> None:
        for model in self._models:
            await model.close()
