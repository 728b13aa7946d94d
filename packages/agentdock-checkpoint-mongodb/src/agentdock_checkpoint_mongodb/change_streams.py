"""Hearing of other processes' writes. A change stream reads the replication log, so writers pay nothing."""

import asyncio
import inspect
from typing import Any

from pymongo.asynchronous.collection import AsyncCollection

from agentdock_checkpoint import Watched

from .schema import Fields

# Acquiring and renewing a lease set a time in the future, and change neither the version nor the length.
_WRITTEN = {
    "$or": [
        {"operationType": {"$ne": "update"}},
        {"updateDescription.updatedFields.version": {"$exists": True}},
        {"updateDescription.updatedFields.length": {"$exists": True}},
        {"updateDescription.updatedFields.leased_until": 0},
    ]
}


async def listen(heads: AsyncCollection[Fields], watched: Watched) -> None:
    """A stream's filter is fixed, so a new stream takes over whenever a new name is watched."""
    stream: Any = None
    reading: asyncio.Task[None] | None = None
    covered: set[tuple[str, str | None]] = set()
    async with asyncio.TaskGroup() as tasks:
        async for names in watched.updates():
            if names <= covered:
                continue
            stages = [{"$match": _about(names)}, {"$match": _WRITTEN}, {"$project": {"documentKey": 1}}]
            opening = heads.watch(stages, resume_after=stream.resume_token if stream else None)
            # Motor's stream needs no await, and opens when it is entered.
            stream = await opening if inspect.isawaitable(opening) else opening
            if reading:
                reading.cancel()
            opened = asyncio.Event()
            reading, covered = tasks.create_task(_read(stream, opened, watched)), names
            await opened.wait()


def _about(names: set[tuple[str, str | None]]) -> Fields:
    keys = {"$in": [f"{collection} {key}" for collection, key in names if key is not None]}
    wholes = [{"$gte": f"{collection} ", "$lt": f"{collection}!"} for collection, key in names if key is None]
    return {"$or": [{"documentKey._id": condition} for condition in (keys, *wholes)]}


async def _read(stream: Any, opened: asyncio.Event, watched: Watched) -> None:
    async with stream:
        opened.set()
        async for change in stream:
            watched.wake(*change["documentKey"]["_id"].split(" "))
