"""A session's checkpoints by the ids that clients see, and what a run from one of them means."""

from collections.abc import AsyncIterator

from agentdock_contracts import Agent, InvalidArgumentError, Message, SessionCheckpoint
from agentdock_server import ApiError, Json

from .links import Link
from .reading import Asked

START = "0"
"""The id of the empty state before the first message, from which a client edits that one."""
RUNNING = "running"
"""The id of the state during a run."""
NEXT_RUN = "next_run"
"""In the `checkpoint_map` of a parent checkpoint, which clients send back as they got it: the run to
regenerate, unless that is the one which came straight after the parent."""


def public_id(checkpoint_id: str | None) -> str:
    """Padded, because `useStream` finds the newest branch by comparing ids as text."""
    return START if checkpoint_id is None else checkpoint_id.zfill(12)


def named_in(address: Json) -> str | None:
    named: str | None = address.get("checkpoint_id")
    return public_id(named) if named and named.isdigit() and named != START else named


async def checkpoints(
    agent: Agent, link: Link, *, page: int = 1000, before: str | None = None
) -> AsyncIterator[SessionCheckpoint]:
    """Those of every branch, newest first."""
    # A checkpoint's id is also the cursor of those before it.
    cursor = None if before == RUNNING else before
    while True:
        try:
            history = await agent.get_session_history(
                link.session_id, limit=page, cursor=cursor, session_namespace=link.namespace
            )
        except InvalidArgumentError:
            raise ApiError(404, "before: The thread has no such checkpoint.") from None
        for mark in history.checkpoints:
            yield mark
        if (cursor := history.next_cursor) is None:
            return


async def plan_run(agent: Agent, link: Link, address: Json, asked: Asked | None) -> tuple[Asked, Json]:
    """The prompt and the options for a run from `address`. With no prompt, it regenerates a reply."""
    named = named_in(address)
    if asked and named in (None, RUNNING):
        return asked, {}
    wanted = address.get("checkpoint_map", {}).get(NEXT_RUN)
    origin = child = newer = None
    async for mark in checkpoints(agent, link):
        if public_id(mark.checkpoint_id) == named:
            origin = mark
            break
        if public_id(mark.parent_checkpoint_id) == named and wanted in (None, mark.run_id):
            child = mark
        newer = mark
    if origin is None and named != START:
        raise ApiError(404, "checkpoint: The thread has no such checkpoint.")
    paused = origin is not None and origin.status == "waiting_for_approval"
    if asked is None:
        return _regenerating(origin if paused else child)
    if origin is None:
        first = _first_prompt((await link.session(agent)).messages)
        return asked, {"replacing": first.message_id} if first else {}
    if paused and newer:
        raise ApiError(422, "checkpoint: That pause is over. Go on from the end of a run.")
    return asked, {} if paused else {"after_run": origin.run_id}


def _regenerating(mark: SessionCheckpoint | None) -> tuple[Asked, Json]:
    own = [each for each in mark.messages if each.run_id == mark.run_id] if mark else []
    if (message := _first_prompt(own)) is None:
        raise ApiError(422, "input: No message of the user follows that checkpoint, so send one.")
    return Asked([part.model_dump() for part in message.content], None), {"replacing": message.message_id}


def _first_prompt(messages: list[Message]) -> Message | None:
    return next((message for message in messages if message.role == "user"), None)
