"""OpenAI's Responses protocol, which its newest models need in order to reason between tool calls."""

from collections.abc import Mapping

from pydantic_core import to_json

from agentdock_contracts import (
    CustomPart,
    ImagePart,
    Json,
    MediaPart,
    Part,
    Role,
    ToolCall,
    ToolResult,
    text_of,
)

from .assembler import Assembler, Draft
from .exchange import ModelRequest, ToolSchema
from .failures import provider_error
from .metering import Tokens
from .schemas import answer_format, function_schema
from .values import as_count, plain
from .wire import WireDriver, as_url, citation, filename


class ResponsesDriver(WireDriver):
    """Stores nothing at OpenAI: reasoning comes encrypted, stays in the session and is sent back."""

    messages_key = "input"
    media_in_results = True
    defaults: Mapping[str, Json] = {"store": False}

    def tool(self, tool: ToolSchema) -> dict[str, Json]:
        # Left to itself, this API rewrites the schema to be strict, which makes optional fields required.
        return {"type": "function", **function_schema(tool)["function"], "strict": False}

    def extra(self, request: ModelRequest) -> dict[str, Json]:
        wanted = answer_format(request.output_schema)
        text = {**self.params.get("text", {}), "format": {"type": "json_schema", **wanted}}
        return {"text": text} if wanted else {}

    def takes(self, part: MediaPart) -> bool:
        return part.type in ("image", "file")

    def messages(self, role: Role, parts: list[Part]) -> list[dict[str, Json]]:
        if role == "tool":
            return [_output(part) for part in parts if part.type == "tool-result"]
        if role == "assistant":
            return _items(parts)
        return [{"role": role, "content": [_content(part) for part in parts]}]

    async def stream(self, request: ModelRequest, reply: Assembler) -> None:
        await self.post(request, reply, _Reader(reply).read)


def _items(parts: list[Part]) -> list[dict[str, Json]]:
    items: list[dict[str, Json]] = []
    follows: dict[str, Json] = {}
    for part, after in zip(parts, [*parts[1:], None], strict=True):
        if part.type == "reasoning" and part.provider_data:
            # OpenAI refuses reasoning that leads to nothing.
            items += [part.provider_data["item"]] if after and "item" in part.provider_data else []
            follows = part.provider_data.get("next", {})
            continue
        if part.type == "tool-call":
            items.append(function_call(part) | follows)
        elif part.type == "custom":
            items.append(part.data["item"])
        elif part.type == "text":
            items.append(_said(part.text, follows))
        follows = {}
    return items


def function_call(call: ToolCall) -> dict[str, Json]:
    """A call as an item of a request."""
    arguments = to_json(call.input).decode()
    return {"type": "function_call", "call_id": call.tool_call_id, "name": call.name, "arguments": arguments}


def _said(text: str, follows: dict[str, Json]) -> dict[str, Json]:
    if "id" not in follows:
        return {"role": "assistant", "content": text, **follows}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **follows}


def _output(result: ToolResult) -> dict[str, Json]:
    media = [_content(part) for part in result.media]
    output = [{"type": "input_text", "text": result.output}, *media] if media else result.output
    return {"type": "function_call_output", "call_id": result.tool_call_id, "output": output}


def _content(part: Part) -> dict[str, Json]:
    match part.type:
        case "image":
            return {"type": "input_image", "image_url": as_url(part), "detail": "auto"}
        case "file" if part.url and not part.url.startswith("data:"):
            return {"type": "input_file", "file_url": part.url}
        case "file":
            return {"type": "input_file", "filename": filename(part), "file_data": as_url(part)}
    return {"type": "input_text", "text": text_of([part])}


class _Reader:
    """Reads the events of one response."""

    def __init__(self, reply: Assembler) -> None:
        self._reply = reply
        self._reasoning: Draft | None = None
        self._calls: dict[int, Draft] = {}

    def read(self, event: Json) -> None:
        reply = self._reply
        match event.get("type"):
            case "response.output_text.delta" if event["delta"]:
                reply.delta("text", event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" if event["delta"]:
                reply.delta("reasoning", event["delta"])
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                reply.delta("reasoning", "\n\n")
            case "response.refusal.delta" if event["delta"]:
                reply.delta("text", event["delta"])
                reply.blocked = True
            case "response.function_call_arguments.delta":
                reply.call(index=event["output_index"], arguments=event["delta"])
            case "response.output_text.annotation.added":
                reply.add(citation(event["annotation"]))
            case "response.output_item.added":
                self._begin(event["output_index"], event["item"])
            case "response.output_item.done":
                self._end(event["output_index"], event["item"])
            case "response.completed" | "response.incomplete":
                self._finish(event["response"])
            case "response.failed":
                raise provider_error(event["response"].get("error") or "The response failed.")
            case "error" | None if event.get("error") or event.get("message"):
                raise provider_error(event)

    def _begin(self, index: int, item: dict[str, Json]) -> None:
        reasoning, self._reasoning = self._reasoning, None
        match item["type"]:
            case "reasoning":
                self._reasoning = self._reply.begin("reasoning")
                return
            case "function_call":
                call = self._reply.call(index=index, id=item.get("call_id"), name=item.get("name"), new=True)
                self._calls[index] = call
            case "message":
                self._reply.begin("text")
            case _:
                return
        # OpenAI knows by this id that the reasoning still has the item that it led to.
        if reasoning and "item" in reasoning.native:
            reasoning.native["next"] = {key: item[key] for key in ("id", "phase") if item.get(key)}

    def _end(self, index: int, item: dict[str, Json]) -> None:
        self._reply.meter.charge_for(item)
        match item["type"]:
            case "reasoning" if self._reasoning and item.get("encrypted_content"):
                self._reply.count(len(item["encrypted_content"]))
                self._reasoning.native["item"] = {key: item[key] for key in item if key != "status"}
            case "function_call":
                if index not in self._calls:
                    self._begin(index, item)
                if not self._calls[index].pieces:
                    self._reply.call(index=index, arguments=item.get("arguments"))
            case "image_generation_call" if item.get("result"):
                media_type = f"image/{item.get('output_format') or 'png'}"
                self._reply.add(ImagePart(data=item["result"], media_type=media_type))
            case "reasoning" | "message" | "image_generation_call":
                pass
            case kind:  # The work of OpenAI's own tools, such as a web search.
                self._reply.add(CustomPart(name=plain(kind), data=self._reply.with_origin({"item": item})))

    def _finish(self, response: dict[str, Json]) -> None:
        if usage := response.get("usage"):
            read = usage.get("input_tokens_details") or {}
            tokens = Tokens(
                input=as_count(usage.get("input_tokens")),
                output=as_count(usage.get("output_tokens")),
                cached=as_count(read.get("cached_tokens")),
                cache_write=as_count(read.get("cache_write_tokens")),
                reasoning=as_count((usage.get("output_tokens_details") or {}).get("reasoning_tokens")),
                terms={"service_tier": response.get("service_tier")},
            )
            self._reply.report(tokens)
        details = response.get("incomplete_details") or {}
        self._reply.finish(details.get("reason") or response.get("status") or "completed")
