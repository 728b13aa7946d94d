"""Shows a reviewer all of a call, and takes the decision."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from itertools import accumulate

from rich.cells import chop_cells
from rich.console import Console, Group
from rich.text import Text

from agentdock_contracts import ApprovalDecision, ApprovalRequest, Json

from ..workspace import Workspace, preview
from .terminal import Keyboard
from .text import revealed

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_IN_THE_DIFF = ("content", "old_text", "new_text")
_OUTSIDE = "It runs outside the sandbox, with your rights."
_GRANTS = {
    "network": "It stays in the sandbox, and can send what it reads to any address, this machine's too.",
    "git": "It stays in the sandbox, and can change git's history, but not git's hooks or settings.",
}
_ORIGIN = "This allows all of the origin, for the rest of the conversation."


async def show_request(console: Console, workspace: Workspace, request: ApprovalRequest) -> int:
    """Print every argument, and the diff of a write. Nothing is cut. Returns the number of rows."""
    call = request.tool_call
    diff = await asyncio.to_thread(preview, workspace, call.name, call.input)
    defaults = {key: value for key, value in request.defaults.items() if value not in (None, False)}
    arguments = {
        key: value for key, value in (call.input | defaults).items() if not (diff and key in _IN_THE_DIFF)
    }
    lines = list(describe(arguments))
    if diff:
        lines += [
            revealed(line, _DIFF_STYLES.get(line[:1], "")) for line in diff.removesuffix("\n").split("\n")
        ]
    if request.warning:
        lines.append(revealed(request.warning, "bold yellow"))
    if call.name in ("shell", "background"):
        grants = [text for name, text in _GRANTS.items() if arguments.get(name) is True]
        stays = grants and arguments.get("outside_sandbox", False) is False
        lines += [Text(text, "yellow") for text in (grants if stays else [_OUTSIDE])]
    elif call.name == "browser" and not request.warning:
        lines.append(Text(_ORIGIN, "yellow"))
    return show_box(console, Text.assemble(revealed(call.name, "bold"), " needs approval"), lines)


async def decide(
    console: Console, keyboard: Keyboard, request: ApprovalRequest, rows: int
) -> ApprovalDecision:
    """Only `y` or `yes` approves. Other words than `n` or `no` go to the model as the reason."""
    above = f"Scroll up to read all {rows:,} lines. " if rows >= console.height - 1 else ""
    answer = (await keyboard.answer(f"{above}Allow? [y/N, or say why not] ")).strip()
    reason = None if answer.lower() in ("", "n", "no", "y", "yes") else answer
    return ApprovalDecision(approval_id=request.approval_id, approved=is_yes(answer), reason=reason)


def is_yes(answer: str) -> bool:
    return answer.strip().lower() in ("y", "yes")


def describe(values: dict[str, Json]) -> Iterator[Text]:
    """Each value in full. The lines of a long one are numbered, so none can pose as another key."""
    for key, value in values.items():
        label = revealed(f"{key}: ", "dim")
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if "\n" not in text:
            yield Text.assemble(label, revealed(text))
            continue
        yield label
        for number, line in enumerate(text.split("\n"), 1):
            yield Text.assemble((f"{number:>3} ", "dim"), revealed(line))


def show_box(console: Console, title: Text, lines: Iterable[Text]) -> int:
    """Long lines are broken at the margin and not between words, where a space would be lost."""
    rows = [Text.assemble(("╭ ", "yellow"), title)]
    for line in lines:
        widths = [len(piece) for piece in chop_cells(line.plain, max(console.width - 2, 2))]
        for place, piece in enumerate(line.divide(list(accumulate(widths))[:-1])):
            rows.append(Text.assemble(("↪ " if place else "│ ", "yellow"), piece))
    rows.append(Text("╰", "yellow"))
    console.print(Group(Text(), *rows))
    return len(rows)
