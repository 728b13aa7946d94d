"""Writes the requests of Anthropic's Messages protocol."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime

from agentdock_contracts import Json, MediaPart, Message, Part, Role, ToolResult, clean_text, text_of

from .anthropic_events import EventReader
from .assembler import Assembler
from .exchange import ModelRequest, ToolSchema
from .options import ToolChoice
from .schemas import closed_schema, function_schema
from .wire import WireDriver, inline, without_last_reasoning

IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_ENFORCES_SCHEMAS = re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9])(?!\d)")


class AnthropicDriver(WireDriver):
    """Speaks to `/v1/messages`."""

    media_in_results = True
    _citations = False

    def cite_documents(self) -> None:
        """Ask for citations of each PDF. Call it before the first request."""
        self._citations, self.variant = True, "citations"

    def tool(self, tool: ToolSchema) -> dict[str, Json]:
        function = function_schema(tool)["function"]
        schema = {"type": "object", **function.pop("parameters")}
        return {**function, "input_schema": schema}

    def choice(self, choice: ToolChoice) -> Json:
        if isinstance(choice, dict):
            return {"type": "tool", **choice}
        return {"type": "any" if choice == "required" else choice}

    def system(self, prompt: str, control: dict[str, str] | None) -> None:
        return None

    def extra(self, request: ModelRequest) -> dict[str, Json]:
        fields: dict[str, Json] = {}
        if request.system_prompt and not request.system_prompt.isspace():
            # Tools and the system prompt come first, so all of an agent's sessions share this entry.
            mark = {"cache_control": self.cache_control} if self.cache_control and request.cacheable else {}
            fields["system"] = [{"type": "text", "text": clean_text(request.system_prompt), **mark}]
        if self._own_tools:
            if "container" not in self.params and (
                container := self._container(request.conversation.messages)
            ):
                fields["container"] = container
        elif schema := self._answer_schema(request):
            wanted = {"type": "json_schema", "schema": schema}
            fields["output_config"] = {**self.params.get("output_config", {}), "format": wanted}
        return fields

    def _answer_schema(self, request: ModelRequest) -> dict[str, Json] | None:
        """Anthropic refuses a format together with citations, which its own tools give too."""
        if not request.output_schema or self._citations or not _ENFORCES_SCHEMAS.search(self.name):
            return None
        return closed_schema(request.output_schema)

    def _container(self, messages: list[Message]) -> str | None:
        """The container in which Anthropic last ran code for this conversation, while it lasts."""
        for part in (part for message in reversed(messages) for part in reversed(message.content)):
            data = part.data if part.type == "custom" else getattr(part, "provider_data", None)
            if isinstance(data, dict) and data.get("origin") == self.origin and "container" in data:
                container = data["container"]
                lasts = datetime.fromisoformat(container["expires_at"]) > datetime.now(UTC)
                return str(container["id"]) if lasts else None
        return None

    def takes(self, part: MediaPart) -> bool:
        return claude_takes(part)

    def messages(self, role: Role, parts: list[Part]) -> list[dict[str, Json]]:
        if role == "assistant":
            return [{"role": role, "content": _said(without_last_reasoning(parts))}]
        blocks = [self._result(part) if part.type == "tool-result" else self._block(part) for part in parts]
        return [{"role": "user", "content": blocks}]

    def _result(self, result: ToolResult) -> dict[str, Json]:
        content: Json = result.output
        if result.media:
            text = [{"type": "text", "text": content}] if content.strip() else []
            content = [*text, *map(self._block, result.media)]
        failed = {"is_error": True} if result.error_code else {}
        return {"type": "tool_result", "tool_use_id": result.tool_call_id, "content": content, **failed}

    def _block(self, part: Part) -> dict[str, Json]:
        if part.type != "image" and part.type != "file":
            return {"type": "text", "text": text_of([part])}
        source = {"type": "url", "url": part.url}
        if held := inline(part):
            source = {"type": "base64", "media_type": held[0], "data": held[1]}
        if part.type == "image":
            return {"type": "image", "source": source}
        title = {"title": part.filename[:500]} if part.filename else {}
        cited = {"citations": {"enabled": True}} if self._citations else {}
        return {"type": "document", "source": source, **title, **cited}

    async def stream(self, request: ModelRequest, reply: Assembler) -> None:
        reader = EventReader(reply, signs="claude" in self.name)
        try:
            await self.post(request, reply, reader.read)
            while reader.paused:
                reader.paused = False
                await self._resume(request, reply, reader)
        finally:
            reader.report_usage()

    async def _resume(self, request: ModelRequest, reply: Assembler, reader: EventReader) -> None:
        """Send a paused reply back, so that Anthropic goes on with it."""
        blocks = _said(without_last_reasoning(reply.resume()))
        if blocks and blocks[-1]["type"] == "text":  # A request can't end in white space.
            blocks[-1]["text"] = blocks[-1]["text"].rstrip()
        fields = {"container": reader.container} if reader.container else {}
        begun = [{"role": "assistant", "content": blocks}] if blocks else []
        await self.post(request, reply, reader.read, begun=begun, fields=fields)


def claude_takes(part: MediaPart) -> bool:
    """Whether Claude reads this media. It finds the type of what is at a URL by itself."""
    held = inline(part)
    media_type = held[0] if held else part.media_type
    if part.type == "image":
        return not held or media_type in IMAGE_TYPES
    return part.type == "file" and media_type in (None, "application/pdf")


def default_max_tokens(name: str) -> int:
    """Anthropic needs the field. This is as much as every model of the generation allows."""
    return 4_096 if re.search("claude-3-(?!7)", name) else 32_000


def _said(parts: list[Part]) -> list[dict[str, Json]]:
    """A reply's blocks, in the order in which they came."""
    blocks = []
    for part in parts:
        data: Mapping[str, Json] = getattr(part, "provider_data", None) or {}
        fields = data.get("block", {})
        match part.type:
            case "text" if part.text.strip():
                blocks.append({"type": "text", "text": part.text, **fields})
            case "reasoning" if fields:
                blocks.append(fields if "data" in fields else {**fields, "thinking": part.text})
            case "tool-call":
                call = {"type": "tool_use", "id": part.tool_call_id, "name": part.name, "input": part.input}
                blocks.append(call | fields)
            case "custom":
                blocks.append(part.data["block"])
    return blocks
