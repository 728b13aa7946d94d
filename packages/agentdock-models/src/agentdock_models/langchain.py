"""The LangChain driver, which serves any `BaseChatModel`."""

import math
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache
from typing import Any, cast

from langchain_core import exceptions
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.runnables import RunnableBinding
from pydantic import SecretStr

from agentdock_contracts import InvalidArgumentError, clean_text

from .assembler import Assembler
from .caching import cache_control, refuse_cache_settings
from .catalog import CatalogEntry, input_limit
from .driver import Driver
from .exchange import ModelError, ModelRequest, ToolSchema
from .failures import provider_error, redacted, secrets_in
from .history import History
from .langchain_chunks import ChunkReader
from .langchain_messages import (
    AnthropicMessages,
    BedrockMessages,
    ChatMessages,
    GeminiMessages,
    Messages,
    ResponsesMessages,
)
from .langchain_private import (
    bare_stream,
    identity,
    promises_finish_signal,
    streams,
    uses_responses,
    with_anthropic_usage,
    with_openai_refusals,
)
from .options import RequestOptions, call_options
from .schemas import function_schema
from .tool_choice import choice_for
from .wire import without_tool_settings

_MAX_IDLE_CONNECTIONS = 100
_STATUSES = {
    exceptions.ModelAuthenticationError: 401,
    exceptions.ModelPermissionDeniedError: 403,
    exceptions.ModelInvalidRequestError: 400,
    exceptions.ModelNotFoundError: 404,
    exceptions.ModelRateLimitError: 429,
    exceptions.ModelAPIError: 500,
}
_LOST = (
    exceptions.ModelConnectionError,
    exceptions.ModelTimeoutError,
    exceptions.IncompleteStreamError,
    OSError,
)
# Classes of httpx, aiohttp, botocore and urllib3, which may not be installed.
_LOST_NAMES = {
    "TransportError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "ProtocolError",
    "ReadTimeoutError",
}
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "NoAuthTokenError")
# Bedrock refuses the marks for its other models.
_BEDROCK_CACHES = re.compile(r"claude-(3-7|3-5-haiku|[a-z]+-\d)|amazon\.nova")


