"""An agent as a node of an application's graph."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from itertools import count
from typing import Any, TypeAlias, TypeVar

from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.runtime import get_runtime

from agentdock_checkpoint import MemoryCheckpoint
from agentdock_checkpoint.coordination import call
from agentdock_checkpoint.saver import CheckpointSaver
from agentdock_contracts import (
    AgentDockError,
    InvalidArgumentError,
    InvalidResumeError,
    RunInfo,
    RunNotFoundError,
    RunResult,
    clean_json,
)
from agentdock_contracts.langchain_format import check_answerer, decide, interrupt_of, read_answer

from ..agent import AgentDock
from ..blocking import BlockingAgentDock
from ..errors import storage_errors
from ..options import ID, checked
from ..runs.handle import RunHandle
from .isolation import outside_any_graph
from .langgraph_internals import NodeTask
from .node_output import messages_of, relay
from .node_sessions import NodeSession, locate

_T = TypeVar("_T")
_Update: TypeAlias = dict[str, list[BaseMessage]]
_ContextFor: TypeAlias = Callable[[str | None, str | None], Any]
_NamespaceFor: TypeAlias = Callable[[RunnableConfig], str | Awaitable[str]]
_GRACE_SECONDS = 4
"""For a running tool when the server shuts down. The server waits five for a graph that it has cancelled."""


class RunFailedError(AgentDockError):
    """A node's run failed or was stopped. `code` is its `error_code`, or else `run_cancelled`."""

    def __init__(self, message: str, *, code: str | None = None, result: RunResult | None = None) -> None:
        super().__init__(message, code=code)
        self.result = result
        """The run as it ended, with the calls that it had made."""


def as_node(
    agent: AgentDock | BlockingAgentDock,
    *,
    context_for: _ContextFor | None = None,
    namespace_for: _NamespaceFor | None = None,
) -> Runnable[Any, _Update]:
    """A node for a graph with `messages`. An approval is an interrupt, and no tool starts twice.

    `namespace_for(config)` names the tenant. `context_for(principal, namespace)` gives the context for the
    tools of a run that this principal asked for. Both may be async.
    """
    dock = agent.agent if isinstance(agent, BlockingAgentDock) else agent
    if not isinstance(dock, AgentDock):
        raise InvalidArgumentError(f"as_node takes an AgentDock, not a {type(agent).__name__}.")

    def work(state: Any, config: RunnableConfig, *, blocking: bool) -> Coroutine[Any, Any, _Update]:
        task = NodeTask(config, blocking=blocking)
        _choose_database(dock, task)
        return _Execution(dock, task, _messages(state), context_for, namespace_for).perform()

    # The agent has to work on the event loop of its database's connections, and the saver knows which it is.
    def invoke(state: Any, config: RunnableConfig) -> _Update:
        prepared = work(state, config, blocking=True)
        if isinstance(agent, BlockingAgentDock):
            return agent._portal.call(lambda: prepared)
        return dock._checkpoint.saver._runner.wait(prepared)

    async def ainvoke(state: Any, config: RunnableConfig) -> _Update:
        prepared = work(state, config, blocking=False)
        return await dock._checkpoint.saver._runner.run(prepared)

    return RunnableLambda(invoke, ainvoke, name="agent")


def _choose_database(agent: AgentDock, task: NodeTask) -> None:
    """A graph that outlived the agent's record of its calls would have them made again."""
    if isinstance(task.saver, CheckpointSaver):
        database = task.saver._runner._store._adapter
        durable = not isinstance(database, MemoryCheckpoint)
        agent.use_default_checkpoint(database)  # type: ignore[arg-type]
    else:
        durable = task.saver is not None and not isinstance(task.saver, InMemorySaver)
    if durable and isinstance(agent._checkpoint, MemoryCheckpoint):
        raise InvalidArgumentError(
            f"The graph survives a restart, but the agent of node {task.path!r} stores in memory and would "
            "forget what its tools did. Give it a database: AgentDock(..., checkpoint=open_checkpoint(url))."
        )


def _messages(state: Any) -> list[BaseMessage]:
    given = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", None)
    if not given:
        raise InvalidArgumentError("An agent's node needs a state with `messages`, and at least one of them.")
    return convert_to_messages(given if isinstance(given, list) else [given])


