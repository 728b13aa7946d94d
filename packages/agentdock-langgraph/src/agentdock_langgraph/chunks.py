"""From what LangGraph streams to the protocol's events."""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import BaseMessageChunk, message_chunk_to_message

from agentdock_server import Chunk, GraphRun, Json, public_error

from .failures import ToolErrors, error_text
from .states import checkpoint_of, interrupts_of

Namespace = tuple[str, ...]

_SOURCES = {"messages-tuple": "messages", "lifecycle": "tasks"}
_TOOL_EVENTS = {
    "tool-started": ("on_tool_start", "input", "input"),
    "tool-output-delta": ("on_tool_event", "data", "delta"),
    "tool-finished": ("on_tool_end", "output", "output"),
    "tool-error": ("on_tool_error", "error", "message"),
}


class Translator:
    """Translates one run's stream."""

    def __init__(self, run: GraphRun) -> None:
        self._run = run
        self._wanted = set(run.stream_mode)
        self._messages: dict[str, Any] = {}
        self._tool_names: dict[str, str] = {}
        self._tool_calls: dict[str, str] = {}
        self._open: dict[str, list[Namespace]] = {}
        self.modes = sorted({_SOURCES.get(mode, mode) for mode in self._wanted - {"events"}}) or ["values"]
        """What to ask LangGraph for."""
        self.subgraphs = run.subgraphs or "lifecycle" in self._wanted
        self.tool_errors = ToolErrors() if "tools" in self._wanted else None
        """A callback for the run, if it needs one."""

    def translate(self, item: Any) -> Iterator[Chunk]:
        namespace, (mode, data) = item[0] if self.subgraphs else (), item[-2:]
        if mode == "tasks" and "lifecycle" in self._wanted:
            yield from self._lifecycle(namespace, data)
        if namespace and not self._run.subgraphs:
            return
        if mode == "messages":
            yield from self._message(namespace, *data)
        elif mode in self._wanted:
            yield Chunk(mode, self._payload(mode, data), namespace)

    def _payload(self, mode: str, data: Any) -> Any:
        if mode in ("values", "updates") and isinstance(data, dict) and "__interrupt__" in data:
            return {**data, "__interrupt__": interrupts_of(data["__interrupt__"])}
        data = self._screened(mode, data)
        return self._tool_event(data) if mode == "tools" else data

    def root_event(self, event: Json) -> Chunk:
        """The mode `events` repeats each item of the other modes, and may tell no more than they do."""
        *place, data = event["data"]["chunk"]
        return Chunk("events", {**event, "data": {"chunk": (*place, self._screened(place[-1], data))}})

    def _screened(self, mode: str, data: Any) -> Any:
        """Without what is the server's alone: the text of a library's exception, and a whole config."""
        if mode == "checkpoints":
            return _checkpoint(data)
        if mode == "tasks":
            return _task(data)
        if mode == "debug":
            return {
                **data,
                "payload": (_checkpoint if data["type"] == "checkpoint" else _task)(data["payload"]),
            }
        if mode == "tools" and self.tool_errors and data["event"] == "tool-error":
            return {**data, "message": self.tool_errors.public(data["message"])}
        return data

    def _message(self, namespace: Namespace, message: Any, metadata: Json) -> Iterator[Chunk]:
        if "messages-tuple" in self._wanted:
            yield Chunk("messages", (message, metadata), namespace)
        if "messages" not in self._wanted:
            return
        earlier = self._messages.get(message.id)
        if earlier is None:
            yield Chunk("messages/metadata", {message.id: {"metadata": metadata}}, namespace)
        partial = isinstance(message, BaseMessageChunk)
        whole = earlier + message if partial and isinstance(earlier, BaseMessageChunk) else message
        self._messages[message.id] = whole
        event = "messages/partial" if partial else "messages/complete"
        yield Chunk(event, [message_chunk_to_message(whole)], namespace)

    def _tool_event(self, data: Json) -> Json:
        event, field, source = _TOOL_EVENTS[data["event"]]
        call_id = data["tool_call_id"]
        name = self._tool_names.setdefault(call_id, data.get("tool_name", ""))
        return {"event": event, "toolCallId": call_id, "name": name, field: data.get(source)}

    def _lifecycle(self, namespace: Namespace, task: Json) -> Iterator[Chunk]:
        """A subgraph starts with its first task, and ends with the task that called it."""
        if "result" in task:
            end: Json = {"event": "interrupted" if task["interrupts"] else "completed"}
            if error := task["error"]:
                end = {"event": "failed", "error": public_error(error)}
            for inner in self._open.pop(task["id"], ()):
                yield self._milestone(inner, task["id"], end)
            return
        if call_id := _tool_call_id(task.get("input")):
            self._tool_calls[task["id"]] = call_id
        caller = next((part.partition(":")[2] for part in reversed(namespace) if ":" in part), None)
        if caller and namespace not in self._open.setdefault(caller, []):
            self._open[caller].append(namespace)
            yield self._milestone(namespace, caller, {"event": "started"})

    def fail(self, error: Exception) -> Iterator[Chunk]:
        """Ends the subgraphs that the run's failure left open."""
        end = {"event": "failed", "error": public_error(error)}
        for caller, namespaces in reversed(self._open.items()):
            for namespace in namespaces:
                yield self._milestone(namespace, caller, end)

    def _milestone(self, namespace: Namespace, caller: str, data: Json) -> Chunk:
        cause = {"tool_call_id": self._tool_calls[caller]} if caller in self._tool_calls else {}
        return Chunk("lifecycle", {**data, "namespace": namespace, **cause}, namespace)


def _tool_call_id(given: Any) -> str | None:
    """The call that a tool node was sent, if it was sent exactly one."""
    call = given[0] if isinstance(given, list) and len(given) == 1 else None
    call = given.get("tool_call") if isinstance(given, dict) else call
    return call.get("id") if isinstance(call, dict) and "args" in call else None


def _checkpoint(payload: Json) -> Json:
    """LangGraph's configs hold callbacks and the user, so only the address is sent."""
    own, parent = checkpoint_of(payload["config"]), checkpoint_of(payload["parent_config"])
    return {
        **payload,
        "config": own and {"configurable": own},
        "parent_config": parent and {"configurable": parent},
        "checkpoint": own,
        "parent_checkpoint": parent,
        "tasks": [_task(task) for task in payload["tasks"]],
    }


def _task(task: Json) -> Json:
    if not (error := task.get("error")):
        return task
    return {**task, "error": error_text(error) if isinstance(error, str) else public_error(error)}
