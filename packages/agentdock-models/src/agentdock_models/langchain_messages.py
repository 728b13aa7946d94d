"""Writes LangChain's messages, in the form from which each integration makes a faithful request."""

import mimetypes
import re
from base64 import b64decode

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from agentdock_contracts import ImagePart, Json, MediaPart, Part, Role, ToolCall, ToolResult, text_of

from .anthropic import IMAGE_TYPES, claude_takes
from .chat_completions import openai_block, openai_takes
from .responses import function_call
from .wire import filename, inline, joined_text, without_last_reasoning

_BEDROCK_DOCUMENT = re.compile(
    r"application/(pdf|msword|vnd\.ms-excel|.*(wordprocessingml\.document|spreadsheetml\.sheet))$"
)
_NOT_IN_BEDROCK_NAME = re.compile(r"[^A-Za-z0-9()\[\]-]+")


class Messages:
    """LangChain's standard blocks, for any chat model. A subclass knows one integration."""

    media_in_results = False

    def takes(self, part: MediaPart) -> bool:
        return True

    def encode(self, role: Role, parts: list[Part]) -> list[BaseMessage]:
        if role == "tool":
            return [self._result(part) for part in parts if part.type == "tool-result"]
        if role == "assistant":
            return [self.assistant(parts)]
        if all(part.type == "text" for part in parts):
            return [HumanMessage(joined_text(parts))]
        return [HumanMessage([self.block(part) for part in parts])]

    def finished(self, messages: list[BaseMessage]) -> list[BaseMessage]:
        """The messages after the changes that depend on the whole request."""
        return messages

    def block(self, part: Part) -> dict[str, Json]:
        """Text or media in a user's message."""
        if part.type != "image" and part.type != "audio" and part.type != "video" and part.type != "file":
            return {"type": "text", "text": text_of([part])}
        media_type, data = inline(part) or (part.media_type, None)
        source = {"base64": data} if data else {"url": part.url}
        block = {"type": part.type, **source, **({"mime_type": media_type} if media_type else {})}
        return {**block, "filename": filename(part)} if part.type == "file" else block

    def assistant(self, parts: list[Part]) -> AIMessage:
        extras: dict[str, Json] = {}
        for part in parts:
            data = _data(part)
            extras.update(data.get("kwargs", {}))
            if "field" in data and part.type == "reasoning":
                extras[data["field"]] = extras.get(data["field"], "") + part.text
        calls = [
            {"id": part.tool_call_id, "name": part.name, "args": part.input}
            for part in parts
            if part.type == "tool-call"
        ]
        native = any("block" in _data(part) for part in parts)
        # An empty string would reach the Responses API as an empty message.
        content: Json = self.said(parts) if native else text_of(parts) or []
        return AIMessage(content, tool_calls=calls, additional_kwargs=extras)

    def said(self, parts: list[Part]) -> list[dict[str, Json]]:
        """The blocks of a reply that has some of the provider's own, in their order."""
        blocks = []
        follows: dict[str, Json] = {}
        for part in parts:
            data = _data(part)
            if part.type == "text":
                blocks.append({"type": "text", "text": part.text, **data.get("block", {}), **follows})
            elif part.type == "tool-call":
                blocks += self.call(part, data.get("block", {}) | follows)
            elif "block" in data:
                blocks.append(data["block"])
            follows = data.get("next", {})
        return blocks

    def call(self, call: ToolCall, labels: dict[str, Json]) -> list[dict[str, Json]]:
        """A block that keeps a call's place. Without one, LangChain puts the call after all the others."""
        return []

    def _result(self, result: ToolResult) -> ToolMessage:
        media = [self.block(part) for part in result.media]
        return ToolMessage(
            [{"type": "text", "text": result.output}, *media] if media else result.output,
            tool_call_id=result.tool_call_id,
            status="error" if result.error_code else "success",
        )


class ChatMessages(Messages):
    """For `ChatOpenAI` and its subclasses, on Chat Completions."""

    def takes(self, part: MediaPart) -> bool:
        return openai_takes(part)

    def block(self, part: Part) -> dict[str, Json]:
        return openai_block(part)


class ResponsesMessages(ChatMessages):
    def takes(self, part: MediaPart) -> bool:
        return part.type != "audio" and openai_takes(part)

    def said(self, parts: list[Part]) -> list[dict[str, Json]]:
        return super().said(without_last_reasoning(parts))

    def call(self, call: ToolCall, labels: dict[str, Json]) -> list[dict[str, Json]]:
        return [function_call(call) | labels]