class _Execution:
    """Takes the node's run from wherever it stands to its next pause or its end."""

    _session: NodeSession
    _run_id: str

    def __init__(
        self,
        agent: AgentDock,
        task: NodeTask,
        messages: list[BaseMessage],
        context_for: _ContextFor | None,
        namespace_for: _NamespaceFor | None,
    ) -> None:
        self._agent = agent
        self._task = task
        self._messages = messages
        self._context_for = context_for
        self._namespace_for = namespace_for
        self._namespace = agent._namespace
        values = task.config["configurable"]
        self._thread = f"task:{task.id}" if task.thread is None else task.thread
        self._served = "assistant_id" in values
        self._is_leaving: object = values.get("__agentdock_is_leaving")
        if self._served:
            # A server's clients choose the thread's id and `user_id`, so neither is taken as it comes.
            self._thread = f"graph:{values.get('graph_id')}:{self._thread}"
            self._user = values.get("langgraph_auth_user_id")
        else:
            self._user = None if values.get("user_id") is None else str(values["user_id"])
            self._namespace = values.get("session_namespace") or self._namespace

    async def perform(self) -> _Update:
        if self._namespace_for:
            named: object = await call(self._namespace_for, self._task.config)
            self._namespace = checked("result of namespace_for", ID, named)
        with storage_errors():
            store = self._agent._checkpoint.store
            self._session, stem = await locate(
                store, self._task, self._thread, self._namespace, self._messages
            )
            asked = await self._task.asked()
            found = await self._find_run(stem)
            if found:
                await self._session.remember(self._messages)
            elif asked:
                found = await self._run_that_asked(asked)
            result = await (self._continue(found, asked) if found else self._start())
        if result.status == "waiting_for_approval":
            await self._pause(result)
        if result.status != "completed":
            code = result.error_code or "run_cancelled"
            message = f"Run {result.run_id!r} didn't finish ({code}). {result.error or 'It was stopped.'}"
            raise RunFailedError(message, code=code, result=result) from result.exception
        return {"messages": messages_of(result)}

    async def _find_run(self, stem: str) -> RunInfo | None:
        """The node's run, if it has begun. One that ended early is tried again only if it called no tool."""
        runtime = get_runtime().execution_info
        retried = runtime is not None and runtime.node_attempt > 1
        for attempt in count(1):
            self._run_id = stem if attempt == 1 else f"{stem}_{attempt}"
            found = await self._agent.get_run(self._run_id, session_namespace=self._namespace)
            if found is None or found.status not in ("failed", "cancelled"):
                break
            if (await self._result(found)).tool_calls:
                break
            # A retry policy must not undo a stop. An earlier stop, which a caller has overruled, is history.
            if found.status == "cancelled" and retried:
                later = await self._agent.get_run(f"{stem}_{attempt + 1}", session_namespace=self._namespace)
                if later is None:
                    break
        return found

    async def _run_that_asked(self, asked: str) -> RunInfo | None:
        """A resume may also update `messages`, and the run's id then no longer follows from them."""
        session_id = self._session.address.session_id
        session = await self._agent.get_session(session_id, session_namespace=self._namespace)
        requests = session.pending_approvals if session else []
        if not (session and session.open_run_id and requests and interrupt_of(requests)["id"] == asked):
            raise RunNotFoundError(
                f"The run that waited in session {session_id!r} is missing. It was deleted, or it is in "
                "another namespace or database. Send a new message."
            )
        self._run_id = session.open_run_id
        return await self._agent.get_run(self._run_id, session_namespace=self._namespace)

    async def _start(self) -> RunResult:
        prompt, options = self._session.prompt(self._messages), self._options()
        options |= {"run_id": self._run_id, "on_pending_approval": "supersede"}
        options |= {"principal": self._user} if self._user else {}
        context = await self._context(self._user)

        async def begin() -> RunHandle:
            handle = await self._agent.stream(prompt, context, **options)
            await self._session.remember(self._messages)
            return handle

        return await self._follow(begin(), "")

    async def _continue(self, found: RunInfo, asked: str | None) -> RunResult:
        answer = self._task.take_answer(asked) if asked else None
        result = await self._result(found)
        requests = result.approval_requests
        if answer is None or not requests or interrupt_of(requests)["id"] != asked:
            return result
        if self._served:
            check_answerer(requests, self._user, found.principal)
        decisions = decide(requests, read_answer(answer), self._user)
        context = await self._context(found.principal)
        reply = next(each for each in reversed(result.messages) if each.role == "assistant")
        try:
            resuming = self._agent.resume_stream(self._run_id, decisions, context, **self._options())
            return await self._follow(resuming, reply.message_id)
        except InvalidResumeError:
            # If another resume came first, its outcome is this node's too.
            if (result := await self._result(found)).approval_requests == requests:
                raise
            return result

    async def _result(self, found: RunInfo) -> RunResult:
        """Of a run that has ended, waits, is live elsewhere, or has lost its process and goes on here."""
        context = await self._context(found.principal) if found.status != "completed" else None
        return await _apart(self._agent.recover(self._run_id, context, **self._options()))

    async def _follow(self, beginning: Awaitable[RunHandle], reply_id: str) -> RunResult:
        try:
            handle = await _apart(beginning)
            await relay(handle, reply_id)
            return await handle.result()
        except asyncio.CancelledError:
            runs = list(self._agent._runs.by_key.get(self._session.address.key_of(self._run_id), ()))
            if callable(self._is_leaving) and self._is_leaving():
                await asyncio.gather(*[run.hand_over(_GRACE_SECONDS) for run in runs])
            else:
                # Nobody would see what its tools went on to do.
                for run in runs:
                    run.stop("Its graph was cancelled.")
            raise

    async def _pause(self, result: RunResult) -> None:
        if self._task.saver is None:
            await self._agent.stop(self._run_id, session_namespace=self._namespace)
            raise InvalidArgumentError(
                f"The tool {result.approval_requests[0].tool_call.name!r} needs approval or an answer, "
                "but a graph with no checkpointer can't wait. Compile it with one, and invoke it with a "
                "thread_id."
            )
        interrupt = interrupt_of(result.approval_requests)
        await self._task.interrupt(interrupt["id"], clean_json(interrupt["value"]))

    async def _context(self, principal: str | None) -> Any:
        return await call(self._context_for, principal, self._namespace) if self._context_for else None

    def _options(self) -> dict[str, Any]:
        session_id = self._session.address.session_id
        return {"session_id": session_id, "session_namespace": self._namespace, "on_busy": "wait"}


async def _apart(work: Awaitable[_T]) -> _T:
    with outside_any_graph():
        return await work
