"""A session's runs as a tree. Each follows the one before it in the journal, unless it names another."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field

from agentdock_checkpoint import Document, Store
from agentdock_contracts import InvalidArgumentError, Message

from .codec import read_commits
from .entries import Entry
from .run_state import RunState
from .session_state import SessionState


@dataclass(slots=True, eq=False)
class Node:
    """One run, and where it hangs."""

    run: RunState
    parent: "Node | None"
    entries: list[Entry] = field(default_factory=list)
    """All but its streamed text."""

    def path(self) -> "list[tuple[Node, str | None]]":
        """From the first run to this one, each with the id of the message at which the branch leaves it."""
        steps: list[tuple[Node, str | None]] = []
        node: Node | None = self
        before: str | None = None
        while node:
            steps.append((node, before))
            branch = node.run.opened.branch
            node, before = node.parent, branch.before if branch else None
        return steps[::-1]


def messages_before(messages: list[Message], message_id: str | None) -> list[Message]:
    ids = [message.message_id for message in messages] if message_id else []
    return messages[: ids.index(message_id)] if message_id in ids else messages


def transcript(path: Iterable[tuple[Node, str | None]]) -> list[Message]:
    return [each for node, before in path for each in messages_before(node.run.messages(), before)]


def path_to(node: Node, before: str | None) -> list[tuple[Node, str | None]]:
    return [*node.path()[:-1], (node, before)]


def find_target(nodes: list[Node], message_id: str | None, run_id: str | None) -> Node:
    """The run that has that message of the user, or that has that id."""
    for node in reversed(nodes):
        if node.run.has_message(message_id) if message_id else node.run.opened.run_id == run_id:
            return node
    what = f"message of the user with the id {message_id!r}" if message_id else f"run {run_id!r}"
    raise InvalidArgumentError(f"The session has no {what}.")


async def walk(
    store: Store, session: Document, start: int = 0
) -> AsyncIterator[tuple[int, int, Node, Entry]]:
    """Each entry from the run at `start` on, with its position, the bytes so far, and its run after it."""
    nodes: dict[int, Node] = {}
    node, size = None, 0
    async for commit in read_commits(store, session, start):
        size += commit.size
        for entry in commit.entries:
            if entry.kind == "run":
                parent = nodes.get(entry.branch.position) if entry.branch else node
                node = nodes[commit.start] = Node(RunState(entry, commit.start), parent)
            assert node is not None
            node.run.apply(entry)
            if entry.kind != "deltas":
                node.entries.append(entry)
            yield commit.start, size, node, entry


async def read_runs(store: Store, session: Document, start: int = 0) -> list[Node]:
    return [node async for _, _, node, entry in walk(store, session, start) if entry.kind == "run"]


async def read_run(store: Store, session: Document, position: int) -> RunState:
    run = None
    async for _, _, node, _ in walk(store, session, position):
        run = node.run
        if run.ended:
            break
    assert run is not None
    return run


def state_at(path: list[tuple[Node, str | None]]) -> SessionState:
    """What the model saw at the end of that path, as if no other branch existed."""
    state = SessionState("", 0)
    for node, before in path:
        for entry in node.entries:
            state.apply(entry, node.run.position, on_own_path=True, before=before)
            if before and state.run and state.run.has_message(before):
                state.cut_before(before)
                break
    return state
