"""Reads LangChain's message chunks, whose content blocks are each provider's own."""

from base64 import b64encode
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import UsageMetadata, add_usage

from agentdock_contracts import AudioPart, ImagePart, Json

from .anthropic_events import PAUSES, call_labels
from .assembler import Assembler, Draft
from .citations import block_citations, citation, grounding_citations
from .exchange import ModelError
from .finish_reasons import meaning_of
from .metering import Tokens
from .values import as_count, plain

_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_REASONING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
# These repeat what `tool_call_chunks` has.
_CALLS = ("tool_use", "function_call", "tool_call", "tool_call_chunk", "custom_tool_call")
_NOT_REPLAYED = ("tool_calls", "function_call", "reasoning_content", "refusal", "parsed", "audio")
_PLAIN_TEXT = {"type", "text", "index"}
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
        self._anthropic_usages: dict[int, tuple[dict[str, Json], dict[str, Json]]] = {}
        self._tier: str | None = None
        self._searches = 0
        self._kept: dict[Hashable, tuple[Draft, list[dict[str, Json]]]] = {}
        self._unshown: list[Hashable] = []
        self._text_index: Hashable = None
        self._sources: list[Json] = []
        self._placed: set[str] = set()
        self._grounding: Mapping[str, Any] = {}
        self._labels: dict[str, dict[str, Json]] = {}
        self._reasoning: Draft | None = None
        self._first_call: Draft | None = None
        self._extras: list[dict[str, Any]] = []

    def read(self, message: BaseMessage, metadata: Mapping[str, Any]) -> None:
        self.started = True
        self._streamed = isinstance(message, AIMessageChunk)
        if message.additional_kwargs:
            self._read_extras(message.additional_kwargs)
        content = message.content
        for block in content if isinstance(content, list) else (content,):
            if not isinstance(block, str):
                self._read_block(block)
            elif block:
                if self._unshown:
                    self._end_block()
                self._reply.delta("text", block)
        self._read_calls(message)
        if usage := getattr(message, "usage_metadata", None):
            # LangChain's rule is that chunks add up, but ChatOpenAI passes on a server's running totals.
            self._usage = usage if self._running_usage else add_usage(self._usage, usage)
        if len(metadata) > ("model_provider" in metadata):
            self._read_metadata(metadata)

    def end(self, *, finish_required: bool) -> None:
        self._end_block()
        for draft, fragments in self._kept.values():
            draft.native["block"] = _block_of(fragments)
            self._reply.meter.charge_for(draft.native["block"])
        if self._grounding:
            text = "".join([piece for draft in self._reply.texts() for piece in draft.pieces])
            for part in grounding_citations(self._grounding, text):
                self._reply.add(part)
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
            meter.read_anthropic(
                [self._anthropic_usages.get(at + 1, ({}, {})) for at in range(meter.requests)]
            )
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
        if isinstance(audio := extras.get("audio"), bytes):  # Gemini's speech.
            self._reply.add(AudioPart(data=b64encode(audio).decode(), media_type="audio/wav"))
        if others := {key: value for key, value in extras.items() if key not in _NOT_REPLAYED}:
            self._extras.append(others)

    def _read_block(self, block: dict[str, Any]) -> None:
        kind = block.get("type", "")
        if (index := block.get("index")) != self._text_index:
            self._end_block()
            self._text_index = index
            if kind == "text" and self._reply.open.pieces:  # Each has citations or a phase of its own.
                self._reply.begin("text")
        if kind == "text" or kind in _CALLS:
            self._read_answer(block)
            if kind == "tool_use" and not self._streamed:  # Calls keep their place among the thoughts.
                self._placed.add(block["id"])
                self._add_calls([{**block, "args": block.get("input")}])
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
        elif kind == "image_url":  # Gemini's, which it needs back in order to edit the image.
            media_type, _, data = block["image_url"]["url"].removeprefix("data:").partition(";base64,")
            own = self._reply.with_origin({"block": {"extras": block.get("extras", {})}})
            self._reply.add(ImagePart(data=data, media_type=media_type, provider_data=own))
        elif kind != "input_json_delta" or block.get("index") in self._kept:
            self._keep(block)

    def _read_answer(self, block: dict[str, Any]) -> None:
        if text := block.get("text"):
            self._reply.delta("text", text)
        if not block.keys() <= _PLAIN_TEXT:
            self._read_labels(block)

    def _read_labels(self, block: dict[str, Any]) -> None:
        reply = self._reply
        self._sources += block.get("citations") or ()
        for source in block.get("annotations") or ():
            reply.add(citation(source, offset=reply.span()[0]))
        if block["type"] == "tool_use" and (labels := call_labels(block)):
            self._labels[block["id"]] = labels
        elif block["type"] == "text" and (
            labels := {key: block[key] for key in ("phase", "extras") if block.get(key)}
        ):
            text = reply.open if reply.open.kind == "text" else reply.begin("text")
            text.native.setdefault("block", {}).update(labels)
        # The Responses API knows by this id that reasoning still has the item that it led to.
        if self._reasoning and block.get("id"):
            self._reasoning.native["next"], self._reasoning = {"id": block["id"]}, None

    def _end_block(self) -> None:
        """LangChain doesn't say that a block has ended, so the start of the next one tells."""
        for key in self._unshown:
            draft, fragments = self._kept[key]
            draft.native["block"] = _block_of(fragments)
            self._reply.show(draft)
        self._unshown = []
        if self._sources:
            for part in block_citations(self._sources, self._reply.span()):
                self._reply.add(part)
            self._sources = []

    def _keep(self, block: dict[str, Any]) -> None:
        """Collect a piece of reasoning, or of the work of a provider's own tool."""
        key = block.get("index", ("unnumbered", block["type"]) if self._streamed else object())
        if key not in self._kept:
            draft = self._reply.begin("reasoning" if block["type"] in _REASONING else "custom")
            draft.name = block["type"]
            self._kept[key] = draft, []
            self._unshown += [key] if draft.kind == "custom" else []
            self._reasoning = draft if block["type"] == "reasoning" and block.get("id") else None
        draft, fragments = self._kept[key]
        fragments.append(block)
        self._reply.count(len(str(block)) if draft.kind == "custom" else 1)
        if draft.kind == "reasoning" and (thought := _thought(block)):
            self._reply.delta("reasoning", thought)

    def _read_calls(self, message: BaseMessage) -> None:
        if isinstance(message, AIMessageChunk):
            calls: list[Any] = message.tool_call_chunks
        else:
            calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
            calls = [call for call in calls if call["id"] not in self._placed]
        self._add_calls(calls)

    def _add_calls(self, calls: list[Any]) -> None:
        for call in calls:
            draft = self._reply.call(
                index=call.get("index"),
                id=call["id"],
                name=call["name"],
                arguments=call["args"],
                new=not self._streamed,
            )
            self._first_call = self._first_call or draft
            if labels := self._labels.pop(draft.id, None):
                draft.native["block"] = labels

    def _read_metadata(self, metadata: Mapping[str, Any]) -> None:
        self._tier = metadata.get("service_tier") or self._tier
        if grounding := metadata.get("grounding_metadata"):
            self._searches = max(self._searches, len(grounding.get("web_search_queries") or ()))
            self._grounding = grounding if grounding.get("grounding_supports") else self._grounding
        if self._anthropic:
            self._first_usage = metadata.get("first_usage") or self._first_usage
            if isinstance(usage := metadata.get("usage"), dict):
                self._anthropic_usages[self._reply.meter.requests] = self._first_usage, usage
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
        if reason in PAUSES and not self._first_call:
            self.pause = metadata
        elif reason:
            self._reply.finish(reason)


def _thought(block: dict[str, Any]) -> str:
    """The readable text of a reasoning block, as Anthropic, Gemini, Bedrock or OpenAI writes it."""
    thought = block.get(block["type"]) or block.get("summary") or block.get("text") or ""
    if isinstance(thought, str):
        return thought
    return "".join([piece.get("text", "") for piece in (thought if isinstance(thought, list) else [thought])])


def _block_of(fragments: list[dict[str, Json]]) -> dict[str, Json]:
    return {key: value for key, value in _merged(fragments).items() if key != "index"}


def _merged(pieces: list[Any]) -> Any:
    """Join the streamed pieces of one value as LangChain does, but in linear time."""
    pieces = [piece for piece in pieces if piece is not None]
    if not pieces or any(type(piece) is not type(pieces[0]) for piece in pieces):
        return pieces[-1] if pieces else None
    match pieces[0]:
        case str():
            return "".join(pieces)
        case bytes():  # Bedrock's redacted reasoning. Only text can be stored.
            return b64encode(b"".join(pieces)).decode()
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
