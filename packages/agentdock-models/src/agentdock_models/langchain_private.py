"""Every use of a private name of LangChain. pyproject.toml caps the versions that these are known in."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGenerationChunk

_READ_CHUNK = "_convert_chunk_to_generation_chunk"
_READ_EVENT = "_make_message_chunk_from_anthropic_event"


def identity(model: BaseChatModel, bound: dict[str, Any]) -> tuple[str, str]:
    """The names of the provider and of the model."""
    about = model._get_ls_params(**bound)
    return about.get("ls_provider") or model._llm_type, about.get("ls_model_name") or type(model).__name__


def uses_responses(model: Any, bound: dict[str, Any]) -> bool:
    """Whether a `ChatOpenAI` calls the Responses API."""
    return bool(model._use_responses_api(bound))


def promises_finish_signal(model: BaseChatModel) -> bool:
    return model._requires_finish_signal()


def streams(model: BaseChatModel, settings: dict[str, Any]) -> bool:
    return model._should_stream(async_api=True, **{"stream": True, **settings})


def bare_stream(
    model: BaseChatModel, messages: list[BaseMessage], settings: dict[str, Any]
) -> AsyncGenerator[ChatGenerationChunk]:
    """`astream` without its callbacks and its merge of all chunks, which cost as much as the stream."""
    if type(model)._astream is BaseChatModel._astream:
        return _in_own_thread(model._stream(messages, **settings))
    return cast(AsyncGenerator[ChatGenerationChunk], model._astream(messages, **settings))


async def _in_own_thread(chunks: Iterator[ChatGenerationChunk]) -> AsyncGenerator[ChatGenerationChunk]:
    """LangChain would wait in the loop's executor, whose few threads a handful of slow replies use up."""
    loop, context, thread = asyncio.get_running_loop(), copy_context(), ThreadPoolExecutor(1)

    def read() -> ChatGenerationChunk | None:
        return context.run(lambda: next(chunks, None))

    try:
        while (chunk := await loop.run_in_executor(thread, read)) is not None:
            yield chunk
    finally:
        if isinstance(chunks, Generator):
            thread.submit(context.run, chunks.close)  # It ends the provider's work, and its bill.
        thread.shutdown(wait=False)


def is_ollama(model: BaseChatModel) -> bool:
    return model._llm_type == "chat-ollama"


def ollama_request(model: Any, bound: dict[str, Any]) -> tuple[str, dict[str, str], dict[str, Any]]:
    """The address, headers and body that a `ChatOllama` would send."""
    client = model._async_client._client
    return str(client.base_url), dict(client.headers), model._chat_params([], **bound)


def with_openai_refusals(model: BaseChatModel, changes: dict[str, Any]) -> BaseChatModel:
    """A copy of a `ChatOpenAI` that keeps a streamed refusal, which would look like an empty answer."""
    if not hasattr(model, _READ_CHUNK):
        return model.model_copy(update=changes)
    read = getattr(model, _READ_CHUNK)

    def read_chunk(data: dict[str, Any], *args: Any, **settings: Any) -> Any:
        chunk = read(data, *args, **settings)
        choices = data.get("choices")
        if chunk is not None and choices and (refusal := (choices[0].get("delta") or {}).get("refusal")):
            chunk.message.additional_kwargs["refusal"] = refusal
        return chunk

    return model.model_copy(update={**changes, _READ_CHUNK: read_chunk})


def with_anthropic_usage(model: BaseChatModel, changes: dict[str, Any]) -> BaseChatModel:
    """A copy of a `ChatAnthropic` whose chunks have Anthropic's own usage in their metadata.

    LangChain's summary of it lacks the lifetime of cache writes, web searches and `iterations`.
    """
    if not hasattr(model, _READ_EVENT):
        return model.model_copy(update=changes)
    read = getattr(model, _READ_EVENT)

    def read_event(event: Any, **settings: Any) -> Any:
        chunk, block = read(event, **settings)
        if chunk is not None and event.type in ("message_start", "message_delta"):
            key, holder = (
                ("usage", event) if event.type == "message_delta" else ("first_usage", event.message)
            )
            if holder.usage is not None:
                chunk.response_metadata[key] = holder.usage.model_dump(exclude_none=True, warnings=False)
        return chunk, block

    # The client is made on first use, so each copy would otherwise make one of its own.
    shared = {"_async_client": cast(Any, model)._async_client}
    return model.model_copy(update={**changes, **shared, _READ_EVENT: read_event})
