"""Lets a built-in tool take account of what middleware does with its result."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from agentdock import CallTool, Middleware, RunContext, ToolCall, ToolContext


@dataclass
class _Pending:
    run_id: str
    text: str = ""
    action: Callable[[], Awaitable[None]] | None = None


_pending: ContextVar[_Pending | None] = ContextVar("pending", default=None)
_withheld = ContextVar("withheld", default=False)


class ConfirmShown(Middleware):
    """The outermost middleware, which sees each result as the model will."""

    async def wrap_tool(self, call: ToolCall, run: RunContext, call_next: CallTool) -> Any:
        token = _pending.set(pending := _Pending(run.run_id))
        try:
            result = await call_next()
        finally:
            _pending.reset(token)
        values = result.values() if isinstance(result, dict) else [result]
        if pending.action and any(isinstance(value, str) and pending.text in value for value in values):
            await pending.action()
        return result


async def once_shown(ctx: ToolContext, text: str, action: Callable[[], Awaitable[None]]) -> None:
    """Do `action` unless middleware redacts, cuts or blocks `text`, which the tool is about to return."""
    pending = _pending.get()
    # A child agent's calls inherit the variable from the call that started the child.
    if pending and pending.run_id == ctx.run_id:
        pending.text, pending.action = text, action
    else:
        await action()


@contextmanager
def withholding_output() -> Iterator[None]:
    """A command that starts within this sends no output as progress, which no middleware could check."""
    token = _withheld.set(True)
    try:
        yield
    finally:
        _withheld.reset(token)


def output_reporter(ctx: ToolContext) -> Callable[[str], None]:
    """Where to send the parts of a result as they come."""
    return (lambda _: None) if _withheld.get() else ctx.progress
