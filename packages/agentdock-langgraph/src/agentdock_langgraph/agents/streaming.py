"""From an agent's events to the protocol's."""

from collections.abc import Iterator, Sequence

from agentdock_contracts import AgentEvent, ApprovalRequest, Part, text_of
from agentdock_contracts.langchain_format import (
    chat_message,
    interrupt_of,
    last_chunk,
    result_of,
    text_chunk,
    tool_message,
)
from agentdock_server import Chunk, GraphRun, Json

MODES = ("values", "updates", "messages", "messages-tuple", "tools", "custom", "lifecycle")
"""There are no subgraphs, so `lifecycle` has nothing to tell."""

_NODES = {"ai": "model", "tool": "tools"}


class EventTranslator:
    """One attempt's events, in the modes that the run asks for."""

    def __init__(self, run: GraphRun, messages: list[Json]) -> None:
        self._modes = set(run.stream_mode)
        self._metadata = {"run_id": run.run_id, "thread_id": run.scope.thread_id}
        self._messages = {message["id"]: message for message in messages}
        self._reply: Json = next((each for each in reversed(messages) if each["type"] == "ai"), {})
        self._announced: set[str] = set()
        self._draft = {"text": "", "reasoning": ""}

    def values(self, **more: object) -> Iterator[Chunk]:
        if "values" in self._modes:
            yield Chunk("values", {"messages": list(self._messages.values()), **more})

    def tell(self, event: AgentEvent) -> Iterator[Chunk]:
        match event.type:
            case "message.started":
                self._draft = {"text": "", "reasoning": ""}
            case "message.part.delta":
                yield from self._delta(event.message_id, event.part)
            case "message.completed" if event.role == "user":
                # Only in the values, since clients take the other modes for the agent's words.
                steered = chat_message(event.message_id, event.role, event.content, event.status)
                self._messages.setdefault(event.message_id, steered)
                yield from self.values()
            case "message.completed" if event.status != "discarded":
                self._reply = chat_message(event.message_id, event.role, event.content, event.status)
                if "messages-tuple" in self._modes:
                    yield Chunk("messages", (last_chunk(self._reply), self._source("ai")))
                yield from self._add(self._reply, streamed=True)
            case "tool.called":
                yield from self._tool(
                    "on_tool_start", event.tool_call.tool_call_id, input=event.tool_call.input
                )
            case "interrupt.resolved":
                for call in self._reply["tool_calls"]:
                    yield from self._tool("on_tool_start", call["id"], input=call["args"])
            case "tool.progress":
                text = text_of(event.content)
                yield from self._tool("on_tool_event", event.tool_call_id, data=text)
                if "custom" in self._modes:
                    yield Chunk("custom", {"tool_call_id": event.tool_call_id, "progress": text})
            case "tool.completed":
                message = tool_message(event.result, self._reply["id"])
                yield from self._tool("on_tool_end", event.result.tool_call_id, output=message)
                yield from self._add(message)
            case "tool.failed":
                error = event.error
                yield from self._tool("on_tool_error", error.tool_call_id, error=error.message)
                yield from self._add(tool_message(result_of(error), self._reply["id"]))

    def conclude(self, messages: list[Json], pending: Sequence[ApprovalRequest]) -> Iterator[Chunk]:
        """Bring the client to the stored transcript, whatever the events left out."""
        for message in messages:
            if message["id"] not in self._messages and message["type"] in _NODES:
                yield from self._add(message)
        if list(self._messages.values()) != messages:
            self._messages = {message["id"]: message for message in messages}
            yield from self.values()
        if pending:
            interrupts = [interrupt_of(pending)]
            if "updates" in self._modes:
                yield Chunk("updates", {"__interrupt__": interrupts})
            yield from self.values(__interrupt__=interrupts)

    def _delta(self, message_id: str, part: Part) -> Iterator[Chunk]:
        if part.type != "text" and part.type != "reasoning":
            return
        if "messages-tuple" in self._modes:
            yield Chunk("messages", (text_chunk(message_id, **{part.type: part.text}), self._source("ai")))
        if "messages" in self._modes:
            self._draft[part.type] += part.text
            yield from self._whole("messages/partial", text_chunk(message_id, **self._draft) | {"type": "ai"})

    def _add(self, message: Json, *, streamed: bool = False) -> Iterator[Chunk]:
        self._messages[message["id"]] = message
        if "messages-tuple" in self._modes and not streamed:
            yield Chunk("messages", (message, self._source(message["type"])))
        if "messages" in self._modes:
            yield from self._whole("messages/complete", message)
        if "updates" in self._modes:
            yield Chunk("updates", {_NODES[message["type"]]: {"messages": [message]}})
        yield from self.values()

    def _whole(self, event: str, message: Json) -> Iterator[Chunk]:
        if message["id"] not in self._announced:
            self._announced.add(message["id"])
            yield Chunk("messages/metadata", {message["id"]: {"metadata": self._source(message["type"])}})
        yield Chunk(event, [message])

    def _tool(self, event: str, call_id: str, **fields: object) -> Iterator[Chunk]:
        if "tools" in self._modes:
            name = next((call["name"] for call in self._reply["tool_calls"] if call["id"] == call_id), "")
            yield Chunk("tools", {"event": event, "toolCallId": call_id, "name": name, **fields})

    def _source(self, kind: str) -> Json:
        return {**self._metadata, "langgraph_node": _NODES[kind]}
