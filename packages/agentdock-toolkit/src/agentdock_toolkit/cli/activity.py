"""Shows a run's events: finished things as lines that stay, and the rest below them, live."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.segment import Segment, Segments
from rich.spinner import Spinner
from rich.text import Text

from agentdock_contracts import AgentEvent, Json, ToolCall, text_of

from .markdown import Blocks, rendered
from .text import one_line

_FRAME_SECONDS = 0.1
_RUNNING_CALLS = 4
_SUBJECTS = "command pattern path url query task thought text title summary fact".split()  # noqa: SIM905
"""The argument that best says what a call is about."""


class Activity:
    """What a console shows of runs. Without `answers`, it leaves out the model's text."""

    def __init__(self, console: Console, *, answers: bool) -> None:
        self._console = console
        self._answers = answers
        self._blocks = Blocks()
        self._calls: dict[str, ToolCall] = {}
        self._progress: dict[str, str] = {}
        self._spinner = Spinner("dots", style="cyan")
        self.status = ""
        """What the spinner says."""

    @asynccontextmanager
    async def live(self, status: str) -> AsyncIterator[None]:
        self.status = status
        with Live(self, console=self._console, auto_refresh=False, transient=True) as live:
            frames = asyncio.create_task(_animate(live))
            try:
                yield
            finally:
                frames.cancel()
                self.write(self._blocks.finish())
                self.status = ""

    def show(self, event: AgentEvent) -> None:
        match event.type:
            case "message.part.delta" if event.part.type == "text":
                self.status = "Writing"
                self.write(self._blocks.feed(event.part.text))
            case "message.part.delta" | "run.started":
                self.status = "Working" if self._calls else "Thinking"
            case "message.completed" if event.role == "user":
                self._console.print(one_line(f"> {text_of(event.content)}", "dim"))
            case "agent.changed":
                self._console.print(one_line(f"Handed to {event.agent or 'the first agent'}.", "dim"))
            case "message.completed":
                self.write(self._blocks.finish())
                if event.status == "discarded" and self._answers:
                    self._console.print(Text("\nAn unfinished reply is dropped.", "dim"))
            case "tool.called":
                self.status = "Working"
                self._calls[event.tool_call.tool_call_id] = event.tool_call
            case "tool.progress":
                self._progress[event.tool_call_id] = text_of(event.content).rstrip().rpartition("\n")[2]
            case "tool.completed":
                self._ended(
                    event.result.tool_call_id, event.result.name, _as_text(event.result.output), ok=True
                )
            case "tool.failed":
                self._ended(event.error.tool_call_id, event.error.name, event.error.message, ok=False)

    def forget(self) -> None:
        """Drop the calls of a run that is over."""
        self._calls.clear()
        self._progress.clear()

    def write(self, blocks: Iterable[str]) -> None:
        for block in blocks:
            if self._answers:
                lines = self._lines(block, self._console.options)
                self._console.print(Segments([Segment.line(), *lines]), end="")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not self.status:
            return
        calls = list(self._calls.values())[:_RUNNING_CALLS]
        if self._answers and (preview := self._blocks.preview()).strip():
            yield Segment.line()
            yield from self._lines(preview, options, last=max(options.size.height - 4, 1))
        yield Segment.line()
        for call in calls:
            yield _headline(Text("○ ", "dim"), call.name, call)
            if progress := self._progress.get(call.tool_call_id):
                yield _indented(progress, "dim")
        self._spinner.update(text=Text(f"{self.status}… Ctrl-C stops", "dim", no_wrap=True))
        yield self._spinner

    def _lines(self, block: str, options: ConsoleOptions, last: int = 0) -> list[Segment]:
        """A block's lines, or the `last` few, without rich's blank lines around them or its padding."""
        lines = self._console.render_lines(
            rendered(block, options.max_width), options.update(height=None), pad=False
        )
        for line in lines:
            while line and not line[-1].text.strip():
                line.pop()
            if line:
                line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
        filled = [place for place, line in enumerate(lines) if line]
        lines = lines[filled[0] : filled[-1] + 1] if filled else []
        return [segment for line in lines[-last:] for segment in (*line, Segment.line())]

    def _ended(self, call_id: str, name: str, output: str, *, ok: bool) -> None:
        call, _ = self._calls.pop(call_id, None), self._progress.pop(call_id, None)
        self.status = "Working" if self._calls else "Thinking"
        lines = output.strip().splitlines()
        if len(lines) > 4:
            # The last line has a command's exit code, or says that the output was cut.
            lines = [*lines[:2], f"... {len(lines) - 3:,} more lines", lines[-1]]
        shown = [_indented(line, "dim" if ok else "red") for line in lines]
        mark = Text("✓ ", "green") if ok else Text("✗ ", "red")
        self._console.print(Group(Text(), _headline(mark, name, call), *shown))


async def _animate(live: Live) -> None:
    while True:
        live.refresh()
        await asyncio.sleep(_FRAME_SECONDS)


def _headline(mark: Text, name: str, call: ToolCall | None) -> Text:
    input = call.input if call else {}
    subject = next((input[key] for key in _SUBJECTS if key in input), input or "")
    line = one_line(_as_text(subject))
    return Text.assemble(mark, one_line(name, "bold"), " ", line, no_wrap=True, overflow="ellipsis")


def _indented(line: str, style: str) -> Text:
    return Text.assemble("  ", one_line(line, style), no_wrap=True, overflow="ellipsis")


def _as_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
