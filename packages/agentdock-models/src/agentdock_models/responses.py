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
from .citations import citation
from .exchange import ModelRequest, ToolSchema
from .failures import provider_error
from .metering import Tokens
from .options import ToolChoice
from .schemas import answer_format, function_schema
from .values import as_count, plain
from .wire import WireDriver, as_url, filename, without_last_reasoning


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

    def choice(self, choice: ToolChoice) -> Json:
        return {"type": "function", **choice} if isinstance(choice, dict) else choice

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
    for part in without_last_reasoning(parts):
        if part.type == "reasoning" and (data := part.provider_data):
            items += [data[key] for key in ("item", "silent_next") if key in data]
            follows = data.get("next", {})
            continue
        if part.type == "tool-call":
            items.append(function_call(part) | follows)
        elif part.type == "custom":
            items.append(part.data["item"])
        elif part.type == "text":
            phase = {"phase": part.provider_data["phase"]} if part.provider_data else {}
            items.append(_said(part.text, phase | follows))
        elif part.type == "image" and part.provider_data:
            items.append({**part.provider_data["item"], "result": part.data})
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
        self._led_here: Draft | None = None
        """The reasoning just before the item in progress."""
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
                reply.add(citation(event["annotation"], offset=reply.span()[0]))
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
        self._led_here = reasoning if reasoning and "item" in reasoning.native else None
        match item["type"]:
            case "reasoning":
                self._reasoning = self._reply.begin("reasoning")
                return
            case "function_call":
                call = self._reply.call(index=index, id=item.get("call_id"), name=item.get("name"), new=True)
                self._calls[index] = call
            case "message":
                self._reply.begin("text")
            case kind:  # One of OpenAI's own tools has begun. The item is whole only when it has ended.
                self._reply.show(self._custom(kind, item))
                return
        # OpenAI knows by this id that the reasoning still has the item that it led to.
        if self._led_here and item.get("id"):
            self._led_here.native["next"] = {"id": item["id"]}

    def _end(self, index: int, item: dict[str, Json]) -> None:
        self._reply.meter.charge_for(item)
        match item["type"]:
            case "reasoning" if self._reasoning and (item.get("encrypted_content") or item.get("content")):
                self._reply.count(len(item.get("encrypted_content") or ""))
                self._reasoning.native["item"] = {key: item[key] for key in item if key != "status"}
            case "function_call":
                if index not in self._calls:
                    self._begin(index, item)
                if not self._calls[index].pieces:
                    self._reply.call(index=index, arguments=item.get("arguments"))
            case "image_generation_call" if item.get("result"):
                media_type = f"image/{item.get('output_format') or 'png'}"
                own = self._reply.with_origin(
                    {"item": {key: item.get(key) for key in ("type", "id", "status")}}
                )
                self._reply.add(ImagePart(data=item["result"], media_type=media_type, provider_data=own))
            case "message":
                self._end_message(item)
            case "reasoning":
                pass
            case kind:  # The work of OpenAI's own tools, such as a web search.
                self._reply.add(self._custom(kind, item))

    def _end_message(self, item: dict[str, Json]) -> None:
        text = self._reply.open
        if text.kind == "text" and item.get("phase"):
            text.native["phase"] = item["phase"]
        if self._led_here and not any(piece.strip() for piece in text.pieces):
            # A blank text is no part of a request, but the reasoning before it is refused without it.
            self._led_here.native.pop("next", None)
            self._led_here.native["silent_next"] = item

    def _custom(self, kind: str, item: dict[str, Json]) -> CustomPart:
        return CustomPart(name=plain(kind), data=self._reply.with_origin({"item": item}))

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
