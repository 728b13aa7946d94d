"""The methods of `AgentDock` that read and manage what is stored."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from agentdock_checkpoint import CheckpointAdapter
from agentdock_checkpoint.coordination import in_thread
from agentdock_contracts import (
    AgentClosedError,
    Duration,
    InvalidArgumentError,
    Message,
    Page,
    RunInfo,
    RunNotFoundError,
    RunStatus,
    Session,
    SessionHistory,
    SessionInfo,
    StepInfo,
    to_seconds,
)

from .definition import AgentDefinition
from .errors import storage_errors
from .importing import imported_effects, imported_messages
from .options import (
    ID,
    METADATA,
    TITLE,
    checked,
    optional,
)
from .runs.run import ActiveRuns
from .sessions import copying, deletion, details, lists, paging, transcripts
from .sessions.catalog import Address
from .sessions.finding import look_up

_LIMIT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=1, le=1000, strict=True)])
_STATUS: TypeAdapter[RunStatus | None] = TypeAdapter(RunStatus | None)


class SessionMethods:
    """None of these calls a model or a tool."""

    _definition: AgentDefinition
    _checkpoint: CheckpointAdapter
    _runs: ActiveRuns
    _namespace: str | None

    @property
    def session_namespace(self) -> str | None:
        """The namespace of a call that names none, from `defaults`."""
        return self._namespace

    async def get_run(self, run_id: str, *, session_namespace: str | None = None) -> RunInfo | None:
        """A run's status, principal, usage and pending requests."""
        with self._in_use():
            _, found = await look_up(self._checkpoint.store, self._run_key(run_id, session_namespace))
            return found and await lists.run_info(self._checkpoint.store, found)

    async def get_run_steps(self, run_id: str, *, session_namespace: str | None = None) -> list[StepInfo]:
        """The model, the system prompt and the tools' names that each step of a run used."""
        with self._in_use():
            _, found = await look_up(self._checkpoint.store, self._run_key(run_id, session_namespace))
            if found is None:
                raise RunNotFoundError(f"There is no run {run_id!r}.")
            return await transcripts.read_steps(self._checkpoint.store, found)

    async def list_runs(
        self,
        *,
        status: RunStatus | None = None,
        principal: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
        all_namespaces: bool = False,
    ) -> Page[RunInfo]:
        """Runs, newest first. `status="waiting_for_approval"` is the approvals inbox."""
        if all_namespaces and session_namespace is not None:
            raise InvalidArgumentError("Give session_namespace or all_namespaces, not both.")
        with self._in_use():
            namespace, status = self._namespace_or(session_namespace), checked("status", _STATUS, status)
            return await lists.list_runs(
                self._runs.storage,
                namespace,
                _principal(principal),
                status,
                _limit(limit),
                cursor,
                everywhere=all_namespaces,
            )

    async def get_session(
        self,
        session_id: str,
        *,
        run_id: str | None = None,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> Session | None:
        """The session's current branch, or the one that ends with `run_id`, and what it waits for.

        With `principal`, a session that has another owner raises `SessionNotFoundError`. So it does in
        every method that names a session which exists.
        """
        with self._in_use():
            return await transcripts.read_session(
                self._checkpoint.store,
                self._address(session_id, session_namespace),
                _principal(principal),
                optional("run_id", ID, run_id),
            )

    async def get_messages(
        self,
        session_id: str,
        *,
        limit: int = 50,
        cursor: str | None = None,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> Page[Message]:
        """The messages of the session's current branch, newest first."""
        with self._in_use():
            store, address = self._checkpoint.store, self._address(session_id, session_namespace)
            session = await transcripts.session_document(store, address, _principal(principal))
            return await paging.read_messages(store, session, _limit(limit), cursor)

    async def get_session_history(
        self,
        session_id: str,
        *,
        principal: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionHistory:
        """The session as it stood at each pause and at each end of a run, newest first."""
        with self._in_use():
            address = self._address(session_id, session_namespace)
            return await transcripts.read_history(
                self._checkpoint.store, address, _principal(principal), _limit(limit), cursor
            )

    async def list_sessions(
        self,
        *,
        principal: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
    ) -> Page[SessionInfo]:
        """Sessions, most recently active first. With `principal`, those that it owns."""
        with self._in_use():
            namespace = self._namespace_or(session_namespace)
            return await lists.list_sessions(
                self._runs.storage, namespace, _principal(principal), _limit(limit), cursor
            )

    async def update_session(
        self,
        session_id: str,
        *,
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionInfo:
        """Set a session's title or replace its metadata, also during a run. An empty title is the default."""
        changes = optional("title", TITLE, title), optional("metadata", METADATA, metadata)
        with self._in_use():
            address = self._address(session_id, session_namespace)
            return await details.update_details(
                self._checkpoint.store, address, _principal(principal), *changes
            )

    async def fork_session(
        self,
        session_id: str,
        new_session_id: str,
        *,
        before: str | None = None,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionInfo:
        """Start a session with a copy of the conversation, or of all that is `before` a user's message."""

        def is_harmless(name: str) -> bool:
            return (tool := self._definition.registry.get_tool(name)) is not None and tool.read_only

        source, target = (self._address(each, session_namespace) for each in (session_id, new_session_id))
        with self._in_use():
            storage, cut = self._runs.storage, optional("before", ID, before)
            return await storage.shielded(
                copying.fork_session(storage, source, target, cut, _principal(principal), is_harmless)
            )

    async def import_session(
        self,
        session_id: str,
        messages: Iterable[Message | Mapping[str, Any]],
        *,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionInfo:
        """Start a session that `principal` owns, from `Message`s or Chat Completions messages."""
        address, owner = self._address(session_id, session_namespace), _principal(principal)
        with self._in_use():
            storage, tidy = self._runs.storage, await in_thread(imported_messages, messages)
            effects = await in_thread(imported_effects, tidy, self._definition.registry)
            return await storage.shielded(copying.import_session(storage, address, tidy, effects, owner))

    async def delete_session(
        self, session_id: str, *, principal: str | None = None, session_namespace: str | None = None
    ) -> bool:
        """Delete a session with its runs, and return whether it existed. One that is running is refused."""
        with self._in_use():
            work = deletion.delete_session(
                self._runs.storage, self._address(session_id, session_namespace), _principal(principal)
            )
            return await self._runs.storage.shielded(work)

    async def delete_idle_sessions(
        self, idle_for: Duration, *, session_namespace: str | None = None, all_namespaces: bool = False
    ) -> int:
        """Delete sessions whose last run ended more than `idle_for` ago, and return how many there were."""
        if all_namespaces and session_namespace is not None:
            raise InvalidArgumentError("Give session_namespace or all_namespaces, not both.")
        with self._in_use():
            seconds = to_seconds("idle_for", idle_for, zero=True, most=1e12)
            namespace = self._namespace_or(session_namespace)
            return await deletion.delete_idle_sessions(
                self._runs.storage, seconds, namespace, everywhere=all_namespaces
            )

    def _in_use(self) -> AbstractContextManager[None]:
        if self._runs.closing:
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


def _principal(principal: str | None) -> str | None:
    return optional("principal", ID, principal)


def _limit(limit: int) -> int:
    return checked("limit", _LIMIT, limit)