class AnthropicMessages(Messages):
    media_in_results = True

    def takes(self, part: MediaPart) -> bool:
        return claude_takes(part)

    def said(self, parts: list[Part]) -> list[dict[str, Json]]:
        return super().said(without_last_reasoning(parts))

    def call(self, call: ToolCall, labels: dict[str, Json]) -> list[dict[str, Json]]:
        return [
            {"type": "tool_use", "id": call.tool_call_id, "name": call.name, "input": call.input, **labels}
        ]


class BedrockMessages(AnthropicMessages):
    media_in_results = False

    def takes(self, part: MediaPart) -> bool:
        media_type, _ = inline(part) or ("", "")
        if part.type == "file":
            return _BEDROCK_DOCUMENT.match(media_type) is not None
        return media_type in IMAGE_TYPES or media_type.startswith("video/")

    def said(self, parts: list[Part]) -> list[dict[str, Json]]:
        blocks = super().said(parts)
        for at, block in enumerate(blocks):
            if redacted := block.get("reasoning_content", {}).get("redacted_content"):
                blocks[at] = {**block, "reasoning_content": {"redacted_content": b64decode(redacted)}}
        return blocks

    def encode(self, role: Role, parts: list[Part]) -> list[BaseMessage]:
        messages = super().encode(role, parts)
        if role == "user" and isinstance(blocks := messages[0].content, list) and not text_of(parts):
            blocks.append({"type": "text", "text": "[Attached above]"})  # A document can't come alone.
        return messages

    def finished(self, messages: list[BaseMessage]) -> list[BaseMessage]:
        """Bedrock refuses a dot in a document's name, and two documents with one name."""
        count = 0

        def named(block: Json) -> Json:
            nonlocal count
            if block["type"] != "file":
                return block
            count += 1
            name = _NOT_IN_BEDROCK_NAME.sub(" ", block["filename"][:150]).strip() or "file"
            return {**block, "filename": f"{name} ({count})"}

        return [
            HumanMessage([named(block) for block in message.content])
            if message.type == "human" and isinstance(message.content, list)
            else message
            for message in messages
        ]


class GeminiMessages(Messages):
    def block(self, part: Part) -> dict[str, Json]:
        block = super().block(part)
        if "url" not in block:
            return block
        # Given as a URL, it would be fetched from this machine. Given as a file, Google fetches it.
        media_type = block.get("mime_type") or mimetypes.guess_type(block["url"].partition("?")[0])[0]
        usual = {
            "image": "image/jpeg",
            "audio": "audio/mpeg",
            "video": "video/mp4",
            "file": "application/pdf",
        }
        return {"type": "file", "file_id": block["url"], "mime_type": media_type or usual[part.type]}

    def assistant(self, parts: list[Part]) -> AIMessage:
        """Only as Gemini's own parts do all the signatures get through LangChain."""
        message = super().assistant(parts)
        own = [value for part in parts if (value := _gemini_part(part))]
        message.content = [{"type": "non_standard", "value": value} for value in own]
        message.response_metadata = {"output_version": "v1", "model_provider": "google_genai"}
        return message


def _gemini_part(part: Part) -> dict[str, Json] | None:
    block = _data(part).get("block", {})
    extras = block.get("extras", {})
    value: dict[str, Json]
    match part.type, block.get("type"):
        case "text", _:
            value = {"text": text_of([part])}
        case "image", _ if isinstance(part, ImagePart) and (held := inline(part)):
            value = {"inline_data": {"mime_type": held[0], "data": b64decode(held[1])}}
        case _, "thinking":
            value = {"text": block.get("thinking") or "", "thought": True}
        case _, "executable_code":
            value = {"executable_code": {"code": block["executable_code"], "language": block["language"]}}
        case _, "code_execution_result":
            outcome = "OUTCOME_OK" if block.get("outcome") == 1 else "OUTCOME_FAILED"
            value = {"code_execution_result": {"output": block["code_execution_result"], "outcome": outcome}}
        case _, "server_tool_call":
            value = {"tool_call": {"id": block["id"], "args": block["args"], **_tool_type(block["name"])}}
        case _, "server_tool_result":
            answer = {"id": block["tool_call_id"], "response": block["output"]}
            value = {"tool_response": answer | _tool_type(extras["block_type"])}
        case _:
            return None
    signature = block.get("signature") or extras.get("signature")
    return value | {"thought_signature": b64decode(signature)} if signature else value


def _tool_type(name: str) -> dict[str, str]:
    # LangChain gives this name to a step that has no type.
    return {} if name == "media_processing" else {"tool_type": name.upper()}


def _data(part: Part) -> dict[str, Json]:
    data: dict[str, Json] = part.data if part.type == "custom" else getattr(part, "provider_data", None) or {}
    return data
