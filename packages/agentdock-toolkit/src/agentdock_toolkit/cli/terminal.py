"""The terminal: where the client writes, and how it asks."""

import asyncio
import errno
import os
import select
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.output.plain_text import PlainTextOutput
from rich.console import Console
from rich.text import Text

from .text import harmless

_QUIET_SECONDS = 0.75
"""Longer than the pauses within a typed word."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit at once, with the code of a failed run.
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def make_console(*, stderr: bool) -> Console:
    """A console that reads no markup and no emoji codes in what it is given."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(harmless(text), style), soft_wrap=not console.is_terminal)


def is_interactive(console: Console) -> bool:
    """Whether someone can be asked. A background job, as under `timeout`, would be suspended for trying."""
    if not (sys.stdin.isatty() and console.file.isatty()):
        return False
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # It isn't the controlling terminal, so it suspends nobody.
        return True


class Keyboard:
    """Reads lines from a terminal. Ctrl-C raises `KeyboardInterrupt`, and Ctrl-D `EOFError`."""

    def __init__(self, console: Console) -> None:
        file = sys.stderr if console.stderr else sys.stdout
        output = PlainTextOutput(file) if console.is_dumb_terminal else create_output(file)
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        # Given an output as an argument, a session would draw even on a dumb terminal.
        with create_app_session(output=output):
            self._prompts: PromptSession[str] = PromptSession(key_bindings=keys, prompt_continuation="  ")
            self._answers: PromptSession[str] = PromptSession()
        self._console = console

    async def prompt(self) -> str:
        with self.without_echo():  # On a dumb terminal, the prompt shows before the editor takes the keys.
            return await self._prompts.prompt_async([("bold ansicyan", "> ")], handle_sigint=False)

    async def answer(self, question: str) -> str:
        """Asks once typing has paused, and drops what was typed, so the end of "retry" approves nothing."""
        clear_typeahead(self._answers.input)
        with self.without_echo():
            while True:
                termios.tcflush(sys.stdin, termios.TCIFLUSH)
                await asyncio.sleep(_QUIET_SECONDS)
                if not select.select([sys.stdin], [], [], 0)[0]:
                    break
            return await self._answers.prompt_async([("bold", question)], handle_sigint=False)

    @contextmanager
    def without_echo(self) -> Iterator[None]:
        """Keys aren't echoed, which would garble the live lines, and a paste stays one prompt."""
        before = termios.tcgetattr(sys.stdin)
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        try:
            self._set_mode("\x1b[?2004h")
            yield
        finally:
            with suppress(termios.error):  # The terminal has been closed.
                termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
                self._set_mode("\x1b[?2004l")

    def _set_mode(self, sequence: str) -> None:
        if not self._console.is_dumb_terminal:
            print(sequence, end="", file=self._console.file, flush=True)
