"""A checklist and a scratchpad for the model."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, Field

from agentdock import Tool, ToolContext, ToolError, tool
from agentdock_contracts import Json

from .editing import Words

_MAX_STEPS = 100
_TAKES = {
    "create": ("title", "steps"),
    "add": ("steps",),
    "update": ("step_name", "status", "note"),
    "view": (),
}

_Status: TypeAlias = Literal["pending", "in_progress", "completed", "blocked", "skipped"]
_Name: TypeAlias = Annotated[Words, Field(max_length=300)]
_Note: TypeAlias = Annotated[str, Field(max_length=500)]
_Number: TypeAlias = Annotated[int, Field(ge=1)]


class _Step(BaseModel):
    name: str
    status: _Status = "pending"
    note: str = ""


class _Plan(BaseModel):
    title: str = "Plan"
    steps: list[_Step] = Field(default_factory=list)

    def add(self, names: list[str] | None) -> None:
        if not names:
            raise ToolError("Give steps, a list of names.")
        known = {step.name for step in self.steps}
        self.steps += [_Step(name=name) for name in dict.fromkeys(map(str.strip, names)) if name not in known]
        if len(self.steps) > _MAX_STEPS:
            raise ToolError(f"A plan has at most {_MAX_STEPS} steps.")

    def update(self, name: str | None, status: _Status | None, note: str | None) -> None:
        if name is None or (status is None and note is None):
            raise ToolError("Give step_name, and status or note.")
        numbered = {str(number): step for number, step in enumerate(self.steps, 1)}
        if (step := (numbered | {step.name: step for step in self.steps}).get(name.strip())) is None:
            raise ToolError(f"There is no step {name!r}. {self}")
        step.status, step.note = status or step.status, step.note if note is None else note

    def __str__(self) -> str:
        if not self.steps:
            return "There is no plan yet."
        done = sum(step.status == "completed" for step in self.steps)
        lines = [
            f"{number}. [{step.status}] {step.name}{f' ({step.note})' if step.note else ''}"
            for number, step in enumerate(self.steps, 1)
        ]
        return "\n".join([f"{self.title}: {done} of {len(self.steps)} completed", *lines])


def planning_tools() -> list[Tool]:
    """`plan`, whose checklist is stored and deleted with its session, and `deep_reasoning`."""
    return [plan, deep_reasoning]


@tool(idempotent=True)
async def plan(
    action: Literal["create", "add", "update", "view"],
    ctx: ToolContext,
    title: _Name | None = None,
    steps: list[_Name] | None = None,
    step_name: _Name | None = None,
    status: _Status | None = None,
    note: _Note | None = None,
) -> str:
    """Keep a checklist for work of several steps. Every action gives the whole list.

    Args:
        action: create replaces the list, add appends steps, and update changes one step.
        title: For create.
        steps: For create and add: a short name for each step.
        step_name: For update: the step's name or number.
        status: For update.
        note: For update.
    """
    given = {"title": title, "steps": steps, "step_name": step_name, "status": status, "note": note}
    if unused := [name for name, value in given.items() if value and name not in _TAKES[action]]:
        raise ToolError(f"{action} doesn't take {' or '.join(unused)}.")

    def change(kept: Json) -> Json:
        current = _Plan(title=title or "Plan") if action == "create" else _Plan.model_validate(kept or {})
        if action == "update":
            current.update(step_name, status, note)
        elif action != "view":
            current.add(steps)
        return current.model_dump()

    return str(_Plan.model_validate(await ctx.keep("plan", change)))


@tool(idempotent=True)
async def deep_reasoning(
    thought: Words,
    thought_number: _Number,
    total_thoughts: _Number,
    next_thought_needed: bool,
    revises_thought: _Number | None = None,
    branch_from_thought: _Number | None = None,
    branch_id: _Name | None = None,
) -> str:
    """Think through a hard problem, one numbered thought a call. It fetches and changes nothing.

    Args:
        thought: This step of the reasoning.
        thought_number: Counts from 1.
        total_thoughts: Your present estimate, which may change.
        next_thought_needed: False once you have a conclusion.
        revises_thought: The earlier thought that this one corrects.
        branch_from_thought: The earlier thought from which this one tries another way.
        branch_id: A name for that way.
    """
    # The thought itself needs no store: its call stays in the conversation.
    for name, earlier in {
        "revises_thought": revises_thought,
        "branch_from_thought": branch_from_thought,
    }.items():
        if earlier and earlier >= thought_number:
            raise ToolError(f"{name} must be less than thought_number.")
    remarks = [
        f"Thought {thought_number} of {max(thought_number, total_thoughts)}",
        revises_thought and f"revising thought {revises_thought}",
        branch_id and f"on branch {branch_id}",
        branch_from_thought and f"branching from thought {branch_from_thought}",
    ]
    ending = "Go on." if next_thought_needed else "Now act on your conclusion."
    return f"{', '.join(str(remark) for remark in remarks if remark)}. {ending}"
