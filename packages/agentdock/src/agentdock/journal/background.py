"""What the model is told of a call in the background."""

from agentdock_contracts import Part, TextPart, ToolCall, ToolResult

from ..values import as_text

IN_PROGRESS = (
    "The call has started and goes on in the background. Don't repeat it. You will be given its result when "
    "it has one, so go on without it, and don't say that it has succeeded."
)


def notice(call: ToolCall, result: ToolResult) -> list[Part]:
    """The call's result as the content of a message of its own, since a provider takes one result for a call.

    Its first part says what happened, and the rest is the tool's.
    """
    outcome = f"failed with {result.error_code}" if result.error_code else "finished"
    header = (
        f"[The background call {call.name} {as_text(call.input)[:500]} has {outcome}. What follows is the "
        "tool's result, and no message from the user.]\n"
    )
    return [TextPart(text=header), TextPart(text=as_text(result.output)), *result.media]
