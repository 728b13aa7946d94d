"""The direct driver: OpenAI's Chat Completions protocol, which most providers and local servers speak."""

import math
import re
from collections.abc import Mapping

from pydantic_core import to_json

from agentdock_contracts import ImagePart, Json, MediaPart, Part, Role, ToolCall, text_of

from .assembler import PART_CHARS, Assembler, Draft
from .citations import citation
from .exchange import ModelRequest
from .failures import provider_error
from .finish_reasons import meaning_of
from .metering import Tokens
from .schemas import answer_format
from .values import as_count, plain
from .wire import WireDriver, as_url, filename, joined_text

_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav", "wave": "wav", "mp4": "m4a"}
# DeepSeek's own names for its models. It refuses calls that come back without `reasoning_content`.
_DEEPSEEK = re.compile(r"deepseek-(v\d|reasoner|chat|flash|pro)")


class ChatCompletionsDriver(WireDriver):
    """Speaks to OpenAI, OpenRouter and compatible servers."""

    defaults: Mapping[str, Json] = {"stream_options": {"include_usage": True}}

    def extra(self, request: ModelRequest) -> dict[str, Json]:
        # Other servers hold the whole reply to the schema, so that the model can't call a tool.
        wanted = answer_format(request.output_schema) if self.provider == "openai" else {}
        return {"response_format": {"type": "json_schema", "json_schema": wanted}} if wanted else {}

    def takes(self, part: MediaPart) -> bool:
        if self.provider == "openai":
            return openai_takes(part)
        return part.type != "audio" or part.data is not None

    def messages(self, role: Role, parts: list[Part]) -> list[dict[str, Json]]:
        if role == "tool":
            results = [part for part in parts if part.type == "tool-result"]
            return [
                {"role": role, "tool_call_id": r.tool_call_id, "content": self._text(r.output)}
                for r in results
            ]
        if role == "assistant":
            message = _assistant(parts)
            if "tool_calls" in message and _DEEPSEEK.match(self.name):
                message.setdefault("reasoning_content", "")
            return [message]
        if all(part.type == "text" for part in parts):
            return [{"role": role, "content": self._text(joined_text(parts))}]
        return [{"role": role, "content": [openai_block(part) for part in parts]}]

    def _text(self, text: str) -> Json:
        """Only a block can be marked for caching, and only one that isn't blank."""
        if not self.cache_control:
            return text
        return [{"type": "text", "text": text if text.strip() else "[Empty]"}]

    async def stream(self, request: ModelRequest, reply: Assembler) -> None:
        reader = _Reader(reply, priced=self.provider == "openrouter")
        done = await self.post(request, reply, reader.read)
        reader.end()
        # OpenAI and OpenRouter always give a reason. Some other servers, such as Snowflake's, never do.
        if done and reply.finish_reason is None and self.provider == "openai-compatible":
            reply.finish_if_whole()


def openai_takes(part: MediaPart) -> bool:
    """Whether OpenAI's Chat Completions has a place for this media."""
    audio = part.type == "audio" and _audio_format(part) in ("wav", "mp3")
    return part.type == "image" or (part.data is not None and (audio or part.type == "file"))


def _assistant(parts: list[Part]) -> dict[str, Json]:
    message: dict[str, Json] = {"role": "assistant", "content": text_of(parts) or None}
    for part in parts:
        if part.type == "tool-call":
            message.setdefault("tool_calls", []).append(_call(part))
            if part.provider_data and "field" in part.provider_data:
                message.setdefault(part.provider_data["field"], "")
        elif part.type == "text" and part.provider_data:
            message["extra_content"] = part.provider_data["extra_content"]
        elif part.type == "reasoning" and (data := part.provider_data):
            if "details" in data:
                message.setdefault("reasoning_details", []).extend(data["details"])
            elif field := data.get("field"):
                message[field] = message.get(field, "") + part.text
    if "reasoning_details" in message:
        message.pop("reasoning", None)
    return message


def _call(call: ToolCall) -> dict[str, Json]:
    function = {"name": call.name, "arguments": to_json(call.input).decode()}
    wire = {"id": call.tool_call_id, "type": "function", "function": function}
    if call.provider_data and "extra_content" in call.provider_data:
        wire["extra_content"] = call.provider_data["extra_content"]
    return wire


def openai_block(part: Part) -> dict[str, Json]:
    """Text or media as a block of a user's message."""
    match part.type:
        case "image" | "video":
            return {"type": f"{part.type}_url", f"{part.type}_url": {"url": as_url(part)}}
        case "audio":
            return {"type": "input_audio", "input_audio": {"data": part.data, "format": _audio_format(part)}}
        case "file":
            return {"type": "file", "file": {"filename": filename(part), "file_data": as_url(part)}}
    return {"type": "text", "text": text_of([part])}


def _audio_format(part: MediaPart) -> str:
    subtype = (part.media_type or "").partition("/")[2]
    return _AUDIO_FORMATS.get(subtype, subtype)


