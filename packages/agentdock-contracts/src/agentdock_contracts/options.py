"""The options of a run, declared once for every method that takes them and for `defaults`."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Any, Literal, TypeAlias, TypedDict

from .usage import UsageLimits

Duration: TypeAlias = float | timedelta
"""Seconds, or a `timedelta`."""


class _StepOptions(TypedDict, total=False):
    session_namespace: str | None
    system_prompt: str | Callable[[Any], str | Awaitable[str | None] | None] | None
    """Text, or a function of the `RunContext`, sync or async."""
    max_steps: int
    """Model calls for the whole run, across resumes. 25 by default."""
    tool_timeout: Duration | None
    """600 seconds by default; `None` for no limit."""
    authorization_timeout: Duration
    """30 seconds by default."""
    middleware_timeout: Duration
    """For a middleware's own code, and for a function of the run. 120 seconds by default."""
    approval_timeout: Duration | None
    """A request that is older when it is answered counts as rejected. No limit by default."""
    max_concurrent_tools: int | None
    """Calls of one turn that run at once; 1 runs them in the model's order. No limit by default."""
    max_tool_result_chars: int | None
    """How much of a result the model sees. 100,000 by default; the session keeps all of it."""
    usage_limits: UsageLimits | Mapping[str, float] | None
    output_type: Any
    """Any type that pydantic validates, or a JSON Schema."""


class ResumeOptions(_StepOptions, total=False):
    """Options of `resume` and `recover`. Each overrides what the run stored at its start."""

    abort_signal: asyncio.Event | None
    on_busy: Literal["reject", "wait", "steer"]
    """Only a new prompt can steer."""


class SubmitOptions(_StepOptions, total=False):
    """Options of `submit`."""

    run_id: str | None
    """Unique in its namespace. Repeating it with the same session and prompt joins that run."""
    principal: str | None
    """A non-secret id of whom the run acts for. It is stored; the context never is."""
    replacing: str | None
    """The id of a message of the user. The conversation goes on from just before it."""
    after_run: str | None
    """The id of a run. The conversation goes on from its end, as when a user returns to another branch."""
    metadata: Mapping[str, Any] | None
    """A JSON object of up to 16 KiB, which is stored with the run."""
    on_other_owner: Literal["allow", "refuse"]
    """`"refuse"` raises `SessionNotFoundError` if the session's first run had another principal."""


class RunOptions(ResumeOptions, SubmitOptions, total=False):
    """Options of `run` and `stream`."""

    on_pending_approval: Literal["refuse", "supersede"]
