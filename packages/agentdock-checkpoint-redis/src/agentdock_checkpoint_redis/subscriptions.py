"""Hearing of other processes' writes, which their scripts publish while someone is subscribed."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from redis.asyncio import RedisCluster

from agentdock_checkpoint import Watched

from .server import cancellable


async def listen(client: Any, prefix: str, watched: Watched) -> None:
    """A script sees only its own node's subscribers, so in a cluster this subscribes on every primary."""
    primaries = _primaries(client)
    async with AsyncExitStack() as stack:
        links = [client.pubsub(node=node) for node in primaries] or [client.pubsub()]
        for link in links:
            await stack.enter_async_context(link)
            with cancellable():
                await link.connect()
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        for link in links:
            tasks.create_task(_read(link, watched))
        held: set[str] = set()
        async for names in watched.updates():
            if _primaries(client) != primaries:
                raise ConnectionError("The cluster's primaries have changed.")
            # A document's channel has the name of its hash, and its collection's is that up to the space.
            wanted = {f"{prefix}:{{{name}" + ("" if key is None else f" {key}}}") for name, key in names}
            for link in links:
                with cancellable():
                    if wanted - held:
                        await link.subscribe(*(wanted - held))
                    if held - wanted:
                        await link.unsubscribe(*(held - wanted))
            held = wanted


def _primaries(client: Any) -> list[Any]:
    return client.get_primaries() if isinstance(client, RedisCluster) else []


async def _read(link: Any, watched: Watched) -> None:
    while True:
        with cancellable():
            message = await link.get_message(ignore_subscribe_messages=True, timeout=5)
        if message:
            watched.wake(*link.encoder.decode(message["data"], force=True).partition("{")[2][:-1].split(" "))
