"""Reads LangChain's message chunks, whose content blocks are each provider's own."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import UsageMetadata, add_usage

from agentdock_contracts import ImagePart, Json

from .assembler import Assembler, Draft
from .exchange import ModelError
from .finish_reasons import meaning_of
from .metering import Tokens
from .values import as_count, plain
from .wire import citation

_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_PAUSES = ("pause_turn", "compaction")
_REASONING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
# These repeat what `tool_call_chunks` has.
_CALLS = ("tool_use", "function_call", "tool_call", "tool_call_chunk", "custom_tool_call")
_NOT_REPLAYED = ("tool_calls", "function_call", "reasoning_content", "refusal", "parsed")
_LABELS = ("type", "id", "index", "status")


class ChunkReader:
    """Feeds one reply to the assembler, and keeps the blocks that the provider will want back."""

    def __init__(self, reply: Assembler, *, running_usage: bool, anthropic: bool) -> None:
        self.started = False
        self.pause: Mapping[str, Any] | None = None
        """The metadata with which Anthropic paused the reply, in a long run of its own tools."""
        self._reply = reply
        self._running_usage = running_usage
        self._streamed = True
        self._usage: UsageMetadata | None = None
        self._anthropic = anthropic
        self._first_usage: dict[str, Json] = {}
        self._anthropic_usages: dict[int, dict[str, Json]] = {}
        self._tier: str | None = None
        self._searches = 0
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
            self._reply.meter.charge_for(draft.native["block"])
        self._kept.clear()  # A reply that goes on after a pause numbers its blocks anew.
        if self._first_call and self._extras:  # Gemini's thought signatures are among them.
            with suppress(ValueError):
                self._first_call.native["kwargs"] = plain(_merged(self._extras))
        if self._reply.finish_reason is None and not self.pause and not (finish_required and self._streamed):
            self._reply.finish("stop")

    def report_usage(self) -> None:
        """Give the assembler what all the requests of the reply consumed."""
        meter = self._reply.meter
        if self._searches:
            # Some Gemini models bill once for a prompt, and others for each of its queries.
            meter.charge("web_searches")
            if self._searches > 1:
                meter.charge("further_queries")
        if self._anthropic_usages:
            meter.read_anthropic([self._anthropic_usages.get(at + 1, {}) for at in range(meter.requests)])
        elif self._usage:
            read = self._usage.get("input_token_details", {})
            written = self._usage.get("output_token_details", {})
            tokens = Tokens(
                input=as_count(self._usage["input_tokens"]),
                output=as_count(self._usage["output_tokens"]),
                # Gemini lowers its count of the prompt at the end, which a sum of its totals misses.
                total=as_count(self._usage.get("total_tokens")) if self._running_usage else None,
                audio=_total(read, "audio"),
                output_audio=_total(written, "audio"),
                cached=_total(read, "cache_read"),
                cache_write=_total(read, "cache_creation", "m_input_tokens", "h_input_tokens"),
                cache_write_1h=_total(read, "1h_input_tokens"),
                reasoning=_total(written, "reasoning"),
                terms={"service_tier": self._tier},
            )
            self._reply.report(tokens)
            if self._anthropic:
                meter.charge("unseen")  # LangChain's summary may leave out fees and whole passes.

    def _read_extras(self, extras: dict[str, Any]) -> None:
        if thought := extras.get("reasoning_content"):
            self._reply.delta("reasoning", thought)
            self._reply.open.native["field"] = "reasoning_content"
        if refusal := extras.get("refusal"):
            self._reply.delta("text", refusal)
            self._reply.blocked = True
        if others := {key: value for key, value in extras.items() if key not in _NOT_REPLAYED}:
            self._extras.append(others)

    def _read_block(self, block: dict[str, Any]) -> None:
        kind = block.get("type", "")
        if kind == "text" or kind in _CALLS:
            self._read_answer(block)
        elif kind == "refusal":
            self._read_answer({"text": block.get("refusal")})
            self._reply.blocked = True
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
        if queries := (metadata.get("grounding_metadata") or {}).get("web_search_queries"):
            self._searches = max(self._searches, len(queries))
        if self._anthropic:
            # The last usage of a request has the totals, and only the first has the lifetime of cache writes.
            self._first_usage = metadata.get("first_usage") or self._first_usage
            if isinstance(usage := metadata.get("usage"), dict):
                self._anthropic_usages[self._reply.meter.requests] = {**self._first_usage, **usage}
        block = (metadata.get("prompt_feedback") or {}).get("block_reason")
        if block and "UNSPECIFIED" not in (why := str(getattr(block, "name", block))):
            # Gemini answers 200, with an empty reply.
            raise ModelError(f"The provider blocked the prompt ({why}).", code="model_request_invalid")
        self._read_finish(metadata)

    def _read_finish(self, metadata: Mapping[str, Any]) -> None:
        reason = str(next((metadata[key] for key in _FINISH_KEYS if metadata.get(key)), ""))
        if reason == "incomplete":
            reason = (metadata.get("incomplete_details") or {}).get("reason") or reason
        # An integration may know a word of its provider that we don't.
        normalized = metadata.get("normalized_finish_reason") or ""
        if meaning_of(reason) == "other" and (not reason or meaning_of(normalized) != "other"):
            reason = normalized
        self._reply.blocked |= meaning_of(normalized) == "content_filter"
        if reason in _PAUSES and not self._first_call:
            self.pause = metadata
        elif reason:
            self._reply.finish(reason)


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
    figures = [as_count(value) or 0 for key, value in details.items() if key.endswith(suffixes)]
    return sum(figures) if figures else None
