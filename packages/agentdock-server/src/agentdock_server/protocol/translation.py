"""From a run's log to the newer protocol's events."""

from collections.abc import Iterator, Sequence
from json import loads
from typing import Any, NamedTuple

from ..encoding import Json
from ..engine.log import END, Event
from ..engine.run import Run
from .blocks import MessageBlocks

_ROLES = {"AIMessageChunk": "ai", "ai": "ai", "human": "human", "system": "system"}
_TOOL_EVENTS = {
    "on_tool_start": ("tool-started", "input", "input"),
    "on_tool_event": ("tool-output-delta", "delta", "data"),
    "on_tool_end": ("tool-finished", "output", "output"),
    "on_tool_error": ("tool-error", "message", "error"),
}


class ProtocolEvent(NamedTuple):
    """An event of the newer protocol."""

    method: str
    data: Any
    namespace: Sequence[str] = ()
    node: str | None = None


class _Message(NamedTuple):
    blocks: MessageBlocks
    namespace: Sequence[str]
    node: str | None

    def notices(self, events: Iterator[Json]) -> Iterator[ProtocolEvent]:
        return (ProtocolEvent("messages", data, self.namespace, self.node) for data in events)


class Translation:
    """One attempt at a run. Every reader numbers its events alike, whatever it subscribed to."""

    def __init__(self, run: Run | None) -> None:
        self.run = run
        self.run_id = run.run_id if run else ""
        self._seq = 0
        self._open: dict[str, _Message] = {}
        self._has_checkpoints = False
        self._held: ProtocolEvent | None = None

    def translate(self, event: Event) -> Iterator[tuple[int, ProtocolEvent]]:
        """Each with its `seq`, which stays among the ids of the attempt's log."""
        mode, *namespace = event.name.split("|")
        data = loads(event.data)
        if mode == END:
            self.run_id = data["run_id"]
        notices = list(self._in_order(mode, data, namespace))
        first = event.id + 1 - len(notices) if mode == END else max(self._seq + 1, event.id)
        self._seq = first + len(notices) - 1
        return enumerate(notices, first)

    def _in_order(self, mode: str, data: Any, namespace: list[str]) -> Iterator[ProtocolEvent]:
        """A graph sends its values before their checkpoint, and clients need them just after it."""
        held, self._held = self._held, None
        if mode == "checkpoints":
            self._has_checkpoints = True
            yield ProtocolEvent(mode, _checkpoint(data), namespace)
        if held:
            yield held
        if mode == "values":
            yield from self._settle(data, namespace)
            if isinstance(data, dict) and "__interrupt__" in data:
                del data["__interrupt__"]
                if not data:
                    return
            if self._has_checkpoints:
                self._held = ProtocolEvent(mode, data, namespace)
            else:
                yield ProtocolEvent(mode, data, namespace)
        elif mode == "messages":
            yield from self._message(data[0], data[1], namespace)
        elif mode == "metadata":
            yield from self._begin()
        elif mode == END:
            yield from self._end(data)
        else:
            yield from _plain(mode, data, namespace)

    def _begin(self) -> Iterator[ProtocolEvent]:
        yield self._lifecycle("running")
        resume = (self.run.kwargs["command"] or {}).get("resume") if self.run else None
        if self.run and resume is not None:
            seen = list(self.run.seen_interrupts)
            named = [each for each in seen if isinstance(resume, dict) and each in resume]
            if answered := named or (seen if len(seen) == 1 else []):
                yield ProtocolEvent("input.answered", {"interrupt_ids": answered})

    def _end(self, end: Json) -> Iterator[ProtocolEvent]:
        for message in self._open.values():
            yield from message.notices(message.blocks.abandon())
        self._open.clear()
        if end["error"]:
            yield self._lifecycle("failed", error=end["error"]["message"] or end["error"]["error"])
            return
        for interrupt in end["interrupts"]:
            # The JS client reads `payload`, and the Python client `value`.
            value = interrupt["value"]
            yield ProtocolEvent(
                "input.requested", {"interrupt_id": interrupt["id"], "payload": value, "value": value}
            )
        done = end["status"] == "success" and not end["interrupts"] and not end["next"]
        yield self._lifecycle("completed" if done else "interrupted")

    def _lifecycle(self, event: str, **fields: str) -> ProtocolEvent:
        named = {"graph_name": self.run.graph_id} if self.run else {}
        return ProtocolEvent("lifecycle", {"event": event, **named, **fields})

    def _message(self, given: Json, metadata: Json, namespace: list[str]) -> Iterator[ProtocolEvent]:
        """A tool's result is told on the channels `tools` and `values`."""
        role, partial = _ROLES.get(given.get("type", "")), given.get("type") == "AIMessageChunk"
        if role is None:
            return
        message_id = given.get("id") or f"{self.run_id}-{metadata.get('langgraph_checkpoint_ns')}"
        message = self._open.get(message_id)
        is_new = message is None
        if message is None:
            message = _Message(MessageBlocks(message_id), namespace, metadata.get("langgraph_node"))
            self._open[message_id] = message
            yield from message.notices(message.blocks.start(role, metadata))
        if partial or is_new:
            yield from message.notices(message.blocks.add(given))
        if not partial or given.get("chunk_position") == "last":
            yield from message.notices(self._open.pop(message_id).blocks.finish())

    def _settle(self, values: Any, namespace: list[str]) -> Iterator[ProtocolEvent]:
        """When a step ends, a message that had no last chunk is either in the state or was given up."""
        for message_id in [key for key, message in self._open.items() if message.namespace == namespace]:
            message = self._open.pop(message_id)
            listed = values.get("messages") if isinstance(values, dict) else None
            kept = not isinstance(listed, list) or any(
                isinstance(each, dict) and each.get("id") == message_id for each in listed
            )
            yield from message.notices(message.blocks.finish() if kept else message.blocks.abandon())


def _plain(mode: str, data: Any, namespace: list[str]) -> Iterator[ProtocolEvent]:
    """The modes whose events don't depend on each other."""
    if mode == "updates" and isinstance(data, dict):
        for node in [node for node in data if not node.startswith("__")]:
            yield ProtocolEvent(mode, {"node": node, "values": data[node] or {}}, namespace, node)
    elif mode == "tools" and data["event"] in _TOOL_EVENTS:
        event, field, source = _TOOL_EVENTS[data["event"]]
        fields = {"tool_call_id": data["toolCallId"], "tool_name": data["name"], field: data.get(source)}
        yield ProtocolEvent(mode, {"event": event, **fields}, namespace)
    elif mode == "custom":
        named = isinstance(data, dict) and data.keys() == {"name", "payload"}
        yield ProtocolEvent(mode, data if named else {"payload": data}, namespace)
    elif mode == "lifecycle" and namespace:
        fields = {"event": data["event"], "graph_name": namespace[-1].partition(":")[0]}
        if error := data.get("error"):
            fields["error"] = error["message"]
        if call_id := data.get("tool_call_id"):
            fields["cause"] = {"type": "toolCall", "tool_call_id": call_id}
        yield ProtocolEvent(mode, fields, namespace)
    elif mode == "tasks":
        yield ProtocolEvent(mode, data, namespace)


def _checkpoint(data: Json) -> Json:
    parent, metadata = data.get("parent_checkpoint"), data.get("metadata") or {}
    return {
        "id": (data.get("checkpoint") or {}).get("checkpoint_id"),
        **({"parent_id": parent["checkpoint_id"]} if parent else {}),
        "step": metadata.get("step"),
        "source": metadata.get("source"),
    }
