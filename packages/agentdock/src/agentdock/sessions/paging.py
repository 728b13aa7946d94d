"""A conversation's messages, read from its end, so that a page costs what it returns."""

from collections.abc import AsyncIterator
from re import fullmatch

from agentdock_checkpoint import Document, Store
from agentdock_contracts import Message, Page

from ..journal.branches import messages_before, read_run
from ..journal.codec import Commit, read_commits, read_commits_backward
from ..journal.run_state import RunState
from .catalog import head_of
from .lists import PAGE_BYTES, bad_cursor


async def read_messages(
    store: Store, session: Document | None, limit: int, cursor: str | None
) -> Page[Message]:
    """A cursor names a run by its position, and how many of its messages are still to come."""
    place = fullmatch(r"([0-9]{1,18})\.([0-9]{1,9})", str(cursor)) if cursor is not None else None
    if cursor is not None and (place is None or session is None or int(place[1]) >= session.length):
        raise bad_cursor()
    items: list[Message] = []
    if session is None or head_of(session) is None:
        return Page(items=items)
    if place and (await anext(read_commits(store, session, int(place[1])))).entries[0].kind != "run":
        raise bad_cursor()
    size = 0
    async for run, messages in _runs_backward(store, session, place and int(place[1])):
        left = min(int(place[2]), len(messages)) if place and run.position == int(place[1]) else len(messages)
        while left:
            if len(items) == limit or size > PAGE_BYTES:
                return Page(items=items, next_cursor=f"{run.position}.{left}")
            left -= 1
            items.append(messages[left])
            size += len(messages[left].model_dump_json())
    return Page(items=items)


async def _runs_backward(
    store: Store, session: Document, start: int | None
) -> AsyncIterator[tuple[RunState, list[Message]]]:
    """The runs of a branch, newest first, each with the messages that the branch keeps of it."""
    jump: tuple[int, str | None] | None = None if start is None else (start, None)
    earlier = _runs_before(store, session, session.length)
    while True:
        if jump:
            run = await read_run(store, session, jump[0])
            earlier = _runs_before(store, session, run.position)
        elif (found := await anext(earlier, None)) is None:
            return
        else:
            run = found
        yield run, messages_before(run.messages(), jump and jump[1])
        jump = (run.opened.branch.position, run.opened.branch.before) if run.opened.branch else None


async def _runs_before(store: Store, session: Document, position: int) -> AsyncIterator[RunState]:
    commits: list[Commit] = []
    async for commit in read_commits_backward(store, session, position):
        commits.append(commit)
        if (opened := commit.entries[0]).kind == "run":
            run = RunState(opened, commit.start)
            while commits:
                for entry in commits.pop().entries:
                    run.apply(entry)
            yield run
