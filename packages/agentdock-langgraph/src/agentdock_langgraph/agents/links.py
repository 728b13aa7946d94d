"""What ties a thread to its session. Only the thread's current run writes it."""

from collections.abc import Collection
from string import punctuation
from urllib.parse import quote

from pydantic import BaseModel

from agentdock_checkpoint import Content, Store
from agentdock_contracts import Agent, Session
from agentdock_server import ApiError, Json, Scope, format_of, with_format

_LINKS = "server_agent_threads"
_KEPT_IDS = 200
_FIT_FOR_A_KEY = punctuation.replace("{", "").replace("}", "")


class Link(BaseModel, frozen=True):
    """A thread's session."""

    session_id: str
    namespace: str | None
    """Fixed by the first run, since a thread is also read and deleted with no user at hand."""
    client_ids: dict[str, str] = {}
    """The ids that clients gave their latest messages. A UI shows one twice unless its id comes back."""
    started: bool = True
    """Whether the session has been made, so that it must be there from now on."""

    @property
    def options(self) -> Json:
        """For the agent's methods that run. With no namespace, the agent's default applies."""
        namespace = {"session_namespace": self.namespace} if self.namespace is not None else {}
        return {"session_id": self.session_id, "on_busy": "wait", **namespace}

    async def session(self, agent: Agent) -> Session:
        """Raises if it is missing: a new one in its place would forget what the tools have done."""
        session = await agent.get_session(self.session_id, session_namespace=self.namespace)
        if session is None and self.started:
            raise ApiError(
                404,
                f"The thread's session {self.session_id!r} is missing from the agent's database. It was "
                "deleted, or kept in memory or in another database. Restore it, or start a new thread.",
            )
        return session or Session(session_id=self.session_id, messages=[], pending_approvals=[])

    def naming(self, message_id: str, client_id: str) -> "Link":
        others = [pair for pair in self.client_ids.items() if pair[1] != client_id]
        return self.model_copy(
            update={"client_ids": dict([*others[1 - _KEPT_IDS :], (message_id, client_id)])}
        )


class Links:
    """Links by graph and thread."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, scope: Scope) -> Link | None:
        document = await self._store.get(_LINKS, _key(scope.thread_id, scope.graph_id))
        if document is None:
            return None
        format_of(document)
        return Link.model_validate_json(document.body)

    async def any_of(self, thread_id: str, graph_ids: Collection[str]) -> bool:
        """Whether one of these graphs has a session for the thread."""
        keys = [_key(thread_id, graph_id) for graph_id in graph_ids]
        return bool(await self._store.get_many(_LINKS, keys))

    async def save(self, scope: Scope, link: Link) -> None:
        document = await self._store.get(_LINKS, _key(scope.thread_id, scope.graph_id))
        content = Content(body=with_format(link.model_dump_json().encode()))
        await self._store.put(
            _LINKS,
            _key(scope.thread_id, scope.graph_id),
            content,
            expected=document.version if document else None,
        )

    async def delete(self, scope: Scope) -> None:
        await self._store.delete(_LINKS, _key(scope.thread_id, scope.graph_id))


def _key(thread_id: str, graph_id: str) -> str:
    return f"{thread_id}/{quote(graph_id, safe=_FIT_FOR_A_KEY)}"
