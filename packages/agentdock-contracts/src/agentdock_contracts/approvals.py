"""Asking a person before a tool runs."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field, StrictBool

from .base import Contract, Json
from .parts import ToolCall


class ApprovalRequest(Contract):
    """A call that waits for a decision."""

    approval_id: str
    tool_call: ToolCall
    defaults: dict[str, Json] = Field(default_factory=dict)
    """What the tool will use for the arguments that the call leaves out."""
    warning: str | None = None
    """Set when an earlier call with the same tool and input may already have taken effect."""
    expires_at: datetime | None = None


class ApprovalDecision(Contract):
    """The answer to one request. `input` replaces the call's arguments."""

    # A misspelled `input` must not approve the original arguments.
    model_config = ConfigDict(extra="forbid")

    approval_id: str
    approved: StrictBool
    reason: str | None = None
    input: dict[str, Json] | None = None
    decided_by: str | None = None


class RecordedDecision(ApprovalDecision):
    """A decision as stored, with the database's time."""

    model_config = ConfigDict(extra="ignore")

    decided_at: datetime


class Interrupt(Contract):
    """Why a run paused."""

    kind: Literal["tool-approval"] = "tool-approval"
    interrupt_id: str
    prompt: str
    actions: list[ApprovalRequest]