class LangChainDriver(Driver):
    """Streams a chat model that the application built, and still owns."""

    def __init__(
        self, model: BaseChatModel, bound: dict[str, Any], options: RequestOptions, *, name: str = ""
    ) -> None:
        provider, own_name = identity(model, bound)
        name = name or own_name
        self._openai = hasattr(model, "root_async_client")
        self._responses = self._openai and uses_responses(model, bound)
        # One layer of retries. An SDK that has them tries again until a reply begins, and we do afterwards.
        self._sdk_retries = getattr(model, "max_retries", 0) != 0 and "max_retries" not in options
        super().__init__(provider=provider, name=name, secrets=_secrets(model), **call_options(options))
        self.origin += f"langchain-{'responses' if self._responses else 'chat'}"
        packaged = type(model).__module__.startswith("langchain_")
        self._catalog = CatalogEntry(name, provider if packaged else None)
        self._model = _adjusted(model, openai=self._openai, anthropic=provider == "anthropic")
        self._bound = bound
        self._tool_choice = options.get("tool_choice")
        self._caching = _caching(model, provider, name, options)
        kind = (
            (ResponsesMessages if self._responses else ChatMessages)
            if self._openai
            else _kind(model, provider)
        )
        self._messages = kind()
        self._history = History(
            self._messages.encode,
            key=kind.__name__,
            origin=self.origin,
            takes=self._messages.takes,
            media_in_results=kind.media_in_results,
        )
        self._with_tools = lru_cache(maxsize=32)(self._bind)

    def known_window(self) -> int | None:
        window = (self._model.profile or {}).get("max_input_tokens")
        return input_limit(self.name, window) if window else super().known_window()

    async def stream(self, request: ModelRequest, reply: Assembler) -> None:
        messages = self._messages.finished(self._history.encode(request.conversation))
        if request.system_prompt:
            messages.insert(0, SystemMessage(clean_text(request.system_prompt)))
        reader = ChunkReader(reply, running_usage=self._openai, anthropic=self.provider == "anthropic")
        try:
            await self._ask(messages, request, reply, reader)
            while reader.pause:
                said = self._messages.assistant(reply.resume())
                # The metadata names the container in which the provider's tools ran.
                said.response_metadata, reader.pause = dict(reader.pause), None
                await self._ask([*messages, said], request, reply, reader)
        finally:
            reader.report_usage()

    async def _ask(
        self, messages: list[BaseMessage], request: ModelRequest, reply: Assembler, reader: ChunkReader
    ) -> None:
        model, settings = self._with_tools(*self._offer(request))
        if self._caching and request.cacheable:
            settings = self._caching | settings
        try:
            await _stream_anew(model, messages, settings, reader)
        except ModelError:
            raise
        except Exception as error:
            failure = _translated(error, started=reader.started)
            if failure.code != "model_stream_cut" or reply.finish_reason is None:
                headers = getattr(getattr(error, "request", None), "headers", {})
                safe = redacted(failure, self.secrets | secrets_in(headers))
                if self._sdk_retries and not reader.started:
                    safe.retry_after = math.inf
                raise safe from None
        # These promise a finish signal only at their maker's address, but a gateway can cut a stream too.
        expected = type(self._messages) is not Messages and model.require_finish_signal is None
        reader.end(finish_required=expected or promises_finish_signal(model))

    def _offer(self, request: ModelRequest) -> tuple[tuple[ToolSchema, ...], str | None]:
        """The tools to bind, and `tool_choice` in the words that LangChain's integrations share."""
        choice = choice_for(request, self._tool_choice)
        if choice == "none":  # They share no word for it.
            return (), None
        return request.tools, choice["name"] if isinstance(choice, dict) else choice and "any"

    def _bind(
        self, tools: tuple[ToolSchema, ...], choice: str | None
    ) -> tuple[BaseChatModel, dict[str, Any]]:
        if not tools:
            return self._model, self._bound if "tools" in self._bound else without_tool_settings(self._bound)
        try:
            forced = {"tool_choice": choice} if choice else {}
            model, settings = unwrapped(
                self._model.bind_tools([function_schema(tool) for tool in tools], **forced)
            )
        except NotImplementedError:
            message = f"{type(self._model).__name__} can't call tools: it has no bind_tools."
            raise ModelError(message, code="model_request_invalid", refused=False) from None
        except ValueError as error:  # The model lacks this tool_choice, for one.
            raise ModelError(str(error), code="model_request_invalid", refused=False) from None
        own = {"tools": [*settings.get("tools", ()), *self._bound["tools"]]} if "tools" in self._bound else {}
        return model, {**settings, **self._bound, **own}


def unwrapped(model: object) -> tuple[BaseChatModel, dict[str, Any]]:
    """A chat model, and the arguments that `bind` or `bind_tools` gave it."""
    if isinstance(model, BaseChatModel):
        return model, {}
    if isinstance(model, RunnableBinding) and not (model.config or model.config_factories):
        inner, settings = unwrapped(model.bound)
        return inner, {**settings, **model.kwargs}
    raise InvalidArgumentError(
        f"from_langchain takes a LangChain chat model or its .bind(), not a {type(model).__name__}. "
        "For retries and fallbacks, use max_retries and AgentDockModel.fallback."
    )


def _kind(model: BaseChatModel, provider: str) -> type[Messages]:
    if _is_converse(model):
        return BedrockMessages
    return {"anthropic": AnthropicMessages, "google_genai": GeminiMessages}.get(provider, Messages)


def _is_converse(model: BaseChatModel) -> bool:
    return any(kind.__name__ == "ChatBedrockConverse" for kind in type(model).__mro__)


def _caching(model: BaseChatModel, provider: str, name: str, options: RequestOptions) -> dict[str, Any]:
    """The setting with which these two integrations mark a request for caching."""
    if provider != "anthropic" and not _is_converse(model):
        refuse_cache_settings(options, name)
        return {}
    control = cache_control(options, default=provider == "anthropic" or bool(_BEDROCK_CACHES.search(name)))
    own = "cache_control" in getattr(model, "model_kwargs", ())
    return {"cache_control": control} if control and not own else {}


