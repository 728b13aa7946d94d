"""Agents in processes of their own, called as if they were here."""

import asyncio
import multiprocessing
import os
import signal
import socket
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from . import worker

# Importing takes seconds and forking milliseconds, so workers fork from a process that has imported it all.
_PRELOAD = [
    worker.__name__,
    "agentdock_checkpoint.saver",
    "agentdock_checkpoint_mongodb",
    "agentdock_checkpoint_postgres",
    "agentdock_checkpoint_redis",
    "agentdock_checkpoint_sqlite",
    "agentdock_models.chat_completions",
    "agentdock_models.http",
]


class DiedError(Exception):
    """The replica's process ended before it answered."""


class Replica:
    """Any other attribute is a method of the worker. A call is sent at once, and gives a future."""

    def __init__(self, process, reader, writer):
        self.pid = process.pid
        self.seen = []
        """The events of its `stream` and `resume_stream` calls, which give the run's result."""
        self.struck = asyncio.Event()
        """It has sent itself a signal."""
        self.calls = {}
        self._process, self._writer, self._numbers = process, writer, count()
        self._listening = asyncio.create_task(self._listen(reader))

    @classmethod
    async def start(cls, *args, **options):
        """Takes the arguments of `Worker`."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOAD)
        with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[1])):
            forkserver.ensure_running()
        ours, theirs = socket.socketpair()
        with theirs:
            process = context.Process(target=worker.main, args=(theirs, *args), kwargs=options, daemon=True)
            await asyncio.to_thread(process.start)
        return cls(process, *await asyncio.open_connection(sock=ours))

    def __getattr__(self, method):
        return partial(self._call, method)

    async def kill(self):
        self.send_signal(signal.SIGKILL)
        await self._listening

    async def terminate(self):
        """As a deploy does. Returns when the process has closed its agent and ended."""
        await self.ping()
        self.send_signal(signal.SIGTERM)
        await self._listening

    async def freeze(self):
        self._call("freeze")
        await self.struck.wait()

    async def thaw(self):
        # It may not have stopped yet, so one signal could come too early.
        awake = self._call("ping")
        while not awake.done():
            self.send_signal(signal.SIGCONT)
            await asyncio.wait([awake], timeout=0.05)
        await awake

    def send_signal(self, number):
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _call(self, method, *args, **kwargs):
        future, number = asyncio.get_running_loop().create_future(), next(self._numbers)
        # Many a call is made only to be cut short, and asyncio would log that nobody asked how it ended.
        future.add_done_callback(lambda _: future.cancelled() or future.exception())
        if self._listening.done():
            future.set_exception(DiedError())
        else:
            self.calls[number] = future
            worker.send(self._writer, number, method, args, kwargs)
        return future

    async def _listen(self, reader):
        async for kind, number, value in worker.receive(reader):
            if kind == "event":
                self.seen.append(value)
            elif kind == "struck":
                self.struck.set()
            elif not (future := self.calls.pop(number)).cancelled():
                (future.set_result if kind == "value" else future.set_exception)(value)
        self._writer.close()
        for future in self.calls.values():
            if not future.cancelled():
                future.set_exception(DiedError())
