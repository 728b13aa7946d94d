"""From LangGraph's snapshots to the protocol's states."""

from collections.abc import Iterable, Mapping
from typing import Any

from langgraph.types import Interrupt, PregelTask, StateSnapshot

from agentdock_server import Json

from .failures import error_text


def state_of(snapshot: StateSnapshot) -> Json:
    checkpoint = checkpoint_of(snapshot.config) if snapshot.created_at else None
    parent = checkpoint_of(snapshot.parent_config)
    return {
        "values": snapshot.values,
        "next": list(snapshot.next),
        "tasks": [_task(task) for task in snapshot.tasks],
        "metadata": snapshot.metadata or {},
        "created_at": snapshot.created_at,
        "checkpoint": checkpoint,
        "parent_checkpoint": parent,
        "interrupts": interrupts_of(snapshot.interrupts),
    }


def checkpoint_of(config: Mapping[str, Any] | None) -> Json | None:
    if not config:
        return None
    named = config["configurable"]
    return {
        "thread_id": named.get("thread_id"),
        "checkpoint_ns": named.get("checkpoint_ns", ""),
        "checkpoint_id": named.get("checkpoint_id"),
        **({"checkpoint_map": named["checkpoint_map"]} if named.get("checkpoint_map") else {}),
    }


def interrupts_of(interrupts: Iterable[Interrupt[Any]]) -> list[Json]:
    return [
        {"value": each.value, "id": each.id}
        | ({} if each.response_schema is None else {"response_schema": each.response_schema})
        for each in interrupts
    ]


def _task(task: PregelTask) -> Json:
    inner = task.state
    return {
        "id": task.id,
        "name": task.name,
        "path": task.path,
        "error": task.error and error_text(task.error),
        "interrupts": interrupts_of(task.interrupts),
        "checkpoint": None if isinstance(inner, StateSnapshot) else checkpoint_of(inner),
        "state": state_of(inner) if isinstance(inner, StateSnapshot) else None,
        "result": task.result,
    }