def _adjusted(model: BaseChatModel, *, openai: bool, anthropic: bool) -> BaseChatModel:
    """A copy with settings that suit this driver, if the model needs any. It shares the model's client."""
    fields = vars(model)
    changes: dict[str, Any] = {}
    if fields.get("output_version") in ("v0", "v1"):
        changes["output_version"] = None  # The provider's own blocks are what it wants back.
    if "stream_usage" in fields and fields["stream_usage"] is None:
        changes["stream_usage"] = True
    if fields.get("stream_chunk_timeout") and "stream_chunk_timeout" not in model.model_fields_set:
        # It costs a task for each chunk, and stall_timeout does its job.
        changes["stream_chunk_timeout"] = None
    if openai:
        return with_openai_refusals(model, changes)
    if anthropic:
        return with_anthropic_usage(model, changes)
    return model.model_copy(update=changes) if changes else model


def _secrets(model: BaseChatModel) -> set[str]:
    fields = vars(model)
    keys = {
        f"key:{name}": key.get_secret_value() for name, key in fields.items() if isinstance(key, SecretStr)
    }
    return secrets_in({**(fields.get("default_headers") or fields.get("additional_headers") or {}), **keys})


async def _stream_anew(
    model: BaseChatModel, messages: list[BaseMessage], settings: dict[str, Any], reader: ChunkReader
) -> None:
    """An SDK's client keeps the connections of event loops that have ended, and drops one per failure."""
    for _ in range(_MAX_IDLE_CONNECTIONS):
        try:
            return await _stream(model, messages, settings, reader)
        except RuntimeError as error:
            if reader.started or str(error) != "Event loop is closed":
                raise
    return await _stream(model, messages, settings, reader)


async def _stream(
    model: BaseChatModel, messages: list[BaseMessage], settings: dict[str, Any], reader: ChunkReader
) -> None:
    if model.callbacks or model.rate_limiter or not streams(model, settings):
        async with aclosing(cast(AsyncGenerator[AIMessage], model.astream(messages, **settings))) as whole:
            async for said in whole:
                reader.read(said, said.response_metadata)
        return
    async with aclosing(bare_stream(model, messages, settings)) as chunks:
        async for chunk in chunks:
            message, info = chunk.message, chunk.generation_info
            reader.read(message, {**info, **message.response_metadata} if info else message.response_metadata)


def _translated(error: Exception, *, started: bool) -> ModelError:
    """Our error for one of LangChain, of a provider's SDK or of its HTTP client."""
    text = f"{type(error).__name__}: {error}"
    lost = isinstance(error, _LOST) or any(kind.__name__ in _LOST_NAMES for kind in type(error).__mro__)
    # aiohttp gives the cause of a cut body the status 400.
    status = _status(error) or (None if lost else _status(error.__cause__))
    if isinstance(error, exceptions.ContextOverflowError):
        return ModelError(text, code="agent_context_capacity", status=status)
    if lost and status is None:  # An HTTP error of `requests` is an OSError too.
        return ModelError(text, code="model_stream_cut" if started else "model_unavailable")
    implied = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None)
    body, response = getattr(error, "body", None), getattr(error, "response", None)
    headers = getattr(response, "headers", {})
    if isinstance(response, dict):  # botocore's. An error inside a stream has only its code.
        body = {key.lower(): value for key, value in response.get("Error", {}).items()}
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    if type(error).__name__ in _NO_CREDENTIALS:
        implied = 401
    if not (status or implied or body or started) and isinstance(error, ValueError):
        implied = 400  # This is how a chat model refuses a message that it can't convert.
    return provider_error(body or text, status, headers, implied=implied)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status, where the SDKs of OpenAI, Anthropic, Google and AWS, httpx and requests keep it."""
    response = getattr(error, "response", None)
    places = [
        getattr(error, "status_code", None),
        getattr(error, "code", None),
        getattr(response, "status_code", None),
        isinstance(response, dict) and response.get("ResponseMetadata", {}).get("HTTPStatusCode"),
    ]
    return next((int(status) for status in places if isinstance(status, int) and 300 <= status < 600), None)
