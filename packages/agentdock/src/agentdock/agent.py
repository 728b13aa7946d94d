"""`AgentDock`, the public face of the runtime."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from secrets import token_hex
from typing import TYPE_CHECKING, Annotated, Any, Self, Unpack

from pydantic import Field, TypeAdapter

from agentdock_checkpoint import CheckpointAdapter, MemoryCheckpoint
from agentdock_contracts import (
    AgentClosedError,
    AgentEvent,
    Decisions,
    Duration,
    InvalidArgumentError,
    Page,
    Prompt,
    ResumeOptions,
    RunInfo,
    RunNotFoundError,
    RunOptions,
    RunResult,
    RunStatus,
    Session,
    SessionHistory,
    SessionInfo,
)
from agentdock_models import AgentDockModel, ToolSchema

from .awaiting import awaited_as
from .blueprint import Blueprint
from .children import agent_tool
from .errors import storage_errors
from .observer import Observer
from .options import (
    ID,
    SECONDS,
    SECONDS_OR_ZERO,
    check_names,
    checked,
    checked_decisions,
    prompt_parts,
    settle,
)
from .runs import admission
from .runs.following import follow, one_by_one
from .runs.handle import RunHandle
from .runs.lifecycle import Admit, complete, launch
from .runs.stopping import stop
from .runs.ticket import Order
from .runtime import Runtime
from .screening import Screen
from .sessions import deletion, reading
from .sessions.catalog import Address, look_up
from .summarization import ContextManagement, summarizer_for
from .tools.definition import Tool, ToolOptions
from .tools.registry import ToolRegistry

logger = logging.getLogger("agentdock")

_RUN_OPTIONS = RunOptions.__optional_keys__
_RESUME_OPTIONS = ResumeOptions.__optional_keys__
_LIMIT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=1, le=1000, strict=True)])
_AFTER: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, strict=True)])
_STATUS: TypeAdapter[RunStatus | None] = TypeAdapter(RunStatus | None)
_MODEL_EXAMPLE = 'AgentDockModel.openai("gpt-5.4-mini"), .openrouter(...), .ollama(...) or the like'


class AgentDock:
    """An agent: a model, its tools and its sessions. One instance serves any number of tenants and runs.

    It owns `checkpoint` and closes it. `lease_ttl` is how long a dead process keeps its sessions.
    """

    def __init__(
        self,
        model: AgentDockModel,
        *,
        tools: Iterable[Tool] = (),
        registry: ToolRegistry | None = None,
        checkpoint: CheckpointAdapter | None = None,
        defaults: RunOptions | None = None,
        context_management: ContextManagement | None = None,
        lease_ttl: Duration = 15,
        tracing: Observer | None = None,
        screen: Screen | None = None,
    ) -> None:
        _expect("model", model, AgentDockModel, _MODEL_EXAMPLE)
        _expect(
            "checkpoint", checkpoint, CheckpointAdapter | None, "an adapter, such as open_checkpoint(url)"
        )
        _expect("defaults", defaults, Mapping | None, 'a dict, such as {"system_prompt": "..."}')
        _expect("registry", registry, ToolRegistry | None, "ToolRegistry(tools)")
        _expect("tracing", tracing, Observer | None, "agentdock.tracing.Tracing()")
        _expect("screen", screen, Screen | None, "Screen(prompt=..., reply=...), or a Guardrails' .screen")
        check_names(defaults or {}, _RUN_OPTIONS - {"run_id"})
        settings = settle(defaults or {}, {})
        self._namespace = settings.session_namespace
        self._blueprint = Blueprint(
            model=model,
            registry=ToolRegistry() if registry is None else registry,
            defaults=dict(defaults or {}),
            summarizer=summarizer_for(model, context_management),
            observer=tracing or Observer(),
            screen=screen or Screen(),
        )
        if settings.output_type is not None:
            self._blueprint.outputs.of(settings.output_type)
        self._checkpoint = checkpoint or MemoryCheckpoint()
        self._checkpoint_is_fixed = checkpoint is not None
        self._owns_checkpoint = True
        self._runtime = Runtime(self._checkpoint, checked("lease_ttl", SECONDS, lease_ttl))
        self._closing: asyncio.Task[None] | None = None
        self.register_tools(tools)

    @awaited_as("result = await agent.run(...)")
    async def run(
        self, prompt: Prompt, context: Any = None, *, session_id: str, **options: Unpack[RunOptions]
    ) -> RunResult:
        """Run a prompt until it ends or waits for approval. Cancelling this call cancels the run.

        `context` goes to tools and their rules, and is never stored.
        """
        return await complete(*self._to_start(prompt, context, session_id, options))

    @awaited_as("handle = await agent.stream(...)")
    async def stream(
        self, prompt: Prompt, context: Any = None, *, session_id: str, **options: Unpack[RunOptions]
    ) -> RunHandle:
        """Start a run, and return a handle to its events and result."""
        return await launch(*self._to_start(prompt, context, session_id, options))

    @awaited_as("result = await agent.resume(...)")
    async def resume(
        self,
        run_id: str,
        approvals: Decisions,
        context: Any = None,
        *,
        session_id: str,
        **options: Unpack[ResumeOptions],
    ) -> RunResult:
        """Continue a waiting run, with one decision for each request. Of several resumes, one proceeds."""
        return await complete(*self._to_resume(run_id, approvals, context, session_id, options))

    @awaited_as("handle = await agent.resume_stream(...)")
    async def resume_stream(
        self,
        run_id: str,
        approvals: Decisions,
        context: Any = None,
        *,
        session_id: str,
        **options: Unpack[ResumeOptions],
    ) -> RunHandle:
        """Like `resume`, with a handle."""
        return await launch(*self._to_resume(run_id, approvals, context, session_id, options))

    @awaited_as("result = await agent.recover(...)")
    async def recover(
        self, run_id: str, context: Any = None, *, session_id: str, **options: Unpack[ResumeOptions]
    ) -> RunResult:
        """Continue a run whose process died. For a run that has ended or waits, return its result."""
        check_names(options, _RESUME_OPTIONS)
        order = self._order(checked("run_id", ID, run_id), context, session_id, options)
        return await complete(order, admission.recover)

    def events(
        self, run_id: str, *, session_id: str, after: int = 0, session_namespace: str | None = None
    ) -> AsyncIterator[AgentEvent]:
        """A run's events past the `logical_sequence` `after`, from any process, until it ends or waits.

        Raises `RunOrphanedError` if the run's process has died.
        """
        return one_by_one(self._event_batches(run_id, session_id, after, session_namespace))

    async def stop(self, run_id: str, *, session_namespace: str | None = None) -> bool:
        """Cancel a run that is running in any process, waiting or orphaned. Returns whether it did."""
        with self._in_use():
            run_key = self._run_key(run_id, session_namespace)
            return await self._runtime.see_through(stop(self._runtime, run_key))

    async def get_run(self, run_id: str, *, session_namespace: str | None = None) -> RunInfo | None:
        """A run's status, principal, usage and pending requests."""
        with self._in_use():
            _, found = await look_up(self._runtime.store, self._run_key(run_id, session_namespace))
            return found and await reading.run_info(self._runtime.store, found)

    async def list_runs(
        self,
        *,
        status: RunStatus | None = None,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
    ) -> Page[RunInfo]:
        """Runs, newest first. `status="waiting_for_approval"` is the approvals inbox."""
        with self._in_use():
            namespace, status = self._namespace_or(session_namespace), checked("status", _STATUS, status)
            return await reading.list_runs(self._runtime.store, namespace, status, _limit(limit), cursor)

    async def get_session(self, session_id: str, *, session_namespace: str | None = None) -> Session | None:
        """A session's whole transcript, and the approvals that it waits for."""
        with self._in_use():
            return await reading.read_session(
                self._runtime.store, self._address(session_id, session_namespace)
            )

    async def get_session_history(
        self,
        session_id: str,
        *,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionHistory:
        """The session as it stood at each pause and at each end of a run, newest first."""
        with self._in_use():
            address = self._address(session_id, session_namespace)
            return await reading.read_history(self._runtime.store, address, _limit(limit), cursor)

    async def list_sessions(
        self, *, limit: int = 50, cursor: str | None = None, session_namespace: str | None = None
    ) -> Page[SessionInfo]:
        """Sessions, most recently active first."""
        with self._in_use():
            namespace = self._namespace_or(session_namespace)
            return await reading.list_sessions(self._runtime.store, namespace, _limit(limit), cursor)

    async def delete_session(self, session_id: str, *, session_namespace: str | None = None) -> bool:
        """Delete a session with its runs, and return whether it existed. One that is running is refused."""
        with self._in_use():
            work = deletion.delete_session(self._runtime, self._address(session_id, session_namespace))
            return await self._runtime.see_through(work)

    async def delete_idle_sessions(
        self, idle_for: Duration, *, session_namespace: str | None = None, all_namespaces: bool = False
    ) -> int:
        """Delete sessions whose last run ended more than `idle_for` ago, and return how many there were."""
        if all_namespaces and session_namespace is not None:
            raise InvalidArgumentError("Give session_namespace or all_namespaces, not both.")
        with self._in_use():
            seconds = checked("idle_for", SECONDS_OR_ZERO, idle_for)
            namespace = self._namespace_or(session_namespace)
            return await deletion.delete_idle_sessions(
                self._runtime, seconds, namespace, everywhere=all_namespaces
            )

    def register_tool(self, tool: Tool) -> None:
        """Add a tool. A name that is taken is an error."""
        self._blueprint.registry.register(tool)

    def register_tools(self, tools: Iterable[Tool]) -> None:
        """Add all of the tools, or none if one is refused."""
        self._blueprint.registry.register_tools(tools)

    def get_tool(self, name: str) -> Tool | None:
        """The tool with that name, if there is one."""
        return self._blueprint.registry.get_tool(name)

    def get_tools(self) -> list[Tool]:
        """The tools, in the order of their registration."""
        return self._blueprint.registry.get_tools()

    def get_tool_schemas(self) -> tuple[ToolSchema, ...]:
        """The name, description and parameters that the model sees of each tool."""
        return self._blueprint.registry.get_tool_schemas()

    def as_tool(self, *, name: str, description: str, **options: Unpack[ToolOptions]) -> Tool:
        """This agent as a tool of another. It shares that one's storage, context, stop and usage limits.

        With `share_limits` it also has that run's other limits, and draws on its `max_steps`.
        """
        return agent_tool(self._blueprint, name, description, **options)

    def use_default_checkpoint(self, checkpoint: CheckpointAdapter) -> bool:
        """For a server: store in `checkpoint`, unless this agent was given one or has been used.

        Returns whether the agent now stores there. It never closes that adapter.
        """
        if not self._checkpoint_is_fixed:
            self._checkpoint, self._checkpoint_is_fixed, self._owns_checkpoint = checkpoint, True, False
            self._runtime = Runtime(checkpoint, self._runtime.leases.ttl)
        return self._checkpoint is checkpoint

    async def initialize(self) -> None:
        """Connect to the database now, not at first use."""
        with self._in_use():
            await self._checkpoint.initialize()

    async def close(self, grace_period: Duration = 5) -> None:
        """Admit nothing new, let runs finish within `grace_period`, cancel the rest, and disconnect."""
        seconds = checked("grace_period", SECONDS_OR_ZERO, grace_period)
        self._runtime.closing = True
        self._closing = self._closing or asyncio.create_task(self._close(seconds))
        if not self._closing.done():
            await asyncio.shield(self._closing)

    def get_unfinished_run_ids(self) -> list[str]:
        """Runs that this instance is executing, and after `close`, those whose end it couldn't store."""
        orders = [ticket.order for ticket in self._runtime.unfinished() if not ticket.order.parent]
        return list({order.run_key: order.run_id for order in orders}.values()) + self._runtime.cut_off

    async def __aenter__(self) -> Self:
        await self.initialize()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    if not TYPE_CHECKING:  # So that a type checker still refuses `with`.

        def __enter__(self, *_):
            raise TypeError("Write `async with AgentDock(...)`. Code with no `await` uses BlockingAgentDock.")

        __exit__ = __enter__

    async def _close(self, grace_period: float) -> None:
        await self._runtime.shut_down(grace_period)
        model, summarizer = self._blueprint.model, self._blueprint.summarizer
        resources: list[AgentDockModel | CheckpointAdapter] = [summarizer.model] if summarizer else []
        for resource in (model, *resources, *([self._checkpoint] if self._owns_checkpoint else [])):
            try:
                await asyncio.wait_for(resource.close(), 2)
            except Exception as error:
                logger.warning("%s didn't close: %s", type(resource).__name__, type(error).__name__)

    def _to_start(
        self, prompt: Prompt, context: Any, session_id: str, options: RunOptions
    ) -> tuple[Order, Admit]:
        check_names(options, _RUN_OPTIONS)
        order = self._order(options.get("run_id") or f"run_{token_hex(12)}", context, session_id, options)
        return order, partial(admission.start, prompt=prompt_parts(prompt))

    def _to_resume(
        self, run_id: str, approvals: Decisions, context: Any, session_id: str, options: ResumeOptions
    ) -> tuple[Order, Admit]:
        check_names(options, _RESUME_OPTIONS)
        order = self._order(checked("run_id", ID, run_id), context, session_id, options)
        return order, partial(admission.resume, decisions=checked_decisions(approvals))

    def _order(self, run_id: str, context: Any, session_id: str, options: Mapping[str, object]) -> Order:
        self._in_use()
        self._checkpoint_is_fixed = True
        settings = settle(self._blueprint.defaults, options)
        return Order(
            runtime=self._runtime,
            blueprint=self._blueprint,
            address=self._address(session_id, settings.session_namespace),
            run_id=run_id,
            context=context,
            options=options,
            settings=settings,
        )

    async def _event_batches(
        self, run_id: str, session_id: str, after: int, namespace: str | None
    ) -> AsyncGenerator[list[AgentEvent], None]:
        with self._in_use():
            address, after = self._address(session_id, namespace), checked("after", _AFTER, after)
            _, found = await look_up(self._runtime.store, self._run_key(run_id, namespace))
        if found is None or found.listing.address != address:
            raise RunNotFoundError(f"Session {session_id!r} has no run {run_id!r}.")
        async for events in follow(self._runtime, found.listing, after):
            yield events

    def _in_use(self) -> AbstractContextManager[None]:
        if self._runtime.closing:
            raise AgentClosedError("The agent is closed.")
        return storage_errors()

    def _namespace_or(self, namespace: str | None) -> str | None:
        return self._namespace if namespace is None else checked("session_namespace", ID, namespace)

    def _address(self, session_id: str, namespace: str | None) -> Address:
        return Address(
            namespace=self._namespace_or(namespace), session_id=checked("session_id", ID, session_id)
        )

    def _run_key(self, run_id: str, namespace: str | None) -> str:
        address = Address(namespace=self._namespace_or(namespace), session_id="")
        return address.key_of(checked("run_id", ID, run_id))


def _limit(limit: int) -> int:
    return checked("limit", _LIMIT, limit)


def _expect(name: str, value: object, kind: Any, example: str) -> None:
    if not isinstance(value, kind):
        given = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        raise InvalidArgumentError(f"{name} can't be {given}. Use {example}.")
