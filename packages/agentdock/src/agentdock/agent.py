"""`AgentDock`, the public face of the runtime."""

import asyncio
import copy
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self, Unpack, cast

from pydantic import Field, TypeAdapter

from agentdock_checkpoint import CheckpointAdapter, MemoryCheckpoint
from agentdock_checkpoint.coordination import WorkQueue
from agentdock_contracts import (
    AgentEvent,
    Decisions,
    Duration,
    InvalidArgumentError,
    Json,
    Prompt,
    ResumeOptions,
    RunNotFoundError,
    RunOptions,
    RunResult,
    SubmitOptions,
    to_seconds,
)
from agentdock_models import Model, ToolSchema

from .children import agent_tool
from .definition import AgentDefinition, ContextFor, ForRun, hooks_of, is_function_of_run
from .handoffs import handoff_tool
from .middleware import Middleware
from .options import (
    ID,
    check_branching,
    check_names,
    checked,
    checked_decisions,
    optional,
    prompt_parts,
    settle,
    timestamp_of,
)
from .runs import admission
from .runs.following import follow_found, one_by_one
from .runs.handle import RunHandle
from .runs.lifecycle import Admit, complete, launch
from .runs.run import ActiveRuns, Run, new_run_id
from .runs.stopping import cancel_call, stop
from .screening import Screen
from .session_methods import SessionMethods
from .sessions.finding import look_up
from .sessions.lines import signal_key
from .sessions.signals import payload_of, send_signal
from .sessions.storage import SessionStorage
from .summarization import ContextManagement, summarizer_for
from .tools.definition import Tool, ToolOptions
from .tools.registry import ToolRegistry
from .work import submitting
from .work.worker import Worker

logger = logging.getLogger("agentdock")

_RUN_OPTIONS = RunOptions.__optional_keys__
_RESUME_OPTIONS = ResumeOptions.__optional_keys__
_AFTER: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, strict=True)])
_MODEL_EXAMPLE = 'AgentDockModel.openai("gpt-5.4-mini"), .openrouter(...), .ollama(...) or the like'


