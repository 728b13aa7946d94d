"""Assistants: a graph with a configuration, in versions."""

from collections.abc import Collection, Sequence
from uuid import UUID, uuid5

from agentdock_checkpoint import Content, Store, make_key, time_key

from .auth import Authority, User
from .configurable import clients_part, vetted
from .encoding import Json, now
from .errors import ApiError, not_found
from .graph import Scope
from .owned import Owned
from .records import Record, Records

_DEFAULT_IDS = UUID("6ba7b821-9dad-11d1-80b4-00c04fd430c8")
"""LangGraph's server derives ids from this too, so stored ids of default assistants stay valid."""
_SERVED = "server_default_assistants"
"""Has the id of each default assistant that the server has made."""


class Assistant(Owned, frozen=True):
    """An assistant at its active version."""

    assistant_id: str
    graph_id: str
    name: str
    description: str | None = None
    config: Json = {}
    context: Json = {}
    version: int = 1

    @property
    def key(self) -> str:
        return self.assistant_id

    @property
    def sort(self) -> str:
        return time_key(self.created_at.timestamp())

    def show(self) -> Json:
        """Its JSON in the protocol."""
        return self.model_dump(exclude={"owner"})

    def scope(self, user: User | None) -> Scope:
        configurable = vetted(clients_part(self.config.get("configurable", {})), user)
        return Scope(
            graph_id=self.graph_id,
            assistant_id=self.assistant_id,
            config={**self.config, "configurable": configurable},
            context=vetted(self.context, user),
            user=user,
        )


class Version(Record, frozen=True):
    """An assistant as it was at one version."""

    assistant: Assistant

    @property
    def key(self) -> str:
        return version_key(self.assistant, self.assistant.version)

    @property
    def tags(self) -> Sequence[str]:
        return [versions_tag(self.assistant)]

    @property
    def sort(self) -> str:
        return f"{self.assistant.version:010}"


def versions_tag(assistant: Assistant) -> str:
    # With the time of creation, whoever uses a deleted id again can't see what a crash left of the old one.
    return make_key(assistant.assistant_id, assistant.sort)


def version_key(assistant: Assistant, version: int) -> str:
    return f"{versions_tag(assistant)}/{version}"


class Assistants(Records[Assistant]):
    """All assistants. Each graph has a default one, which its name also stands for."""

    def __init__(self, store: Store, graph_ids: Collection[str], authority: Authority) -> None:
        super().__init__(store, "server_assistants", Assistant)
        self.versions = Records(store, "server_assistant_versions", Version)
        self._authority = authority
        self._default_ids = {graph_id: str(uuid5(_DEFAULT_IDS, graph_id)) for graph_id in graph_ids}

    async def create_defaults(self) -> None:
        for graph_id, assistant_id in self._default_ids.items():
            if await self.store.get(_SERVED, assistant_id):
                await self.save(_default(graph_id, assistant_id))
            else:
                # Anyone can work out the id, and what a client stored under it mustn't run for everyone.
                await self.replace(_default(graph_id, assistant_id))
                await self.store.put(_SERVED, assistant_id, Content(), expected=None)

    async def defaults(self) -> list[Assistant]:
        return [assistant async for assistant in self.each(list(self._default_ids.values()))]

    def is_default(self, assistant_id: str) -> bool:
        return assistant_id in self._default_ids.values()

    def id_of(self, name: str) -> str:
        """The id that a graph's name or an id stands for."""
        try:
            return self._default_ids.get(name) or str(UUID(name))
        except ValueError:
            graphs = ", ".join(self._default_ids) or "none"
            detail = f"assistant_id: {name[:80]!r} is neither a UUID nor one of the graphs ({graphs})."
            raise ApiError(422, detail) from None

    async def read(self, name: str, user: User | None) -> Assistant:
        """A default assistant has no owner, so a handler can refuse it but a filter doesn't hide it."""
        assistant_id = self.id_of(name)
        allowed = await self._authority.readable(user, "assistants", assistant_id)
        assistant = await self.get(assistant_id)
        if assistant is None or not (self.is_default(assistant_id) or allowed.allows(assistant)):
            raise not_found("Assistant", assistant_id)
        return assistant

    async def for_run(self, name: str, user: User | None) -> Assistant:
        """Whoever may create a run may use a default assistant."""
        return await self.read(name, None if self.is_default(self.id_of(name)) else user)


def _default(graph_id: str, assistant_id: str) -> Assistant:
    at = now()
    return Assistant(
        assistant_id=assistant_id,
        graph_id=graph_id,
        name=graph_id,
        metadata={"created_by": "system"},
        created_at=at,
        updated_at=at,
    )
