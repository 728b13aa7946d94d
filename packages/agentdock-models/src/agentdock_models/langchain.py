"""The LangChain driver, which serves any `BaseChatModel`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache
from typing import Any, cast

from langchain_core import exceptions
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableBinding
from pydantic import SecretStr

from agentdock_contracts import (
    InvalidArgumentError,
    Json,
    MediaPart,
    Part,
    Role,
    ToolResult,
    clean_text,
    text_of,
)

from .assembler import Assembler
from .catalog import CatalogEntry
from .chat_completions import openai_block, openai_takes
from .driver import Driver
from .exchange import ModelError, ModelRequest, ToolSchema
from .failures import provider_error, redacted, secrets_in
from .history import History
from .langchain_chunks import ChunkReader
from .langchain_private import (
    bare_stream,
    identity,
    promises_finish_signal,
    streams,
    uses_responses,
    with_anthropic_usage,
    with_openai_refusals,
)
from .options import CallOptions
from .responses import function_call
from .schemas import function_schema
from .wire import filename, joined_text, without_tool_settings

_MAX_IDLE_CONNECTIONS = 100
_MAX_PAUSES = 10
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


class LangChainDriver(Driver):
    """Streams a chat model that the application built, and still owns."""

    def __init__(self, model: BaseChatModel, bound: dict[str, Any], options: CallOptions) -> None:
        provider, name = identity(model, bound)
        self._openai = hasattr(model, "root_async_client")
        self._responses = self._openai and uses_responses(model, bound)
        # One layer of retries: a model that has the setting leaves them to its SDK, unless it is 0.
        options = {"max_retries": 0 if getattr(model, "max_retries", 0) != 0 else 2, **options}
        super().__init__(provider=provider, name=name, secrets=_secrets(model), **options)
        self.origin += f"langchain-{'responses' if self._responses else 'chat'}"
        packaged = type(model).__module__.startswith("langchain_")
        self._catalog = CatalogEntry(name, provider if packaged else None)
        self._model = _adjusted(model, openai=self._openai, anthropic=provider == "anthropic")
        self._bound = bound
        self._history = History(
            self._messages,
            key=(type(self), self._openai),
            origin=self.origin,
            takes=self._takes,
            media_in_results=provider == "anthropic",
        )
        self._with_tools = lru_cache(maxsize=32)(self._bind)

    def known_window(self) -> int | None:
        return (self._model.profile or {}).get("max_input_tokens") or super().known_window()

    async def stream(self, request: ModelRequest, reply: Assembler) -> None:
        messages = self._history.encode(request.conversation)
        if request.system_prompt:
            messages.insert(0, SystemMessage(clean_text(request.system_prompt)))
        reader = ChunkReader(reply, running_usage=self._openai, anthropic=self.provider == "anthropic")
        try:
            await self._ask(messages, request, reply, reader)
            while reader.pause:
                if reply.meter.requests > _MAX_PAUSES:
                    raise ModelError(f"The provider paused one reply more than {_MAX_PAUSES} times.")
                said = _assistant(reply.content(request.conversation.call_ids))
                # The metadata names the container in which the provider's tools ran.
                said.response_metadata, reader.pause = dict(reader.pause), None
                reply.meter.requests += 1
                await self._ask([*messages, said], request, reply, reader)
        finally:
            reader.report_usage()

    async def _ask(
        self, messages: list[BaseMessage], request: ModelRequest, reply: Assembler, reader: ChunkReader
    ) -> None:
        model, settings = self._with_tools(request.tools)
        try:
            await _stream_anew(model, messages, settings, reader)
        except ModelError:
            raise
        except Exception as error:
            failure = _translated(error, started=reader.started)
            if failure.code != "model_stream_cut" or reply.finish_reason is None:
                headers = getattr(getattr(error, "request", None), "headers", {})
                raise redacted(failure, self.secrets | secrets_in(headers)) from None
        # These two promise a finish signal only at their maker's address, but a gateway can cut a stream too.
        expected = (self._openai or self.provider == "anthropic") and model.require_finish_signal is None
        reader.end(finish_required=expected or promises_finish_signal(model))

    def _bind(self, tools: tuple[ToolSchema, ...]) -> tuple[BaseChatModel, dict[str, Any]]:
        if not tools:
            return self._model, self._bound if "tools" in self._bound else without_tool_settings(self._bound)
        try:
            model, settings = unwrapped(self._model.bind_tools([function_schema(tool) for tool in tools]))
        except NotImplementedError:
            message = f"{type(self._model).__name__} can't call tools: it has no bind_tools."
            raise ModelError(message, code="model_request_invalid", refused=False) from None
        own = {"tools": [*settings.get("tools", ()), *self._bound["tools"]]} if "tools" in self._bound else {}
        return model, {**settings, **self._bound, **own}

    def _takes(self, part: MediaPart) -> bool:
        if self.provider == "anthropic":
            return part.type == "image" or (
                part.type == "file" and part.media_type in (None, "application/pdf")
            )
        return not self._openai or (openai_takes(part) and not (self._responses and part.type == "audio"))

    def _messages(self, role: Role, parts: list[Part]) -> list[BaseMessage]:
        if role == "tool":
            return [_result(part) for part in parts if part.type == "tool-result"]
        if role == "assistant":
            return [_assistant(parts)]
        if all(part.type == "text" for part in parts):
            return [HumanMessage(joined_text(parts))]
        block = openai_block if self._openai else _block
        return [HumanMessage([block(part) for part in parts])]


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
    return secrets_in({**(fields.get("default_headers") or {}), **keys})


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
    status = _status(error) or _status(error.__cause__)
    if isinstance(error, exceptions.ContextOverflowError):
        return ModelError(text, code="agent_context_capacity", status=status)
    lost = isinstance(error, _LOST) or any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    if lost and status is None:  # An HTTP error of `requests` is an OSError too.
        return ModelError(text, code="model_stream_cut" if started else "model_unavailable")
    implied = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None)
    body = getattr(error, "body", None)
    if not (status or implied or body or started) and isinstance(error, ValueError):
        implied = 400  # This is how a chat model refuses a message that it can't convert.
    headers = getattr(getattr(error, "response", None), "headers", {})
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


def _assistant(parts: list[Part]) -> AIMessage:
    blocks: list[str | dict[str, Json]] = []
    calls: list[dict[str, Json]] = []
    extras: dict[str, Json] = {}
    follows: dict[str, Json] = {}
    for part in parts:
        data = part.data if part.type == "custom" else getattr(part, "provider_data", None) or {}
        extras.update(data.get("kwargs", {}))
        if "block" in data:
            blocks.append(data["block"])
        elif "field" in data and part.type == "reasoning":
            extras[data["field"]] = extras.get(data["field"], "") + part.text
        elif part.type == "text":
            blocks.append({"type": "text", "text": part.text, **follows})
        elif part.type == "tool-call":
            calls.append({"id": part.tool_call_id, "name": part.name, "args": part.input})
            if follows:
                blocks.append(function_call(part) | follows)
        follows = data.get("next", {})
    native = len(blocks) > sum(part.type == "text" for part in parts)
    # An empty string would reach the Responses API as an empty message.
    content = blocks if native else text_of(parts) or []
    return AIMessage(content, tool_calls=calls, additional_kwargs=extras)


def _result(result: ToolResult) -> ToolMessage:
    media = [_block(part) for part in result.media]
    return ToolMessage(
        [{"type": "text", "text": result.output}, *media] if media else result.output,
        tool_call_id=result.tool_call_id,
        status="error" if result.error_code else "success",
    )


def _block(part: Part) -> dict[str, Json]:
    if part.type not in ("image", "audio", "video", "file"):
        return {"type": "text", "text": text_of([part])}
    source = {"url": part.url, "base64": part.data, "mime_type": part.media_type}
    block = {"type": part.type, **{key: value for key, value in source.items() if value}}
    return {**block, "filename": filename(part)} if part.type == "file" else block
