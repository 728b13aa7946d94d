"""JSON Schema for frontends. `python -m agentdock_contracts` prints it."""

from typing import Any

from pydantic import TypeAdapter

from .approvals import ApprovalDecision
from .events import AgentEvent
from .parts import Part
from .reducer import AgentReducerState
from .results import RunInfo, RunResult, Session, SessionHistory, SessionInfo

_RECEIVED = (RunResult, RunInfo, Session, SessionHistory, SessionInfo, AgentReducerState)


def export_json_schema() -> dict[str, Any]:
    """One schema whose root is an event, with every other contract under `$defs`."""
    unions: dict[str, Any] = {"AgentEvent": AgentEvent, "Part": Part}
    received = {**unions, **{model.__name__: model for model in _RECEIVED}}
    roots, schema = TypeAdapter.json_schemas(
        [
            *((name, "serialization", TypeAdapter(kind)) for name, kind in received.items()),
            ("ApprovalDecision", "validation", TypeAdapter(ApprovalDecision)),
        ]
    )
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$ref": "#/$defs/AgentEvent",
        "$defs": schema["$defs"] | {name: roots[name, "serialization"] for name in unions},
    }
