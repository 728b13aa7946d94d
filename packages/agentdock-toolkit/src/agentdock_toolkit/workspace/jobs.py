"""A running command and its output."""

import asyncio
import codecs
import subprocess
from collections.abc import Callable
from pathlib import Path

from . import supervisor
from .sandbox import Launch

KEPT_BYTES = 2_000_000
"""How much of the end of its output a job keeps."""
PAGE_BYTES = 30_000
_HEAD_BYTES = 10_000
_PATIENCE = 10


class Job(asyncio.SubprocessProtocol):
    def __init__(self, id: str, command: str) -> None:
        self.id = id
        self.command = command
        self.size = 0
        self.unread = 0
        """Where the next page of output starts."""
        self.was_stopped = False
        self.ended = asyncio.Event()
        self._input = b""
        """For the supervisor, once it runs."""
        self._head = b""
        self._tail = bytearray()
        self._transport: asyncio.SubprocessTransport | None = None

    async def start(self, launch: Launch, cwd: Path) -> None:
        self._input = launch.instructions + self._input
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                *supervisor.COMMAND,
                cwd=cwd,
                env=launch.environment,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except BaseException:
            self.ended.set()
            raise

    async def stop(self) -> None:
        """End the command and all that it started, and wait for that."""
        if not self.ended.is_set():
            self.was_stopped = True
            # Closing the pipe wouldn't do: a forked copy of this process may hold it too.
            self._input += b"\n"
            self._tell_supervisor()
            await self.wait(_PATIENCE)

    async def wait(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                return await self.ended.wait()
        except TimeoutError:
            return False

    async def follow(self, seconds: float, report: Callable[[str], None]) -> bool:
        """Wait for the end, and report the latest output a few times a second."""
        loop = asyncio.get_running_loop()
        deadline, reported = loop.time() + seconds, 0
        while not await self.wait(min(0.25, deadline - loop.time())):
            if loop.time() >= deadline:
                return False
            text, reported = self.read(max(reported, self.size - 2000))
            if text:
                report(text)
        return True

    @property
    def state(self) -> str:
        if not self.ended.is_set():
            return "running"
        if self.was_stopped or self._transport is None:
            return "stopped"
        return f"exit code {self._transport.get_returncode()}"

    def read(self, offset: int, limit: int = PAGE_BYTES) -> tuple[str, int]:
        """Output from a byte offset, with the offset that follows it."""
        first = self.size - len(self._tail)
        if len(self._head) <= offset < first:
            text, end = self.read(first, limit)
            return f"[{first - offset:,} bytes are no longer kept.]\n{text}", end
        data = self._head[offset:] if offset < first else self._tail[offset - first : offset - first + limit]
        text, used = _decode(bytes(data), final=self.ended.is_set() and offset + len(data) >= self.size)
        return text, min(offset + (len(data) if offset < first else used), self.size)

    def summary(self) -> str:
        """All of the output, or its start and its end."""
        if self.size <= PAGE_BYTES:
            return self.read(0)[0]
        head, end = _decode(self._head, final=False)
        tail = self._tail[_HEAD_BYTES - PAGE_BYTES :].lstrip(bytes(range(0x80, 0xC0)))
        how = f'background(operation="output", id="{self.id}", offset={end})'
        mark = f"[{self.size - end - len(tail):,} bytes are cut here. Read them with {how}.]"
        return f"{head}\n{mark}\n{tail.decode(errors='replace')}"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        self._tell_supervisor()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.size += len(data)
        self._head += data[: _HEAD_BYTES - len(self._head)]
        self._tail += data
        del self._tail[:-KEPT_BYTES]

    def process_exited(self) -> None:
        # A process that has escaped its supervisor could hold the pipe open for ever.
        asyncio.get_running_loop().call_later(supervisor.GRACE, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._transport:
            self._transport.close()
        self.ended.set()

    def _tell_supervisor(self) -> None:
        if self._transport and (pipe := self._transport.get_pipe_transport(0)) and not pipe.is_closing():
            pipe.write(self._input)  # type: ignore[attr-defined]
            self._input = b""


def _decode(data: bytes, *, final: bool) -> tuple[str, int]:
    """The text and how many bytes it took. A character that is cut in two is left for the next page."""
    return codecs.utf_8_decode(data, "replace", final)