class AgentDock(SessionMethods):
    """An agent: a model, its tools and its sessions. One instance serves any number of tenants and runs.

    `model`, `tools` and the system prompt may each be a function of the run. The first of `middleware` is the
    outermost. It owns `checkpoint` and closes it. `lease_ttl` is how long a dead process keeps its sessions.

    With a `name` and `context_for(principal, namespace)`, it continues its own runs in every namespace, up to
    `concurrency` at once. `queue` carries that work to other machines.
    """

    def __init__(
        self,
        model: Model | ForRun[Model],
        *,
        tools: Iterable[Tool] | ForRun[Iterable[Tool]] = (),
        middleware: Iterable[Middleware] = (),
        registry: ToolRegistry | None = None,
        checkpoint: CheckpointAdapter | None = None,
        defaults: RunOptions | None = None,
        context_management: ContextManagement | None = None,
        lease_ttl: Duration = 15,
        tracing: Middleware | None = None,
        screen: Screen | None = None,
        name: str | None = None,
        context_for: ContextFor | None = None,
        concurrency: int = 100,
        queue: WorkQueue | None = None,
    ) -> None:
        _check_worker(name, context_for, queue)
        if not is_function_of_run(model):
            _expect("model", model, Model, _MODEL_EXAMPLE)
        _expect(
            "checkpoint", checkpoint, CheckpointAdapter | None, "an adapter, such as open_checkpoint(url)"
        )
        _expect("defaults", defaults, Mapping | None, 'a dict, such as {"system_prompt": "..."}')
        _expect("registry", registry, ToolRegistry | None, "ToolRegistry(tools)")
        _expect("tracing", tracing, Middleware | None, "agentdock.tracing.Tracing()")
        _expect("screen", screen, Screen | None, "Screen(prompt=..., reply=...), or a Guardrails' .screen")
        check_names(defaults or {}, _RUN_OPTIONS - {"run_id", "replacing", "after_run"})
        settings = settle(defaults or {}, {})
        self._namespace = settings.session_namespace
        middleware = list(middleware) if isinstance(middleware, Iterable) else middleware
        summarizer = summarizer_for(model, context_management)
        tools_for = tools if is_function_of_run(tools) else None
        self._definition = AgentDefinition(
            model=model,
            registry=ToolRegistry() if registry is None else registry,
            tools_for=tools_for,
            defaults=dict(defaults or {}),
            own_hooks=hooks_of(middleware, summarizer=None, screen=screen or Screen(), tracing=None),
            hooks=hooks_of(middleware, summarizer=summarizer, screen=screen or Screen(), tracing=tracing),
            name=name,
            context_for=context_for,
        )
        for each in (model, summarizer and summarizer.model):
            if isinstance(each, Model):
                self._definition.models[id(each)] = each
        if settings.output_type is not None:
            self._definition.outputs.of(settings.output_type)
        self._concurrency, self._queue = checked("concurrency", _AFTER, concurrency), queue
        self._lease_ttl = to_seconds("lease_ttl", lease_ttl)
        self._store_in(checkpoint or MemoryCheckpoint())
        self._checkpoint_is_fixed = checkpoint is not None
        self._owns_checkpoint = True
        self._closing: asyncio.Task[None] | None = None
        self._owns_models = True
        self._hosted: list[AgentDock] = []
        if not tools_for:
            self.register_tools(cast(Iterable[Tool], tools))

    @property
    def continues_runs(self) -> bool:
        """Whether it has a `context_for`, and so continues its own runs and needs no context from a host."""
        return self._worker is not None

    async def run(
        self, prompt: Prompt, context: Any = None, *, session_id: str, **options: Unpack[RunOptions]
    ) -> RunResult:
        """Run a prompt until it ends or waits for approval. Cancelling this call cancels the run.

        `context` goes to tools and their rules, and is never stored.
        """
        return await complete(*self._to_start(prompt, context, session_id, options))

    async def stream(
        self, prompt: Prompt, context: Any = None, *, session_id: str, **options: Unpack[RunOptions]
    ) -> RunHandle:
        """Start a run, and return a handle to its events and result."""
        return await launch(*self._to_start(prompt, context, session_id, options))

    async def submit(
        self,
        prompt: Prompt,
        *,
        session_id: str,
        after: Duration | None = None,
        at: datetime | None = None,
        **options: Unpack[SubmitOptions],
    ) -> str:
        """Store a run, and return its id. A worker starts it in its turn, and not before `after` or `at`."""
        check_names(options, SubmitOptions.__optional_keys__)
        if self._definition.name is None:
            raise InvalidArgumentError("To submit runs, give the agent a name and a context_for.")
        if after is not None and at is not None:
            raise InvalidArgumentError("Give after or at, not both.")
        delay = 0 if after is None else to_seconds("after", after, zero=True)
        moment = None if at is None else timestamp_of("at", at)
        run = self._new_run(options.get("run_id") or new_run_id(), None, session_id, options)
        with self._in_use():
            work = submitting.submit(run, prompt_parts(prompt), after=delay, at=moment)
            if (line := await self._runs.storage.shielded(work)) and self._worker:
                await self._worker.notify(line)
        return run.run_id

    async def signal(self, key: str, payload: Json = None, *, session_namespace: str | None = None) -> None:
        """Wake the calls that wait for `key`. The signal is kept for a week, and a repeat is harmless."""
        name = signal_key(self._namespace_or(session_namespace), checked("key", ID, key))
        with self._in_use():
            work = send_signal(self._runs.storage.lines, name, payload_of(payload))
            for line in await self._runs.storage.shielded(work):
                if self._worker:
                    await self._worker.notify(line)

    async def cancel_call(
        self,
        tool_call_id: str,
        *,
        session_id: str,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> bool:
        """End a call in the background, and return whether it did. The model is told at its next step."""
        call_id, address = (
            checked("tool_call_id", ID, tool_call_id),
            self._address(session_id, session_namespace),
        )
        with self._in_use():
            work = cancel_call(self._runs, address, call_id, optional("principal", ID, principal))
            return await self._runs.storage.shielded(work)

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

    async def recover(
        self, run_id: str, context: Any = None, *, session_id: str, **options: Unpack[ResumeOptions]
    ) -> RunResult:
        """Continue a run whose process died. For a run that has ended or waits, return its result."""
        check_names(options, _RESUME_OPTIONS)
        run = self._new_run(checked("run_id", ID, run_id), context, session_id, options)
        return await complete(run, admission.recover)

    def events(
        self, run_id: str, *, session_id: str, after: int = 0, session_namespace: str | None = None
    ) -> AsyncIterator[AgentEvent]:
        """A run's events past the `logical_sequence` `after`, from any process, until it ends or waits.

        Raises `RunOrphanedError` if the run's process has died.
        """
        return one_by_one(self._event_batches(run_id, session_id, after, session_namespace))

    async def stop(self, run_id: str, *, session_namespace: str | None = None) -> bool:
        """Cancel a run in any process, also a queued, waiting or orphaned one. Returns whether it did."""
        with self._in_use():
            run_key = self._run_key(run_id, session_namespace)
            return await self._runs.storage.shielded(stop(self._runs, run_key))

    def register_tool(self, tool: Tool) -> None:
        """Add a tool. A name that is taken is an error."""
        self._definition.registry.register(tool)

    def register_tools(self, tools: Iterable[Tool]) -> None:
        """Add all of the tools, or none if one is refused."""
        self._definition.registry.register_tools(tools)

    def get_tool(self, name: str) -> Tool | None:
        """The tool with that name, if there is one."""
        return self._definition.registry.get_tool(name)

    def get_tools(self) -> list[Tool]:
        """The tools, in the order of their registration."""
        return self._definition.registry.get_tools()

    def get_tool_schemas(self) -> tuple[ToolSchema, ...]:
        """The name, description and parameters that the model sees of each tool."""
        return self._definition.registry.get_tool_schemas()

    def as_tool(self, *, name: str, description: str, **options: Unpack[ToolOptions]) -> Tool:
        """This agent as a tool of another. It shares that one's storage, context, stop and usage limits.

        With `share_limits` it also has that run's other limits, and draws on its `max_steps`.
        """
        return agent_tool(self._definition, name, description, **options)

    def as_handoff(self, *, name: str, description: str, **options: Unpack[ToolOptions]) -> Tool:
        """A tool that passes the conversation to this agent, which answers until it hands on or back."""
        return handoff_tool(self._definition, name, description, **options)

    def use_default_checkpoint(self, checkpoint: CheckpointAdapter) -> bool:
        """For a server: store in `checkpoint`, unless this agent was given one or has been used.

        Returns whether the agent now stores there. It never closes that adapter.
        """
        if not self._checkpoint_is_fixed:
            self._checkpoint_is_fixed, self._owns_checkpoint = True, False
            self._store_in(checkpoint)
        return self._checkpoint is checkpoint

    def hosted(self, name: str, context_for: ContextFor | None, *, takes_work: bool = True) -> "AgentDock":
        """For a host: this agent if it continues its own runs, or else a copy of it that does.

        The copy has the same tools and database, takes `name` unless the agent has one, and closes with the
        agent. Runs that the application makes on the agent itself stay as they are. Without
        `takes_work`, the copy leaves its runs for other processes to continue.
        """
        if self.continues_runs:
            if context_for not in (None, self._definition.context_for):
                raise InvalidArgumentError("The agent has a context_for, so give its host no other.")
            return self
        name, context_for = self._definition.name or name, context_for or _no_context
        for known in self._hosted:
            made = known._definition
            if (known._checkpoint, made.name, made.context_for) == (self._checkpoint, name, context_for):
                return known
        self._in_use()
        _check_worker(name, context_for, None)
        hosted = copy.copy(self)
        hosted._definition = replace(self._definition, name=name, context_for=context_for)
        hosted._hosted, hosted._owns_checkpoint, hosted._owns_models = [], False, False
        hosted._checkpoint_is_fixed = True
        hosted._concurrency = self._concurrency if takes_work else 0
        hosted._store_in(self._checkpoint)
        self._hosted.append(hosted)
        return hosted

    async def initialize(self) -> None:
        """Connect to the database, and begin to take this agent's work, now and not at its first run."""
        with self._in_use():
            await self._checkpoint.initialize()
            self._start_working()

    async def close(self, grace_period: Duration = 5) -> None:
        """Admit nothing new, let runs finish within `grace_period`, cancel the rest, and disconnect.

        An agent with `context_for` starts no further step, and hands its runs over instead.
        """
        seconds = to_seconds("grace_period", grace_period, zero=True, most=1e12)
        self._runs.closing = True
        self._closing = self._closing or asyncio.create_task(self._close(seconds))
        if not self._closing.done():
            await asyncio.shield(self._closing)

    def get_unfinished_run_ids(self) -> list[str]:
        """Runs that this instance is executing, and after `close`, those whose end it couldn't store."""
        return (
            list({run.key: run.run_id for run in self._runs.all() if not run.parent}.values())
            + self._runs.cut_off
            + [run_id for each in self._hosted for run_id in each.get_unfinished_run_ids()]
        )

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
        if self._worker:
            await self._worker.stop()
        hosted = asyncio.gather(*[each.close(grace_period) for each in self._hosted])
        await self._runs.close(grace_period)
        await hosted
        if self._owns_models:
            await asyncio.gather(*map(_release, list(self._definition.models.values())))
        if self._owns_checkpoint:
            await _release(self._checkpoint)

    def _store_in(self, checkpoint: CheckpointAdapter) -> None:
        agent = self._definition
        self._checkpoint = checkpoint
        self._runs = ActiveRuns(SessionStorage(checkpoint, self._lease_ttl), agent.context_for and agent.name)
        self._worker = (
            Worker(self._runs, agent, self._concurrency, self._queue) if agent.context_for else None
        )

    def _start_working(self) -> None:
        if self._worker:
            self._checkpoint_is_fixed = True
            self._worker.start()

    def _to_start(
        self, prompt: Prompt, context: Any, session_id: str, options: RunOptions
    ) -> tuple[Run, Admit]:
        check_names(options, _RUN_OPTIONS)
        run = self._new_run(options.get("run_id") or new_run_id(), context, session_id, options)
        return run, partial(admission.start, prompt=prompt_parts(prompt))

    def _to_resume(
        self, run_id: str, approvals: Decisions, context: Any, session_id: str, options: ResumeOptions
    ) -> tuple[Run, Admit]:
        check_names(options, _RESUME_OPTIONS)
        run = self._new_run(checked("run_id", ID, run_id), context, session_id, options)
        return run, partial(admission.resume, decisions=checked_decisions(approvals))

    def _new_run(self, run_id: str, context: Any, session_id: str, options: Mapping[str, Any]) -> Run:
        self._in_use()
        self._checkpoint_is_fixed = True
        self._start_working()
        address = self._address(session_id, options.get("session_namespace"))
        run = Run(self._runs, self._definition, address, run_id, context, options)
        check_branching(run.settings)
        return run

    async def _event_batches(
        self, run_id: str, session_id: str, after: int, namespace: str | None
    ) -> AsyncGenerator[list[AgentEvent], None]:
        with self._in_use():
            address, after = self._address(session_id, namespace), checked("after", _AFTER, after)
            _, found = await look_up(self._checkpoint.store, self._run_key(run_id, namespace))
        if found is None or found.record.address != address:
            raise RunNotFoundError(f"Session {session_id!r} has no run {run_id!r}.")
        async for events in follow_found(self._runs, found, after):
            yield events


async def _release(resource: Model | CheckpointAdapter) -> None:
    try:
        await asyncio.wait_for(resource.close(), 2)
    except Exception as error:
        logger.warning("%s didn't close: %s", type(resource).__name__, type(error).__name__)


def _no_context(principal: str | None, namespace: str | None) -> None:
    return None


def _check_worker(name: str | None, context_for: ContextFor | None, queue: WorkQueue | None) -> None:
    if name is not None:
        checked("name", ID, name)
    if context_for is not None and not callable(context_for):
        raise InvalidArgumentError("context_for must be a function of (principal, namespace).")
    if context_for and name is None:
        raise InvalidArgumentError("context_for needs a name, by which the agent knows its own runs.")
    if queue is not None and not (context_for and hasattr(queue, "channel")):
        raise InvalidArgumentError("queue takes a ProcrastinateQueue, and needs a name and a context_for.")


def _expect(name: str, value: object, kind: Any, example: str) -> None:
    if not isinstance(value, kind):
        given = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        raise InvalidArgumentError(f"{name} can't be {given}. Use {example}.")
