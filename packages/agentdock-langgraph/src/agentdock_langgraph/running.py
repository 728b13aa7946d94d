"""Doing a run on a compiled graph, and continuing one whose process died."""

import copy
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import Any, cast
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.errors import ParentCommand
from langgraph.types import Command, StateSnapshot

from agentdock_checkpoint import CheckpointError
from agentdock_server import Chunk, GraphRun, Json, Scope

from .chunks import Translator
from .cloning import Saver
from .commands import is_by_id, to_command
from .factories import Compiled
from .langgraph_internals import CONFIG_KEY_STRICT_RESUME, PULL, RESUME, update_pairs
from .validation import retract_if_invalid, unvalidated, validate, validates

_NO_TASK = str(UUID(int=0))
"""The task under which LangGraph stores a command's writes."""


def config_of(scope: Scope, run: GraphRun | None = None) -> RunnableConfig:
    """The client's config, under what the server knows to be true."""
    ids: Json = {"graph_id": scope.graph_id, "assistant_id": scope.assistant_id, "thread_id": scope.thread_id}
    ids = {name: value for name, value in ids.items() if value} | ({"run_id": run.run_id} if run else {})
    configurable = {**scope.config.get("configurable", {}), **scope.checkpoint, **ids}
    if user := scope.user:
        configurable["langgraph_auth_user"] = user
        configurable["langgraph_auth_permissions"] = list(user.permissions)
        configurable["langgraph_auth_user_id"] = user.identity
        if configurable.get("user_id") is None:
            configurable["user_id"] = user.identity
        # A checkpoint records who made it, and there a client's metadata would win over `configurable`.
        ids |= {name: configurable[name] for name in ("user_id", "langgraph_auth_user_id")}
    config: Json = {**scope.config, "configurable": configurable}
    config["metadata"] = {**scope.config.get("metadata", {}), **run.metadata, **ids} if run else ids
    if run:
        config["run_id"] = UUID(run.run_id)
        configurable["__agentdock_is_leaving"] = run.is_leaving
        configurable[CONFIG_KEY_STRICT_RESUME] = run.strict_resume and run.attempt == 1
    return cast(RunnableConfig, config)


async def stream(graph: Compiled, saver: Saver, run: GraphRun) -> AsyncGenerator[Chunk, None]:
    translator = Translator(run)
    if run.attempt > 1:
        latest = replace(run.scope, checkpoint={})
        state = await graph.aget_state(config_of(latest))
        if (state.metadata or {}).get("run_id") != run.run_id:
            run = await _what_remains(saver, run, state)
        elif await _at_breakpoint(graph, run, state):
            for mode, data in (("values", state.values), ("updates", {"__interrupt__": []})):
                if mode in run.stream_mode:
                    yield Chunk(mode, data)
            return
        else:
            run = replace(run, scope=latest, input=None, command=None)
    if run.command and run.command.get("update"):
        await _try_update(graph, saver, run)
    try:
        async with aclosing(_items(graph, run, translator)) as items:
            async for item in items:
                for chunk in [item] if isinstance(item, Chunk) else translator.translate(item):
                    yield chunk
    except ParentCommand as command:
        # The parent is the graph that called this server through `RemoteGraph`.
        yield Chunk("command", {**asdict(command.args[0]), "graph": Command.PARENT})
    except Exception as error:
        for chunk in translator.fail(error):
            yield chunk
        if validates(graph) and not isinstance(error, CheckpointError):
            await _leave_usable(graph, saver, run)
        raise


async def _leave_usable(graph: Compiled, saver: Saver, run: GraphRun) -> None:
    """Only the run's own checkpoint is taken back. An older one may be waiting for a fix to the graph."""
    config = config_of(replace(run.scope, checkpoint={}), run)
    saved = await saver.aget_tuple(config)
    if saved and saved.metadata.get("run_id") == run.run_id:
        await retract_if_invalid(graph, config)


