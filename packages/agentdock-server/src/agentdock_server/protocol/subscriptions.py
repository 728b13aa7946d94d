"""A thread's stream of events, narrowed to some channels and namespaces."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Annotated

from pydantic import Field
from starlette.responses import Response

from ..auth import Filter
from ..bodies import Body
from ..calls import Call
from ..encoding import dumps, loads, now
from ..engine.log import first_id, turn_of
from ..streaming import StreamResponse, sse
from ..threads import Thread, visible
from .translation import ProtocolEvent, Translation

_CHANNELS = "values|updates|messages|tools|lifecycle|input|checkpoints|tasks|custom|custom:.+"


class Subscription(Body, frozen=True):
    channels: list[Annotated[str, Field(pattern=f"^({_CHANNELS})$")]] = Field(min_length=1, max_length=100)
    namespaces: list[list[str]] = Field(default=[], max_length=1000)
    depth: int | None = Field(default=None, ge=0)
    since: int | None = Field(default=None, ge=0, lt=2**53)

    def wants(self, notice: ProtocolEvent) -> bool:
        channel = notice.method.partition(".")[0]
        if channel not in self.channels and not (
            channel == "custom" and f"custom:{notice.data.get('name')}" in self.channels
        ):
            return False
        return any(self._is_under(prefix, notice.namespace) for prefix in self.namespaces or [[]])

    def _is_under(self, prefix: Sequence[str], namespace: Sequence[str]) -> bool:
        """A part of a prefix that has no task id stands for every task of that node."""
        below = len(namespace) - len(prefix)
        if below < 0 or (self.depth is not None and below > self.depth):
            return False
        return all(ours in (its, its.partition(":")[0]) for ours, its in zip(prefix, namespace, strict=False))


async def subscribe(call: Call) -> Response:
    """A client makes up its thread's id, and may subscribe before the first run creates the thread."""
    thread_id, subscription = call.id("thread_id"), await call.body(Subscription)
    allowed = await call.readable("threads", thread_id)
    thread = await call.server.threads.get(thread_id)
    if thread:
        visible(thread, thread_id, allowed)
    since = _start(thread, subscription.since)
    return StreamResponse(_frames(call, thread_id, allowed, subscription, since))


def _start(thread: Thread | None, since: int | None) -> int:
    """Without `since`, only the newest run is replayed: clients take any run's end for that of their own."""
    if thread is None:
        return 0
    if since is not None and turn_of(since) <= thread.turns:
        return since
    upcoming = thread.line and not any(open_run.turn for open_run in thread.line)
    return first_id(thread.turns + bool(upcoming))


async def _frames(
    call: Call, thread_id: str, allowed: Filter, subscription: Subscription, since: int
) -> AsyncGenerator[bytes, None]:
    server, translation = call.server, Translation(None)
    # An event's translation depends on those before it, so an attempt is read from its start.
    after = since if turn_of(since + 1) > turn_of(since) else first_id(turn_of(since))
    async with aclosing(server.events.follow_thread(thread_id, after, reader=call.user)) as batches:
        async for batch in batches:
            frames, timestamp = [], int(now().timestamp() * 1000)
            for event in batch:
                if translation.run is None or event.name == "metadata":
                    # The thread may have been made after the request, and by someone else.
                    thread = await server.threads.get(thread_id)
                    if thread is None or not allowed.allows(thread):
                        return
                    if event.name == "metadata":
                        translation = Translation(await server.runs.get(loads(event.data)["run_id"]))
                frames += [
                    _frame(notice, seq, translation.run_id, timestamp)
                    for seq, notice in translation.translate(event)
                    if seq > since and subscription.wants(notice)
                ]
            if frames:
                yield b"".join(frames)


def _frame(notice: ProtocolEvent, seq: int, run_id: str, timestamp: int) -> bytes:
    params = {"namespace": notice.namespace, "timestamp": timestamp, "data": notice.data}
    if notice.node:
        params["node"] = notice.node
    # The JS client reads the run's id from an event id of this form.
    event_id = f"synth:{run_id}:{seq}"
    event = {"type": "event", "event_id": event_id, "seq": seq, "method": notice.method, "params": params}
    return sse(notice.method, dumps(event), seq)
