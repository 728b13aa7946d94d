"""Reads LangChain's message chunks, whose content blocks are each provider's own."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import UsageMetadata, add_usage

from agentdock_contracts import ImagePart, Json

from .assembler import Assembler, Draft, Tokens
from .values import plain
from .wire import citation, count

_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "normalized_finish_reason")
_REASONING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
# These repeat what `tool_call_chunks` has.
_CALLS = ("tool_use", "function_call", "tool_call", "tool_call_chunk", "custom_tool_call")
_NOT_REPLAYED = ("tool_calls", "function_call", "reasoning_content", "refusal", "parsed")
_LABELS = ("type", "id", "index", "status")


class ChunkReader:
    """Feeds one reply to the assembler, and keeps the blocks that the provider will want back."""

    def __init__(self, reply: Assembler, *, running_usage: bool) -> None:
        self.started = False
        self.pause: Mapping[str, Any] | None = None
        """The metadata with which Anthropic paused the reply, in a long run of its own tools."""
        self._reply = reply
        self._running_usage = running_usage
        self._streamed = True
        self._usage: UsageMetadata | None = None
        self._tier: str | None = None
        self._kept: dict[Hashable, tuple[Draft, list[dict[str, Json]]]] = {}
        self._reasoning: Draft | None = None
        self._first_call: Draft | None = None
        self._extras: list[dict[str, Any]] = []

    def read(self, message: BaseMessage, metadata: Mapping[str, Any]) -> None:
        self.started = True
        if message.additional_kwargs:
            self._read_extras(message.additional_kwargs)
        content = message.content
        for block in content if isinstance(content, list) else (content,):
            if not isinstance(block, str):
                self._read_block(block)
            elif block:
                self._reply.delta("text", block)
        self._read_calls(message)
        if usage := getattr(message, "usage_metadata", None):
            # LangChain's rule is that chunks add up, but ChatOpenAI passes on a server's running totals.
            self._usage = usage if self._running_usage else add_usage(self._usage, usage)
        if len(metadata) > ("model_provider" in metadata):
            self._read_metadata(metadata)

    def end(self, *, finish_required: bool) -> None:
        for draft, fragments in self._kept.values():
            draft.native["block"] = {
                key: value for key, value in _merged(fragments).items() if key != "index"
            }
        self._kept.clear()  # A reply that goes on after a pause numbers its blocks anew.
        if self._first_call and self._extras:  # Gemini's thought signatures are among them.
            with suppress(ValueError):
                self._first_call.native["kwargs"] = plain(_merged(self._extras))
        if self._usage:
            read = self._usage.get("input_token_details", {})
            self._reply.tokens = Tokens(
                input=count(self._usage["input_tokens"]),
                output=count(self._usage["output_tokens"]),
                total=count(self._usage.get("total_tokens")),
                audio=_total(read, "audio"),
                cached=_total(read, "cache_read"),
                cache_write=_total(read, "cache_creation", "m_input_tokens", "h_input_tokens"),
                reasoning=_total(self._usage.get("output_token_details", {}), "reasoning"),
                tier=self._tier,
            )
        if self._reply.finish_reason is None and not self.pause and not (finish_required and self._streamed):
            self._reply.finish("stop")

    def _read_extras(self, extras: dict[str, Any]) -> None:
        if thought := extras.get("reasoning_content"):
            self._reply.delta("reasoning", thought)
            self._reply.open.native["field"] = "reasoning_content"
        if others := {key: value for key, value in extras.items() if key not in _NOT_REPLAYED}:
            self._extras.append(others)

    def _read_block(self, block: dict[str, Any]) -> None:
        kind = block.get("type", "")
        if kind == "text" or kind in _CALLS:
            self._read_answer(block)
        elif kind == "refusal":
            self._read_answer({"text": block.get("refusal")})
            self._reply.refused = True
        elif kind == "image":
            media = {
                "url": block.get("url"),
                "data": block.get("base64"),
                "media_type": block.get("mime_type"),
            }
            self._reply.add(ImagePart(**media))
        elif kind != "input_json_delta" or block.get("index") in self._kept:
            self._keep(block)

    def _read_answer(self, block: dict[str, Any]) -> None:
        if text := block.get("text"):
            self._reply.delta("text", text)
        for source in block.get("citations") or block.get("annotations") or ():
            self._reply.add(citation(source))
        # The Responses API knows by these labels that reasoning still has the item that it led to.
        if self._reasoning and (labels := {key: block[key] for key in ("id", "phase") if block.get(key)}):
            self._reasoning.native.setdefault("next", {}).update(labels)
            self._reasoning = None if "id" in labels else self._reasoning

    def _keep(self, block: dict[str, Any]) -> None:
        """Collect a piece of reasoning, or of the work of a provider's own tool."""
        key = block.get("index", ("unnumbered", block["type"]))
        if key not in self._kept:
            draft = self._reply.begin("reasoning" if block["type"] in _REASONING else "custom")
            draft.name = block["type"]
            self._kept[key] = draft, []
            self._reasoning = draft if block["type"] == "reasoning" and block.get("id") else None
        draft, fragments = self._kept[key]
        fragments.append(block)
        self._reply.count(len(str(block)) if draft.kind == "custom" else 1)
        if draft.kind == "reasoning" and (thought := _thought(block)):
            self._reply.delta("reasoning", thought)

    def _read_calls(self, message: BaseMessage) -> None:
        self._streamed = isinstance(message, AIMessageChunk)
        calls = (
            message.tool_call_chunks
            if isinstance(message, AIMessageChunk)
            else [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
        )
        for call in calls:
            draft = self._reply.call(
                index=call.get("index"),
                id=call["id"],
                name=call["name"],
                arguments=call["args"],
                new=not self._streamed,
            )
            self._first_call = self._first_call or draft

    def _read_metadata(self, metadata: Mapping[str, Any]) -> None:
        self._tier = metadata.get("service_tier") or self._tier
        reason = next((metadata[key] for key in _FINISH_KEYS if metadata.get(key)), None)
        if reason == "incomplete":
            reason = (metadata.get("incomplete_details") or {}).get("reason") or reason
        if reason == "pause_turn" and not self._first_call:
            self.pause = metadata
        elif reason:
            self._reply.finish(str(reason))


def _thought(block: dict[str, Any]) -> str:
    """The readable text of a reasoning block, as Anthropic, Gemini, Bedrock or OpenAI writes it."""
    thought = block.get(block["type"]) or block.get("summary") or block.get("text") or ""
    if isinstance(thought, str):
        return thought
    return "".join([piece.get("text", "") for piece in (thought if isinstance(thought, list) else [thought])])


def _merged(pieces: list[Any]) -> Any:
    """Join the streamed pieces of one value as LangChain does, but in linear time."""
    pieces = [piece for piece in pieces if piece is not None]
    if not pieces or any(type(piece) is not type(pieces[0]) for piece in pieces):
        return pieces[-1] if pieces else None
    match pieces[0]:
        case str():
            return "".join(pieces)
        case dict():
            fields: dict[str, list[Any]] = {}
            for piece in pieces:
                for key, value in piece.items():
                    fields.setdefault(key, []).append(value)
            return {key: values[0] if key in _LABELS else _merged(values) for key, values in fields.items()}
        case list():
            items: dict[Hashable, list[Any]] = {}
            for item in [item for piece in pieces for item in piece]:
                index = item.get("index") if isinstance(item, dict) else None
                items.setdefault(object() if index is None else index, []).append(item)
            return [_merged(group) for group in items.values()]
    return pieces[-1]


def _total(details: Mapping[str, Any], *suffixes: str) -> int | None:
    """Providers split a figure by service tier or cache lifetime, under keys that end alike."""
    figures = [count(value) or 0 for key, value in details.items() if key.endswith(suffixes)]
    return sum(figures) if figures else None
