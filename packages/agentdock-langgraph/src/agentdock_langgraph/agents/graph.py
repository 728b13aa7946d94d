"""Drives an agent for the server. A thread is a session, and its journal is the only state."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Self

from agentdock_checkpoint import CheckpointUnavailableError
from agentdock_checkpoint.coordination import Tasks, call
from agentdock_contracts import (
    Agent,
    AgentDockError,
    ApprovalPendingError,
    InvalidResumeError,
    RunInfo,
    RunOrphanedError,
    RunResult,
    RunStream,
    StorageError,
)
from agentdock_contracts.langchain_format import check_answerer, decide, interrupt_of, transcript
from agentdock_server import AgentGraph, ApiError, Chunk, GraphRun, Json, Scope, Storage, User, public_failure

from .checkpoints import START, checkpoints, named_in, plan_run, public_id
from .history import start_state, states
from .links import Link, Links
from .reading import Asked, read_input, read_resume
from .streaming import MODES, EventTranslator

_OPEN = ("queued", "running", "orphaned", "waiting_for_approval")


def agentdock_graph(
    agent: Agent,
    *,
    context_for: Callable[[str | None, str | None], Any] | None = None,
    namespace_for: Callable[[User], Any] | None = None,
) -> AgentGraph:
    """Present an `AgentDock` as a graph with `messages`. The server closes the agent when it ends.

    An agent that was given no `checkpoint` stores in the server's database.
    `namespace_for(user)` names the tenant of an authenticated user. `context_for(principal, namespace)` gives
    the context for the tools of a run that this principal asked for. Both may be async. An agent that has
    its own `context_for` needs none here.
    """
    return ServedAgent(agent, context_for, namespace_for)


class ServedAgent:
    """It has no rollback and no state updates, which would erase the record of what tools did."""

    stream_modes = MODES
    _links: Links
    _neighbours: Collection[str] = ()
    """The graphs whose agents may store in the same database without the application having chosen that."""

    def __init__(
        self,
        agent: Agent,
        context_for: Callable[..., Any] | None,
        namespace_for: Callable[..., Any] | None,
    ) -> None:
        self._agent = agent
        self._context_for = context_for
        self._namespace_for = namespace_for
        self._given = agent
        self._tasks = Tasks()

    def attach(self, storage: Storage) -> AgentGraph:
        attached = ServedAgent(self._agent, self._context_for, self._namespace_for)
        attached._links = Links(storage.checkpoint.store)
        use_default = getattr(self._agent, "use_default_checkpoint", None)
        if use_default and use_default(storage.checkpoint):
            attached._neighbours = storage.graph_ids
        attached._agent = self._agent.hosted(
            f"server:{storage.graph_id}", self._context_for, takes_work=storage.takes_work
        )
        return attached

    async def __aenter__(self) -> Self:
        await self._agent.initialize()
        return self

    async def __aexit__(self, *_: object) -> None:
        # That closes the hosted agent too, which hands its runs over.
        if isinstance(self._given, AbstractAsyncContextManager):
            await self._given.__aexit__(None, None, None)

    def check_run(self, run: GraphRun) -> None:
        command, scope = run.command or {}, run.scope
        for field, given, reason in (
            ("checkpoint_ns", scope.checkpoint.get("checkpoint_ns"), "has no subgraphs"),
            ("command.update", command.get("update"), "takes no state updates"),
            ("command.goto", command.get("goto"), "has no nodes to go to"),
            ("interrupt_before", run.interrupt_before, "pauses only for approvals"),
            ("interrupt_after", run.interrupt_after, "pauses only for approvals"),
            ("context", scope.context.keys() - {"cron_id"}, "gets its context from the host, not a client"),
            ("config.recursion_limit", scope.config.get("recursion_limit"), "is limited by its max_steps"),
            ("config.max_concurrency", scope.config.get("max_concurrency"), "has its max_concurrent_tools"),
            ("stream_mode", set(run.stream_mode) - set(MODES), f"streams only {', '.join(MODES)}"),
        ):
            if given:
                raise ApiError(422, f"{field}: An Agentdock agent {reason}.")
        if command:
            read_resume(command.get("resume"))
        elif run.input is not None or not named_in(scope.checkpoint):
            read_input(run.input)

    async def stream(self, run: GraphRun) -> AsyncIterator[Chunk]:
        try:
            async for chunk in self._perform(run):
                yield chunk
        except StorageError as error:
            if error.code == "storage_unavailable":
                # This makes the server try again, instead of failing the run.
                raise CheckpointUnavailableError(str(error)) from error
            raise

    async def stop(self, run: GraphRun) -> None:
        with suppress(ApiError):
            if link := await self._find(run.scope):
                await self._stop(link, None if run.command else run.run_id)

    async def get_state(self, scope: Scope, *, subgraphs: bool = False) -> Json:
        found = await self.get_state_history(scope, limit=1, before=None, metadata={})
        return found[0] if found else {}

    async def get_state_history(
        self, scope: Scope, *, limit: int, before: str | None, metadata: Json
    ) -> list[Json]:
        if scope.checkpoint.get("checkpoint_ns"):
            raise ApiError(404, "checkpoint_ns: An Agentdock agent has no subgraphs.")
        link, named, found = await self._find(scope), named_in(scope.checkpoint), []
        if link is None:
            return []
        if named == START:
            return [start_state(scope.thread_id)]
        page = 1000 if named or metadata else min(limit + 1, 1000)
        async for state, values in states(self._agent, link, scope.thread_id, page=page, before=before):
            own = state["checkpoint"]["checkpoint_id"]
            if named in (None, own) and metadata.items() <= state["metadata"].items():
                found.append(state | {"values": values()})
                if len(found) == limit:
                    break
        return found

    async def delete_thread(self, scope: Scope) -> None:
        if link := await self._links.get(scope):
            await self._stop(link, None)
            await self._agent.delete_session(link.session_id, session_namespace=link.namespace)
            await self._links.delete(scope)

    async def get_graph(self, scope: Scope, *, xray: int | bool) -> Json:
        nodes = ("__start__", "model", "tools", "__end__")
        edges = (("__start__", "model"), ("model", "tools"), ("tools", "model"), ("model", "__end__"))
        return {
            "nodes": [{"id": node, "data": {"name": node}} for node in nodes],
            "edges": [
                {"source": one, "target": other, "conditional": one == "model"} for one, other in edges
            ],
        }

    async def get_schemas(self, scope: Scope) -> Json:
        messages = {"type": "array", "items": {"type": "object"}}
        state = {"type": "object", "properties": {"messages": messages}, "required": ["messages"]}
        schemas = dict.fromkeys(("input_schema", "output_schema", "state_schema"), state)
        return {**schemas, "config_schema": None, "context_schema": None}

    async def _perform(self, run: GraphRun) -> AsyncIterator[Chunk]:
        link = await self._find(run.scope) or await self._link(run.scope)
        link, messages, begun = await (self._resume if run.command else self._start)(run, link)
        translator = EventTranslator(run, messages)
        for chunk in translator.values():
            yield chunk
        result = None
        if isinstance(begun, str):
            result = await self._result(link, begun)
        elif begun:
            with suppress(RunOrphanedError):
                async for event in begun:
                    for chunk in translator.tell(event):
                        yield chunk
                result = await begun.result()
            result = result or await self._result(link, begun.run_id)
        session = await link.session(self._agent)
        for chunk in translator.conclude(
            transcript(session.messages, link.client_ids), session.pending_approvals
        ):
            yield chunk
        if result and result.status in ("failed", "cancelled"):
            code = result.error_code or "run_cancelled"
            told = (
                public_failure(result.run_id, code, result.error) if result.error else "The run was stopped."
            )
            raise AgentDockError(f"{code}: {told}", code=code)

    async def _start(self, run: GraphRun, link: Link) -> tuple[Link, list[Json], RunStream | str | None]:
        """The link, the messages so far, and a handle.

        In its place is the run's id if an earlier attempt began it, or `None` if it is queued.
        """
        asked = None if run.input is None else read_input(run.input)
        earlier = run.attempt > 1 and await self._info(link, run.run_id)
        if earlier:
            begun: RunStream | str | None = None if earlier.status == "queued" else run.run_id
        else:
            if link.started:
                await link.session(self._agent)
            begun = await self._begin(run, link, asked)
        messages = (await link.session(self._agent)).messages
        if begun is None:
            return link, transcript(messages, link.client_ids), None
        prompt = max(index for index, message in enumerate(messages) if message.role == "user")
        if (client_id := asked and asked.message_id) or not link.started:
            link = link.naming(messages[prompt].message_id, client_id) if client_id else link
            link = link.model_copy(update={"started": True})
            await self._links.save(run.scope, link)
        # The agent may be further already, and its events will tell of that.
        known = messages if isinstance(begun, str) else messages[: prompt + 1]
        return link, transcript(known, link.client_ids), begun

    async def _begin(self, run: GraphRun, link: Link, asked: Asked | None) -> RunStream | None:
        asked, branching = await plan_run(self._agent, link, run.scope.checkpoint, asked)
        options = {**link.options, **branching, "run_id": run.run_id}
        if user := run.scope.user:
            options["principal"] = user.identity
        try:
            return await self._agent.stream(
                asked.prompt, on_pending_approval="refuse" if run.scheduled else "supersede", **options
            )
        except ApprovalPendingError:
            # The answer is a run of the same thread, so this one can't stay and wait for it.
            del options["on_busy"]
            await self._agent.submit(asked.prompt, **options)
            return None

    async def _resume(self, run: GraphRun, link: Link) -> tuple[Link, list[Json], RunStream | str]:
        named, answer = read_resume((run.command or {})["resume"])
        session, user = await link.session(self._agent), run.scope.user
        messages, requests = transcript(session.messages, link.client_ids), session.pending_approvals
        # A bare answer is for the pause that its sender could see, so a double click can't approve the next.
        meant = named or next(iter(run.seen_interrupts or run.pending_interrupts), None)
        if requests and session.open_run_id and meant == interrupt_of(requests)["id"]:
            if checkpoint_id := named_in(run.scope.checkpoint):
                pause = await anext(checkpoints(self._agent, link, page=1))
                if public_id(pause.checkpoint_id) != checkpoint_id:
                    raise InvalidResumeError("The interrupt that waits is not at that checkpoint.")
            by, waiting = user.identity if user else None, await self._info(link, session.open_run_id)
            check_answerer(requests, by, waiting.principal if waiting else None)
            decisions = decide(requests, answer, by)
            handle = await self._agent.resume_stream(session.open_run_id, decisions, **link.options)
            return link, messages, handle
        if run.attempt > 1 and meant in run.pending_interrupts and session.messages:
            history = await self._agent.get_session_history(
                link.session_id, limit=1, session_namespace=link.namespace
            )
            return link, messages, history.checkpoints[0].run_id
        raise InvalidResumeError("That interrupt isn't waiting. It may have been answered already.")

    async def _result(self, link: Link, run_id: str) -> RunResult:
        """Of a run that has ended, or that any process has or is about to continue."""
        # Cancelling `recover` would end the run, and the server cancels for a hand-over too.
        return await asyncio.shield(self._tasks.spawn(self._agent.recover(run_id, **link.options)))

    async def _stop(self, link: Link, run_id: str | None) -> None:
        if run_id is None:
            session = await self._agent.get_session(link.session_id, session_namespace=link.namespace)
            run_id = session.open_run_id if session else None
        # A stop loses to a resume that is being admitted, and must then stop what that began.
        while run_id and not await self._agent.stop(run_id, session_namespace=link.namespace):
            info = await self._info(link, run_id)
            if info is None or info.status not in _OPEN:
                return

    async def _info(self, link: Link, run_id: str) -> RunInfo | None:
        return await self._agent.get_run(run_id, session_namespace=link.namespace)

    async def _find(self, scope: Scope) -> Link | None:
        link = await self._links.get(scope)
        if link and scope.user and await _ask(self._namespace_for, scope.user) != link.namespace:
            raise ApiError(404, f"Thread {scope.thread_id} was not found.")
        return link

    async def _link(self, scope: Scope) -> Link:
        if self._namespace_for and scope.user is None:
            raise ApiError(403, "This agent has a namespace_for, so its runs need an authenticated user.")
        # Clients choose thread ids, so the prefix keeps them from naming the application's other sessions.
        session_id = f"thread:{scope.thread_id}"
        if await self._links.any_of(scope.thread_id, self._neighbours):
            # In a shared session, this agent could answer the other's approvals with its own tools.
            session_id += f":{scope.graph_id}"
        link = Link(
            session_id=session_id, namespace=await _ask(self._namespace_for, scope.user), started=False
        )
        await self._links.save(scope, link)
        return link


async def _ask(function: Callable[..., Any] | None, *arguments: object) -> Any:
    """Call one of the host's functions, which may block or be async."""
    return await call(function, *arguments) if function else None
