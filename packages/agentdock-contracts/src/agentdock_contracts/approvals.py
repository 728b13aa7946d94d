"""Asking a person before a tool runs."""

from datetime import datetime
from typing import Any, Literal

from pydantic import ConfigDict, Field, StrictBool, model_validator

from .base import Contract, Json
from .parts import ToolCall


class ApprovalRequest(Contract):
    """A call that waits for a decision, for the answer to a question, or for the user's program to run it."""

    kind: Literal["approval", "question", "client_tool"] = "approval"
    approval_id: str
    tool_call: ToolCall
    defaults: dict[str, Json] = Field(default_factory=dict)
    """What the tool will use for the arguments that the call leaves out."""
    warning: str | None = None
    """Set when an earlier call with the same tool and input may already have taken effect."""
    expires_at: datetime | None = None
    prompt: str | None = None
    """The text of a question."""
    output_schema: dict[str, Json] | None = None
    """What the answer to a question must fit."""

    @property
    def is_hook(self) -> bool:
        """Whether a toolkit hook asked it. A hook is meant for someone other than the run's own user."""
        return self.tool_call.name.startswith("hook:")


class ApprovalDecision(Contract):
    """The answer to one request. `input` replaces the call's arguments."""

    # A misspelled `input` must not approve the original arguments.
    model_config = ConfigDict(extra="forbid")

    approval_id: str
    approved: StrictBool
    reason: str | None = None
    input: dict[str, Json] | None = None
    output: Json = None
    """The answer to a question, or the result of a client's tool."""
    decided_by: str | None = None


class RecordedDecision(ApprovalDecision):
    """A decision as stored, with the database's time."""

    model_config = ConfigDict(extra="ignore")

    decided_at: datetime
    outcome: Literal["answered", "rejected", "expired"]
    """How the wait ended. It is `expired` from the request's `expires_at` on, whatever the answer was."""

    @model_validator(mode="before")
    @classmethod
    def _with_outcome(cls, fields: Any) -> Any:
        """Format 1 stored no outcome, and gave an approval that came too late a fixed reason."""
        if not isinstance(fields, dict) or "outcome" in fields:
            return fields
        late = fields.get("reason") == "The request expired before it was approved."
        return {
            **fields,
            "outcome": "answered" if fields.get("approved") else "expired" if late else "rejected",
        }


class Interrupt(Contract):
    """Why a run paused."""

    kind: Literal["tool-approval"] = "tool-approval"
    interrupt_id: str
    prompt: str
    actions: list[ApprovalRequest]
