"""What ties a thread to its session. Only the thread's current run writes it."""

from pydantic import BaseModel

from agentdock_checkpoint import Content, Store
from agentdock_server import Json, Scope

_LINKS = "server_agent_threads"
_KEPT_IDS = 200


class Link(BaseModel, frozen=True):
    """A thread's session."""

    session_id: str
    namespace: str | None
    """Fixed by the first run, since a thread is also read and deleted with no user at hand."""
    client_ids: dict[str, str] = {}
    """The ids that clients gave their latest messages. A UI shows one twice unless its id comes back."""

    @property
    def options(self) -> Json:
        """For the agent's methods that run. With no namespace, the agent's default applies."""
        namespace = {"session_namespace": self.namespace} if self.namespace is not None else {}
        return {"session_id": self.session_id, "on_busy": "wait", **namespace}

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
        document = await self._store.get(_LINKS, _key(scope))
        return Link.model_validate_json(document.body) if document else None

    async def save(self, scope: Scope, link: Link) -> None:
        document = await self._store.get(_LINKS, _key(scope))
        content = Content(body=link.model_dump_json().encode())
        await self._store.put(_LINKS, _key(scope), content, expected=document.version if document else None)

    async def delete(self, scope: Scope) -> None:
        await self._store.delete(_LINKS, _key(scope))


def _key(scope: Scope) -> str:
    return f"{scope.thread_id}/{scope.graph_id}"
