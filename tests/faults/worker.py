"""A replica's process: one agent, whose methods it calls on request."""

import asyncio
import logging
import os
import pickle
import signal
import struct
import time
from contextlib import suppress
from dataclasses import dataclass

from agentdock_checkpoint import CheckpointAdapter, open_checkpoint

from .shop import make_agent

GRACE = 0.1
"""Seconds that running tools get after SIGTERM."""
_LENGTH = struct.Struct(">I")


def send(writer, *message):
    data = pickle.dumps(message)
    writer.write(_LENGTH.pack(len(data)) + data)


async def receive(reader):
    """Messages, until the other end is gone."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            yield pickle.loads(await reader.readexactly(length))


@dataclass(frozen=True, kw_only=True)
class Trap:
    """A signal that the process sends itself at its `write`th storage write, "before" or "after" it."""

    write: int
    when: str
    number: int = signal.SIGKILL


class Trapped(CheckpointAdapter):
    """Mixed into an adapter. Writes take turns, so a trap springs with no other write half done."""

    async def put(self, *args, **kwargs):
        return await self._counted(super().put, *args, **kwargs)

    async def delete(self, *args, **kwargs):
        return await self._counted(super().delete, *args, **kwargs)

    async def acquire(self, *args, **kwargs):
        return await self._counted(super().acquire, *args, **kwargs)

    async def release(self, *args, **kwargs):
        return await self._counted(super().release, *args, **kwargs)

    async def append(self, *args, **kwargs):
        return await self._counted(super().append, *args, **kwargs)

    async def renew(self, *args, **kwargs):
        async with self.worker.writing:
            return await super().renew(*args, **kwargs)

    async def _counted(self, write, *args, **kwargs):
        async with self.worker.writing:
            self.worker.writes += 1
            self.worker.reach("before")
            result = await write(*args, **kwargs)
            self.worker.reach("after")
            return result


class Worker:
    """Requests name a method of this class or of the agent."""

    def __init__(self, writer, url, base_url, ledger, *, mixin=Trapped, trap=None, queue=False, **options):
        self.writer, self.trap = writer, trap
        self.writes, self.writing = 0, asyncio.Lock()
        adapter = open_checkpoint(url)
        if mixin:
            adapter.__class__ = type(type(adapter).__name__, (mixin, type(adapter)), {"worker": self})
        if queue:
            from agentdock_server.procrastinate_queue import ProcrastinateQueue

            options["queue"] = ProcrastinateQueue(url)
        self.agent = make_agent(adapter, base_url, ledger, **options)

    def reach(self, when):
        if self.trap and (self.trap.write, self.trap.when) == (self.writes, when):
            self._signal(self.trap.number)

    async def freeze(self):
        """Between two writes: a process that is frozen inside one holds SQLite's only write lock."""
        async with self.writing:
            self._signal(signal.SIGSTOP)

    async def shut_down(self):
        await self.agent.close(GRACE)
        os._exit(0)

    async def ping(self):
        pass

    async def shift_clock(self, seconds):
        real, real_ns = time.time, time.time_ns
        time.time, time.time_ns = lambda: real() + seconds, lambda: real_ns() + seconds * 10**9

    async def answer(self, number, method, args, kwargs):
        try:
            value = await (getattr(self, method, None) or getattr(self.agent, method))(*args, **kwargs)
            if method in ("stream", "resume_stream"):
                async for event in value:
                    send(self.writer, "event", None, event)
                value = await value.result()
        except Exception as error:
            send(self.writer, "error", number, error)
        else:
            send(self.writer, "value", number, value)

    def _signal(self, number):
        send(self.writer, "struck", None, None)
        os.kill(os.getpid(), number)


def main(channel, *args, **options):
    async def serve():
        reader, writer = await asyncio.open_connection(sock=channel)
        worker = Worker(writer, *args, **options)
        async with asyncio.TaskGroup() as group:
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGTERM, lambda: group.create_task(worker.shut_down()))
            async for request in receive(reader):
                group.create_task(worker.answer(*request))
            os._exit(0)

    logging.basicConfig(level=logging.ERROR)
    asyncio.run(serve())
