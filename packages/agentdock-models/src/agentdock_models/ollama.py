"""Ollama's own chat protocol.

Its Python client and `ChatOllama` rewrite tool schemas and arguments, and can't turn off the server's
silent cutting of long prompts, so this driver writes the requests itself.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from agentdock_contracts import ImagePart, Json, MediaPart, Part, Role, text_of

from .assembler import Assembler
from .exchange import ModelRequest, ToolSchema
from .failures import provider_error
from .metering import Tokens
from .schemas import ollama_schema
from .values import as_count
from .wire import WireDriver, inline, joined_text


class OllamaDriver(WireDriver):
    """Speaks to `/api/chat`."""

    # By default the server drops the oldest messages, or the oldest tokens, of whatever doesn't fit.
    defaults: Mapping[str, Json] = {"truncate": False, "shift": False}

    def known_window(self) -> int | None:
        # What the model could take is beside the point: the server loads it with a window of its own choice.
        return as_count(self.params.get("options", {}).get("num_ctx")) or None

    def tool(self, tool: ToolSchema) -> dict[str, Json]:
        return ollama_schema(tool)

    def takes(self, part: MediaPart) -> bool:
        return part.type == "image" and _image(part) is not None

    def messages(self, role: Role, parts: list[Part]) -> list[dict[str, Json]]:
        if role == "tool":
            return [
                {
                    "role": role,
                    "content": part.output,
                    "tool_name": part.name,
                    "tool_call_id": part.tool_call_id,
                }
                for part in parts
                if part.type == "tool-result"
            ]
        extras = {
            "images": [_image(part) for part in parts if part.type == "image"],
            "thinking": "".join([part.text for part in parts if part.type == "reasoning"]),
            "tool_calls": [
                {"id": part.tool_call_id, "function": {"name": part.name, "arguments": part.input}}
                for part in parts
                if part.type == "tool-call"
            ],
        }
        content = text_of(parts) if role == "assistant" else joined_text(parts)
        return [{"role": role, "content": content, **{key: value for key, value in extras.items() if value}}]

    async def stream(self, request: ModelRequest, reply: Assembler) -> None:
        if self._tool_choice == "none":  # The protocol has no such field.
            request = replace(request, tools=())
        await self.post(request, reply, partial(_read, reply))


def _image(part: ImagePart) -> str | None:
    """The image as base64. Ollama fetches no URLs, and neither do we."""
    return held[1] if (held := inline(part)) else None


def _read(reply: Assembler, chunk: Json) -> None:
    if chunk.get("error"):
        raise provider_error(chunk)
    message = chunk.get("message") or {}
    if thinking := message.get("thinking"):
        reply.delta("reasoning", thinking)
        reply.open.native["field"] = "thinking"
    if text := message.get("content"):
        reply.delta("text", text)
    for call in message.get("tool_calls") or ():
        function = call.get("function") or {}
        reply.call(
            id=call.get("id"), name=function.get("name"), arguments=function.get("arguments"), new=True
        )
    if chunk.get("done"):
        tokens = Tokens(
            input=as_count(chunk.get("prompt_eval_count")), output=as_count(chunk.get("eval_count"))
        )
        reply.report(tokens)
        reply.finish(chunk.get("done_reason") or "stop")
