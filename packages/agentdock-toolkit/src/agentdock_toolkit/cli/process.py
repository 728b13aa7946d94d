"""The process: its signals, its standard streams and how it ends."""

import asyncio
import codecs
import errno
import logging
import os
import signal
import sys
import termios
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO, TextIOWrapper
from typing import TypeVar

from agentdock import AgentDockError, InvalidArgumentError

from .options import Exit
from .terminal import make_console, say
from .text import harmless, replace_unencodable

_T = TypeVar("_T")


def run(work: Callable[[], Awaitable[_T]]) -> _T:
    """SIGTERM and SIGHUP cancel the work, as Ctrl-C does."""

    async def main() -> _T:
        task = asyncio.current_task()
        assert task is not None
        with handling(task.cancel, signal.SIGTERM, signal.SIGHUP):
            return await work()

    return asyncio.run(main())


@contextmanager
def handling(action: Callable[[], object], *signals: signal.Signals) -> Iterator[None]:
    """The first of each signal calls `action`. A second has its earlier effect, in case stopping hangs."""
    loop = asyncio.get_running_loop()

    def handle(number: int, _: object) -> None:
        signal.signal(number, earlier[number])
        loop.call_soon_threadsafe(action)

    # What is ignored stays so, as SIGHUP is under nohup.
    earlier = {int(each): signal.getsignal(each) for each in signals}
    for number, handler in earlier.items():
        signal.signal(number, signal.SIG_IGN if handler is signal.SIG_IGN else handle)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def reporting(*, verbose: bool) -> Iterator[None]:
    """Logs and errors may quote a model or a file, so they too reach the terminal only as harmless text."""
    logging.basicConfig(handlers=[_Log(verbose=verbose)], level=logging.WARNING)
    logging.captureWarnings(capture=True)
    codecs.register_error("agentdock-replace", replace_unencodable)
    sys.stdin = sys.stdin or TextIOWrapper(BytesIO())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="agentdock-replace")
    try:
        yield
    except (KeyboardInterrupt, EOFError, asyncio.CancelledError, termios.error):
        raise SystemExit(Exit.cancelled) from None
    except Exception as error:
        # The reader has left, as `head` does, or the terminal has been closed.
        if isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.EIO):
            raise SystemExit(Exit.cancelled) from None
        brief = isinstance(error, AgentDockError | OSError) and not verbose
        with suppress(OSError):
            say(make_console(stderr=True), str(error) if brief else traceback.format_exc(), "red")
        raise SystemExit(Exit.mistake if isinstance(error, InvalidArgumentError) else Exit.failed) from None
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:
                # Python would try again at exit, complain, and change the exit code.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Log(logging.Handler):
    """Says each thing once: every new conversation repeats the agent's notices."""

    def __init__(self, *, verbose: bool) -> None:
        super().__init__()
        self._verbose = verbose
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # The client tells of a failed run itself.
        if not self._verbose and str(record.msg).startswith("Run %r failed"):
            return
        text = logging.Formatter().format(record) if self._verbose else record.getMessage()
        if text not in self._said:
            self._said.add(text)
            # While lines are live, rich stands in for standard error, and prints above them.
            with suppress(OSError):
                print(harmless(text), file=sys.stderr, flush=True)
