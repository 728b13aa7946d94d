"""An agent as another agent's tool."""

from functools import partial
from typing import Unpack

from pydantic import BaseModel, Field

from agentdock_contracts import ApprovalDecision, Json, RunResult

from .blueprint import Blueprint
from .options import prompt_parts, settle
from .runs import admission
from .runs.lifecycle import complete
from .runs.ticket import Order
from .sessions.catalog import Address
from .tools.context import ToolContext, ToolError
from .tools.definition import Tool, ToolOptions, define_tool

MAX_DEPTH = 8


class Task(BaseModel):
    task: str = Field(pattern=r"\S", description="What the agent is to do, with all that it needs to know.")


def agent_tool(blueprint: Blueprint, name: str, description: str, **options: Unpack[ToolOptions]) -> Tool:
    async def run(input: Task, ctx: ToolContext) -> Json:
        return _answer(await _run_child(blueprint, input.task, ctx), ctx)

    # Entering it again is safe: it joins the child's run, whose own journal guards the child's tools.
    options.setdefault("idempotent", True)
    return define_tool(name=name, description=description, input=Task, run=run, **options)


async def _run_child(blueprint: Blueprint, task: str, ctx: ToolContext) -> RunResult:
    parent = ctx._phase
    if parent is None or len(parent.lineage()) > MAX_DEPTH:
        raise ToolError(f"An agent runs as a tool only inside a run, at most {MAX_DEPTH} levels deep.")
    call = parent.writer.run.turn[ctx.tool_call_id]
    child_id = call.message_id
    above = parent.order.address
    options = {"run_id": child_id, "principal": parent.settings.principal}
    order = Order(
        runtime=parent.order.runtime,
        blueprint=blueprint,
        address=Address(
            namespace=above.namespace,
            session_id=child_id,
            owner=above.owner or parent.writer.state.incarnation,
        ),
        run_id=child_id,
        context=ctx.context,
        options=options,
        settings=settle(blueprint.defaults, options),
        parent=(parent, call),
    )
    result = await complete(order, partial(admission.start, prompt=prompt_parts(task)))
    pending = [request.approval_id for request in result.approval_requests]
    # After a crash the child may have used these decisions already, and wait for others.
    if pending and pending == [decision.approval_id for decision in ctx.decisions]:
        decisions = [ApprovalDecision(**each.model_dump(exclude={"decided_at"})) for each in ctx.decisions]
        return await complete(order, partial(admission.resume, decisions=decisions))
    return result


def _answer(result: RunResult, ctx: ToolContext) -> Json:
    if result.status == "waiting_for_approval":
        ctx.suspend(*result.approval_requests)
    if result.status == "completed" and result.output is not None:
        return result.output
    if result.status == "completed":
        cut = result.finish_reason in ("length", "content_filter")
        return f"{result.text}\n[This answer was cut off.]" if cut else result.text
    done = ", ".join(dict.fromkeys(call.name for call in result.tool_calls))
    effects = f" It had called {done}, which may have taken effect." if done else ""
    raise ToolError(
        f"The agent didn't finish ({result.error_code or result.status}). {result.error or ''}{effects}"
    )
