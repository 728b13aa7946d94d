"""Which session and which run a node's execution belongs to, and what the session hasn't been told yet."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from hashlib import sha256

from langchain_core.messages import BaseMessage
from pydantic import ValidationError

from agentdock_checkpoint import Content, Store, make_key
from agentdock_contracts import InvalidArgumentError, MediaPart, TextPart
from agentdock_contracts.langchain_format import parts_of

from ..sessions.catalog import SESSIONS, Address, belongs_tag
from ..sessions.deletion import thread_tag
from ..sessions.kept import KEPT
from ..values import as_text
from .langgraph_internals import NodeTask

_CONTENT = ("text", "image", "audio", "video", "file")
_ROLES = {"ai": "assistant", "tool": "tool result"}


@dataclass(kw_only=True)
class NodeSession:
    """A session of one node, with a record that is deleted with it."""

    store: Store
    address: Address
    thread: str
    node: str
    told: set[str] = field(default_factory=set)
    """Digests of the graph's messages that it has been given."""

    @classmethod
    async def open(cls, store: Store, address: Address, thread: str, node: str) -> "NodeSession":
        """The session as it is recorded, which may be another node's. One that is free becomes `node`'s."""
        session = cls(store=store, address=address, thread=thread, node=node)
        while not (document := await store.get(KEPT, session._key)):
            if await store.put(KEPT, session._key, Content(body=session._body()), expected=None):
                return session
        record = json.loads(document.body)
        session.node, session.told = record["node"], set(record["told"])
        return session

    def prompt(self, messages: Sequence[BaseMessage]) -> list[TextPart | MediaPart]:
        """One message of the user, made of all that is new to the session."""
        new = [
            message
            for index, message in enumerate(messages)
            if not (self.told and _session_of(message) == self.address.session_id)
            and (index == len(messages) - 1 or _digest_of(message, index) not in self.told)
        ]
        if parts := [part for message in new for part in _parts(message, alone=len(new) == 1)]:
            return parts
        raise InvalidArgumentError(
            f"Node {self.node!r} has no new message to answer. Add one to `messages` before it runs."
        )

    async def remember(self, messages: Sequence[BaseMessage]) -> None:
        """Record that a run has begun with these messages, so that they are never a request again."""
        digests = {_digest_of(message, index) for index, message in enumerate(messages)}
        if digests <= self.told or not (session := await self.store.get(SESSIONS, self.address.key)):
            return
        while document := await self.store.get(KEPT, self._key):
            self.told = digests.union(json.loads(document.body)["told"])
            tags = (belongs_tag(session.incarnation), thread_tag(self.thread))
            if await self.store.put(
                KEPT, self._key, Content(body=self._body(), tags=tags), expected=document.version
            ):
                return

    @property
    def _key(self) -> str:
        return make_key("node", digest(self.address.key))

    def _body(self) -> bytes:
        return json.dumps(
            {"address": asdict(self.address), "node": self.node, "told": sorted(self.told)}
        ).encode()


async def locate(
    store: Store, task: NodeTask, thread: str, namespace: str | None, messages: Sequence[BaseMessage]
) -> tuple[NodeSession, str]:
    """The session and the run's id. They follow from the input, so LangGraph's replays find them again."""
    # Two turns can look the same if the last message has no id, or if a `Send` made it.
    position = await task.position() if task.send or not messages[-1].id else None
    run = digest(thread, task.path, position, [_digest_of(each, 0) for each in messages])
    own = f"{thread}:{task.path}"
    if task.send:
        names = [f"{own}:{run}"]
    elif task.nested:
        # Copies of a subgraph can run side by side, so only the state says which conversation this is.
        earlier = (name for name in map(_session_of, reversed(messages)) if name.startswith(f"{own}:"))
        names = [next(earlier, f"{own}:{run}")]
    else:
        # In a shared session, one agent's approval would hold up another, or be answered by its tools.
        names = [thread, own]
    for name in names:
        session = await NodeSession.open(
            store, Address(namespace=namespace, session_id=name), thread, task.path
        )
        if session.node == task.path:
            return session, f"run_{run}"
    raise InvalidArgumentError(f"Session {names[-1]!r} belongs to another thread. Use another thread id.")


def digest(*values: object) -> str:
    return sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]


def _digest_of(message: BaseMessage, index: int) -> str:
    return digest(message.id or index, message.type, message.content)


def _session_of(message: BaseMessage) -> str:
    return str(message.response_metadata.get("agentdock_session_id", ""))


def _parts(message: BaseMessage, *, alone: bool) -> list[TextPart | MediaPart]:
    """Others' messages are quoted. A call in one never runs, and a system message has no more authority."""
    human = message.type == "human"
    try:
        parts = parts_of(block for block in message.content_blocks if human or block["type"] in _CONTENT)
    except ValidationError:
        raise InvalidArgumentError(
            "A message's content is text, or media with a URL or typed data."
        ) from None
    for call in getattr(message, "tool_calls", ()):
        parts.append(TextPart(text=f"(called {call['name']} with {as_text(call['args'])})"))
    if not parts or (human and alone):
        return parts
    role = "user" if human else _ROLES.get(message.type, getattr(message, "role", message.type))
    label = f"{role}, {message.name}" if message.name else role
    return [TextPart(text=f"[{label}]\n"), *parts, TextPart(text="\n\n")]
