"""`progress.json`: how far a project's features have come, for work that outlasts a conversation."""

import json
import os
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field

from agentdock import Tool, ToolError, tool

from .documents import DocumentError, find_file, parse_json, validated
from .editing import Words, as_tool_error, edit, read_inside
from .home import home_folder
from .workspace import Workspace

_NAME = "progress.json"
_ACTIONS_SHOWN = 20

_Status: TypeAlias = Literal["pending", "in_progress", "completed", "blocked"]
_Text: TypeAlias = Annotated[Words, Field(max_length=2_000)]


class _Feature(BaseModel):
    id: str | int
    status: str = "pending"


class _Progress(BaseModel):
    """What the tools rely on. They edit the parsed JSON, so whatever else a person has added stays."""

    features: list[_Feature]
    log: list[Any] = Field(default_factory=list)


def progress_tools(workspace: Workspace, *, home: str | os.PathLike[str] | None = None) -> list[Tool]:
    """`progress_read` and `progress_update`. The file's lock is kept in `home`."""
    folder = home_folder(home)

    @tool(idempotent=True)
    def progress_read() -> dict[str, Any]:
        """Read the project's features with their status, and the latest actions, from progress.json."""
        with as_tool_error():
            file = _locate(workspace)
            progress = _parse(file, read_inside(workspace, file).text)
        features, log = progress["features"], progress.get("log", [])
        answer = {"counts": Counter(each.get("status", "pending") for each in features), "features": features}
        if len(log) > _ACTIONS_SHOWN:
            answer["more"] = f"{len(log) - _ACTIONS_SHOWN} earlier actions are in {file.name}."
        return answer | {"log": log[-_ACTIONS_SHOWN:]}

    @tool(requires_approval=lambda call, context: workspace.needs_approval(_NAME))
    def progress_update(
        feature_id: _Text | None = None,
        name: _Text | None = None,
        status: _Status | None = None,
        notes: Annotated[str, Field(max_length=2_000)] | None = None,
        action: _Text | None = None,
    ) -> str:
        """Add or change a feature in progress.json, log something that you did, or both.

        Args:
            feature_id: The feature to change. A new id adds one.
            name: The feature's name.
            status: The feature's status.
            notes: Replaces the feature's notes.
            action: What you did, for the log.
        """
        given = {"name": name, "status": status, "notes": notes}
        fields = {key: value for key, value in given.items() if value is not None}
        if feature_id is None and (fields or action is None):
            raise ToolError("Give feature_id to change a feature, or only action to log it.")

        def change(text: str) -> str:
            progress, now = _parse(file, text), datetime.now(UTC).isoformat(timespec="seconds")
            if feature_id:
                _feature(progress["features"], feature_id).update(fields, updated_at=now)
            if action:
                progress.setdefault("log", []).append({"at": now, "action": action})
            return json.dumps(progress, indent=2, ensure_ascii=False) + "\n"

        with as_tool_error():
            edit(file := _locate(workspace), change, home=folder, workspace=workspace)
        return f"{file.name} is updated."

    return [progress_read, progress_update]


def _locate(workspace: Workspace) -> Path:
    file = find_file(workspace.root, _NAME) or workspace.root / _NAME
    # Even inside the workspace, a link could turn an update into a write that needs approval.
    if file.is_symlink():
        raise DocumentError(file, "it is a link. Replace it with a plain file.")
    return file


def _parse(file: Path, text: str) -> dict[str, Any]:
    progress: dict[str, Any] = parse_json(file, text) if text.strip() else {"features": []}
    validated(_Progress, file, progress)
    return progress


def _feature(features: list[dict[str, Any]], feature_id: str) -> dict[str, Any]:
    for feature in features:
        if str(feature["id"]) == feature_id:
            return feature
    features.append({"id": feature_id, "name": feature_id, "status": "pending"})
    return features[-1]
