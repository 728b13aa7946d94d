"""The terminal: where the client writes, and how it asks."""

import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from rich.console import Console
from rich.text import Text

from .text import harmless


def make_console(*, stderr: bool) -> Console:
    """A console that reads no markup and no emoji codes in what it is given."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(harmless(text), style), soft_wrap=not console.is_terminal)


class Keyboard:
    """Reads lines from a terminal. Ctrl-C raises `KeyboardInterrupt`, and Ctrl-D `EOFError`."""

    def __init__(self, console: Console) -> None:
        # Only when it chooses the output itself does prompt_toolkit go easy on a dumb terminal.
        output = create_output(sys.stderr) if console.stderr else None
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        self._prompts: PromptSession[str] = PromptSession(
            output=output, key_bindings=keys, prompt_continuation="  "
        )
        self._answers: PromptSession[str] = PromptSession(output=output)

    async def prompt(self) -> str:
        return await self._prompts.prompt_async([("bold ansicyan", "> ")], handle_sigint=False)

    async def answer(self, question: str) -> str:
        """What was typed before the question showed is dropped, so it can't approve what nobody has read."""
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        clear_typeahead(self._answers.input)
        return await self._answers.prompt_async([("bold", question)], handle_sigint=False)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Keys that are pressed aren't echoed, which would garble the live lines."""
        before, muted = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
        muted[3] &= ~termios.ECHO
        termios.tcsetattr(sys.stdin, termios.TCSANOW, muted)
        try:
            yield
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