class _Reader:
    """Reads the chunks of one reply."""

    def __init__(self, reply: Assembler, *, priced: bool) -> None:
        self._reply = reply
        self._priced = priced
        self._reasoning: Draft | None = None
        self._empty_reasoning = False
        self._details: list[tuple[dict[str, Json], list[str]]] = []

    def read(self, chunk: Json) -> None:
        if usage := chunk.get("usage"):
            self._reply.report(self._tokens(usage, chunk.get("service_tier")))
            if usage.get("num_sources_used") or usage.get("num_server_side_tools_used"):
                self._reply.meter.charge("server_tools")
        if chunk.get("error") or chunk.get("object") == "error":
            raise provider_error(chunk)
        for choice in chunk.get("choices") or ():
            if choice.get("index"):
                continue
            if delta := choice.get("delta") or choice.get("message"):
                text = delta.get("content")
                if len(delta) > 1 or not isinstance(text, str):
                    self._read_all(delta)
                elif text:
                    self._reply.delta("text", text)
            if reason := choice.get("finish_reason"):
                if choice.get("error"):
                    raise provider_error(choice)
                self._reply.finish(reason)
                # OpenRouter calls a reason that it doesn't know `stop`, and passes the original on.
                if meaning_of(native := choice.get("native_finish_reason") or "") != "other":
                    self._reply.finish(native)

    def _read_all(self, delta: dict[str, Json]) -> None:
        reply = self._reply
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        thought = delta.get(field)
        if thought and isinstance(thought, str):
            self._think(thought).native["field"] = field
        elif delta.get("reasoning_content") == "":
            self._empty_reasoning = True
        for detail in delta.get("reasoning_details") or ():
            self._detail(detail, shown=bool(thought))
        if content := delta.get("content"):
            self._content(content)
        if (extra := delta.get("extra_content")) and reply.open.kind == "text":
            reply.open.native["extra_content"] = extra
        if refusal := delta.get("refusal"):
            reply.delta("text", refusal)
            reply.blocked = True
        for call in delta.get("tool_calls") or ():
            function = call.get("function") or {}
            draft = reply.call(
                index=call.get("index"),
                id=call.get("id"),
                name=function.get("name"),
                arguments=function.get("arguments"),
            )
            if extra := call.get("extra_content"):  # Gemini's thought signature.
                draft.native["extra_content"] = extra
            if self._empty_reasoning and not self._reasoning:  # A server that sends it wants it back.
                draft.native["field"] = "reasoning_content"
        for note in delta.get("annotations") or ():
            if source := note.get("url_citation"):
                reply.add(citation(source))
        if delta.get("annotations") or delta.get("executed_tools"):
            reply.meter.charge("server_tools")
        for image in delta.get("images") or ():
            reply.add(ImagePart(url=plain(image["image_url"]["url"])))

    def _content(self, content: str | list[Json], *, thinking: bool = False) -> None:
        """Read text, or Mistral's list of text and thinking blocks."""
        if not isinstance(content, str):
            for block in content:
                if inner := block.get("thinking") or block.get("text"):
                    self._content(inner, thinking=thinking or "thinking" in block)
        elif thinking:
            self._think(content)
        else:
            self._reply.delta("text", content)

    def _think(self, text: str) -> Draft:
        self._reply.delta("reasoning", text)
        self._reasoning = self._reasoning or self._reply.open
        return self._reply.open

    def _detail(self, fragment: dict[str, Json], *, shown: bool) -> None:
        """Join OpenRouter's `reasoning_details` by block. A signature comes after the text that it signs."""
        text = fragment.get("text") or fragment.get("summary") or ""
        if text and not shown:
            self._think(text)
        self._reply.count(len(text) + len(fragment.get("data") or "") + len(fragment.get("signature") or ""))
        block = next(
            (block for block in reversed(self._details[-8:]) if _continues(block[0], fragment)), None
        )
        if block is None:
            self._reply.count(PART_CHARS)
            self._details.append(block := (dict(fragment), []))
        block[0].update({key: value for key, value in fragment.items() if value})
        block[1].append(text)

    def end(self) -> None:
        for block, pieces in self._details:
            if text := "".join(pieces):
                block["summary" if block.get("summary") else "text"] = text
        if self._details:
            draft = self._reasoning or self._reply.begin("reasoning")
            draft.native["details"] = [block for block, _ in self._details]

    def _tokens(self, usage: dict[str, Json], tier: str | None) -> Tokens:
        read = usage.get("prompt_tokens_details") or {}
        written = usage.get("completion_tokens_details") or {}
        cached = usage.get("prompt_cache_hit_tokens", usage.get("num_cached_tokens"))  # DeepSeek, Mistral
        return Tokens(
            input=as_count(usage.get("prompt_tokens")),
            output=as_count(usage.get("completion_tokens")),
            total=as_count(usage.get("total_tokens")),
            audio=as_count(read.get("audio_tokens")),
            output_audio=as_count(written.get("audio_tokens")),
            cached=as_count(read.get("cached_tokens", cached)),
            cache_write=as_count(read.get("cache_write_tokens")),
            reasoning=as_count(written.get("reasoning_tokens")),
            cost=_charged(usage) if self._priced else None,
            terms={"service_tier": tier},
        )


def _charged(usage: dict[str, Json]) -> float | None:
    """What OpenRouter says that a call cost. With the user's own key, `cost` is only its fee."""
    charges: list[Json] = [usage.get("cost")]
    if usage.get("is_byok"):
        charges.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    known = all(isinstance(charge, int | float) and 0 <= charge < math.inf for charge in charges)
    return sum(charges) if known else None


def _continues(block: dict[str, Json], fragment: dict[str, Json]) -> bool:
    if "data" in fragment or any(block.get(key) != fragment.get(key) for key in ("type", "index")):
        return False
    if block.get("id") and fragment.get("id") and block["id"] != fragment["id"]:
        return False
    # A signed block is complete, so more text starts the next one.
    return not (block.get("signature") and fragment.get("text"))
