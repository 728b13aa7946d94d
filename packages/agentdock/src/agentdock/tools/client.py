"""A tool that the user's own program runs."""

from collections.abc import Mapping
from secrets import token_hex
from typing import Any, Unpack

from pydantic import BaseModel

from agentdock_contracts import ApprovalRequest, Json, ToolCall

from ..values import normalize
from .context import ToolContext, output_of
from .definition import Tool, ToolOptions, define_tool


def client_tool(
    *,
    name: str,
    description: str,
    input: type[BaseModel] | Mapping[str, Json],
    **options: Unpack[ToolOptions],
) -> Tool:
    """A call pauses the run with a request of the kind `client_tool`, whose `output` is its result."""

    async def run(parsed: Any, ctx: ToolContext) -> Json:
        if not ctx.decisions:
            call = ToolCall(
                tool_call_id=ctx.tool_call_id, name=name, input=normalize(made.shape.dump(parsed))
            )
            ctx.suspend(
                ApprovalRequest(kind="client_tool", approval_id=f"apr_{token_hex(12)}", tool_call=call)
            )
        return output_of(ctx.decisions[0], "The call")

    # Entering it again only asks, or reads the answer.
    options.setdefault("idempotent", True)
    made = define_tool(name=name, description=description, input=input, run=run, **options)
    return made