async def _try_update(graph: Compiled, saver: Saver, run: GraphRun) -> None:
    """LangGraph stores an update before a reducer can refuse it, and every later read and run would fail."""
    command = _command(run)
    writes = [(_NO_TASK, channel, value) for channel, value in update_pairs(command)]

    async def with_update(config: RunnableConfig) -> CheckpointTuple | None:
        saved = await saver.aget_tuple(config)
        return saved._replace(pending_writes=copy.deepcopy(writes)) if saved else None

    trial = with_saver(unvalidated(graph), saver, aget_tuple=with_update)
    state = await trial.aget_state(config_of(run.scope))
    due = [task.name for task in state.tasks if task.path[0] == PULL]
    if state.created_at:
        validate(graph, state.values, [*due, *(to for to in command.goto if isinstance(to, str))])


def with_saver(graph: Compiled, saver: Saver, **methods: object) -> Compiled:
    """The graph on a copy of the saver that has these methods instead of its own."""
    graph = copy.copy(graph)
    graph.checkpointer = copy.copy(saver)
    vars(graph.checkpointer).update(methods)
    return graph


def _items(graph: Compiled, run: GraphRun, translator: Translator) -> AsyncGenerator[Any, None]:
    given = _command(run) if run.command else run.input
    options: Json = {
        "context": _context(graph, run.scope.context),
        "stream_mode": translator.modes,
        "subgraphs": translator.subgraphs,
        "interrupt_before": run.interrupt_before,
        "interrupt_after": run.interrupt_after,
        "durability": run.durability,
    }
    config = config_of(run.scope, run)
    if translator.tool_errors:
        config["callbacks"] = [translator.tool_errors]
    if "events" in run.stream_mode:
        return _with_events(graph.astream_events(given, config, version="v2", **options), translator)
    return cast(AsyncGenerator[Any, None], graph.astream(given, config, **options))


async def _with_events(events: Any, translator: Translator) -> AsyncGenerator[Any, None]:
    """The other modes' items arrive as the root's own stream events."""
    async with aclosing(events):
        async for event in events:
            if event["event"] == "on_chain_stream" and not event["parent_ids"]:
                yield event["data"]["chunk"]
                yield translator.root_event(event)
            elif "langsmith:hidden" not in event.get("tags", ()):
                yield Chunk("events", event)


def _context(graph: Compiled, context: Json) -> Json | None:
    """The context mirrors `configurable`, which may have keys that a dataclass would refuse."""
    fields = getattr(graph.context_schema, "__dataclass_fields__", None)
    if fields is not None:
        return {name: value for name, value in context.items() if name in fields}
    return context if context or graph.context_schema else None


async def _what_remains(saver: Saver, run: GraphRun, state: StateSnapshot) -> GraphRun:
    """Without the parts of its command that took effect. They are stored before any checkpoint is."""
    if not run.command:
        return run
    command, resume = dict(run.command), _command(run).resume
    if is_by_id(resume) and run.scope.checkpoint.get("checkpoint_id") in (None, _id(state)):
        # LangGraph would give a used answer to the node's next question.
        waiting = {each.id for each in state.interrupts}
        command["resume"] = {id: answer for id, answer in resume.items() if id in waiting} or None
    saved = await saver.aget_tuple(config_of(run.scope))
    writes = saved.pending_writes or () if saved else ()
    if any(task == _NO_TASK and channel != RESUME for task, channel, _ in writes):
        command = {"resume": command.get("resume")}
    remains = command.get("resume") is not None or command.get("update") or command.get("goto")
    return replace(run, command=command if remains else None)


def _id(state: StateSnapshot) -> str | None:
    return state.config["configurable"].get("checkpoint_id")


def _command(run: GraphRun) -> Any:
    return run.command and to_command(run.command, () if run.scope.checkpoint else run.pending_interrupts)


async def _at_breakpoint(graph: Compiled, run: GraphRun, state: StateSnapshot) -> bool:
    """Continuing passes over a breakpoint, so one that the dead process reached must be honoured here."""
    if not state.next or (state.metadata or {}).get("source") != "loop":
        return False
    if _names(run.interrupt_before or graph.interrupt_before_nodes, state.next):
        return True
    after = run.interrupt_after or graph.interrupt_after_nodes
    if not after or not state.parent_config:
        return False
    return _names(after, [task.name for task in (await graph.aget_state(state.parent_config)).tasks])


def _names(breakpoints: Sequence[str], nodes: Sequence[str]) -> bool:
    return any(node != "__start__" and (breakpoints == "*" or node in breakpoints) for node in nodes)
