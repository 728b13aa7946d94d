"""An agent as another agent's tool."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Unpack

from pydantic import Field

from agentdock_contracts import (
    AgentClosedError,
    AgentDockError,
    AgentEvent,
    ApprovalDecision,
    ApprovalRequest,
    Json,
    RunResult,
    text_of,
)

from .definition import AgentDefinition
from .journal.entries import Wait
from .options import prompt_parts
from .runs import admission
from .runs.call_scope import WAIT, CallScope
from .runs.execution import LeftRunning
from .runs.following import follow, one_by_one
from .runs.lifecycle import Admit, complete
from .runs.run import Run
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


def agent_tool(agent: AgentDefinition, name: str, description: str, **options: Unpack[ToolOptions]) -> Tool:
    async def run(task: _Task, ctx: ToolContext) -> Json:
        parent = ctx._run
        if not isinstance(parent, Run) or len(parent.ancestors) >= MAX_DEPTH:
            raise ToolError(f"An agent runs as a tool only inside a run, at most {MAX_DEPTH} levels deep.")
        return _answer(await _run_child(parent, agent, task, ctx), ctx)

    # Entering it again is safe: it joins the child's run, whose own journal guards the child's tools.
    options.setdefault("idempotent", True)
    return tool(run, name=name, description=description, **options)


async def _run_child(parent: Run, agent: AgentDefinition, task: str, ctx: ToolContext) -> RunResult:
    call = parent.state.turn[ctx.tool_call_id]
    called = parent.tools.get_tool(call.call.name)
    if shares_limits := called is not None and called.share_limits:
        shared = parent.settings.model_dump(include=_SHARED_LIMITS)
        agent = replace(agent, defaults={**agent.defaults, **shared})
    child_id, above = call.message_id, parent.address
    owner = above.owner or parent.writer.session.incarnation
    address = Address(namespace=above.namespace, session_id=child_id, owner=owner)
    options = {
        "run_id": child_id,
        "principal": parent.settings.principal,
        "metadata": parent.settings.metadata,
    }
    child = Run(
        parent.active,
        agent,
        address,
        child_id,
        ctx.context,
        options,
        parent=(parent, call),
        shares_limits=shares_limits,
        can_hand_over=parent.can_hand_over and called is not None and called.idempotent,
    )
    result = await _work(child, partial(admission.start, prompt=prompt_parts(task)), ctx)
    used: list[ApprovalDecision] = []
    # A tool of the child may ask again under the same id, and must then get a new answer.
    while (decisions := await _decisions_for(result.approval_requests, parent, ctx)) not in ([], used):
        used = decisions
        result = await _work(child.again(), partial(admission.resume, decisions=decisions), ctx)
    return result


async def _decisions_for(
    requests: list[ApprovalRequest], parent: Run, ctx: ToolContext
) -> list[ApprovalDecision]:
    """The answers to the child's pause, if there are any yet. If its calls wait, this one waits too."""
    if requests and all(request.tool_call.name == WAIT for request in requests):
        scope = CallScope(parent, parent.state.turn[ctx.tool_call_id])
        notes = [
            await scope.outcome_of(Wait(name=each.approval_id, **each.tool_call.input)) for each in requests
        ]
        return [
            ApprovalDecision(approval_id=each.name, approved=True, output=[each.outcome, each.value])
            for each in notes
        ]
    # After a crash the child may have used these decisions already, and wait for others.
    answered = [request.approval_id for request in requests] == [each.approval_id for each in ctx.decisions]
    return list(ctx.decisions) if answered else []


async def _work(child: Run, admit: Admit, ctx: ToolContext) -> RunResult:
    """Complete the child's run, and report what it does. What it did before a pause isn't told again."""
    relays: list[asyncio.Task[None]] = []

    async def admit_and_relay(run: Run) -> None:
        await admit(run)
        if run.begun:
            relays.append(run.storage.tasks.spawn(_relay(run, ctx)))

    try:
        result = await complete(child, admit_and_relay)
    except AgentClosedError:
        if child.can_hand_over:
            raise LeftRunning from None
        raise
    await asyncio.gather(*relays)
    return result


async def _relay(child: Run, ctx: ToolContext) -> None:
    writer = child.writer
    # If the child's events can't be stored, its result says so.
    with suppress(AgentDockError):
        batches = follow(child.active, writer.record, writer.first_sequence - 1, writer.feed)
        async for event in one_by_one(batches):
            if text := _as_progress(event):
                ctx.progress(text)


def _as_progress(event: AgentEvent) -> str | None:
    match event.type:
        case "message.completed" if event.status != "discarded" and event.role == "assistant":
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
