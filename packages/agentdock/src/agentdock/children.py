"""An agent as another agent's tool."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Unpack

from pydantic import Field

from agentdock_contracts import AgentDockError, AgentEvent, ApprovalDecision, Json, RunResult, text_of

from .blueprint import Blueprint
from .options import prompt_parts, settle
from .runs import admission
from .runs.following import follow, one_by_one
from .runs.gate import Gate
from .runs.lifecycle import Admit, complete
from .runs.phase import Phase
from .runs.ticket import Admission, Order, Ticket
from .sessions.catalog import Address
from .tools.context import ToolContext, ToolError
from .tools.definition import Tool, ToolOptions, tool
from .values import as_text

MAX_DEPTH = 8
_MAX_INPUT_SHOWN = 200
_SHARED_LIMITS = {
    "max_steps",
    "tool_timeout",
    "authorization_timeout",
    "max_concurrent_tools",
    "max_tool_result_chars",
}

_Task = Annotated[
    str, Field(pattern=r"\S", description="What the agent is to do, with all that it needs to know.")
]


def agent_tool(blueprint: Blueprint, name: str, description: str, **options: Unpack[ToolOptions]) -> Tool:
    async def run(task: _Task, ctx: ToolContext) -> Json:
        parent = ctx._phase
        if parent is None or len(parent.lineage()) > MAX_DEPTH:
            raise ToolError(f"An agent runs as a tool only inside a run, at most {MAX_DEPTH} levels deep.")
        return _answer(await _run_child(parent, blueprint, task, ctx), ctx)

    # Entering it again is safe: it joins the child's run, whose own journal guards the child's tools.
    options.setdefault("idempotent", True)
    return tool(run, name=name, description=description, **options)


async def _run_child(parent: Phase, blueprint: Blueprint, task: str, ctx: ToolContext) -> RunResult:
    call = parent.writer.run.turn[ctx.tool_call_id]
    called = parent.order.blueprint.registry.get_tool(call.call.name)
    if shares_limits := called is not None and called.share_limits:
        shared = parent.settings.model_dump(include=_SHARED_LIMITS)
        blueprint = replace(blueprint, defaults={**blueprint.defaults, **shared})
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
        shares_limits=shares_limits,
    )
    result = await _work(order, partial(admission.start, prompt=prompt_parts(task)), ctx)
    pending = [request.approval_id for request in result.approval_requests]
    # After a crash the child may have used these decisions already, and wait for others.
    if pending and pending == [decision.approval_id for decision in ctx.decisions]:
        decisions = [
            ApprovalDecision(**each.model_dump(exclude={"decided_at", "outcome"})) for each in ctx.decisions
        ]
        return await _work(order, partial(admission.resume, decisions=decisions), ctx)
    return result


async def _work(order: Order, admit: Admit, ctx: ToolContext) -> RunResult:
    """Complete the order, and report what the child does now. What it did before a pause isn't told again."""
    relays: list[asyncio.Task[None]] = []

    async def admit_and_relay(ticket: Ticket, gate: Gate) -> "Admission | None":
        admitted = await admit(ticket, gate)
        if isinstance(admitted, Phase):
            relays.append(order.runtime.tasks.spawn(_relay(admitted, ctx)))
        return admitted

    result = await complete(order, admit_and_relay)
    await asyncio.gather(*relays)
    return result


async def _relay(phase: Phase, ctx: ToolContext) -> None:
    writer = phase.writer
    # If the child's events can't be stored, its result says so.
    with suppress(AgentDockError):
        batches = follow(phase.order.runtime, writer.listing, writer.first_sequence - 1, writer.feed)
        async for event in one_by_one(batches):
            if text := _as_progress(event):
                ctx.progress(text)


def _as_progress(event: AgentEvent) -> str | None:
    match event.type:
        case "message.completed" if event.status != "discarded":
            return f"{text}\n" if (text := text_of(event.content).strip()) else None
        case "tool.called":
            shown = as_text(event.tool_call.input)
            cut = "…" if len(shown) > _MAX_INPUT_SHOWN else ""
            return f"{event.tool_call.name} {shown[:_MAX_INPUT_SHOWN]}{cut}\n"
        case "tool.progress":
            return text_of(event.content)
        case "tool.failed":
            return f"{event.error.name} failed ({event.error.code})\n"
    return None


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
