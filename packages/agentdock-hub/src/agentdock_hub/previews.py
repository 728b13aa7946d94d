"""A tool call as a reviewer reads it.

Calls are told apart by their arguments, not their names, so an application's own file and shell tools get
the same treatment. Every argument appears in some block.
"""

import json
from difflib import SequenceMatcher
from typing import Any, Literal

from agentdock_contracts import Contract

_PATHS = ("file_path", "path")
_EDITS = (("old_string", "new_string"), ("old_str", "new_str"), ("old_text", "new_text"))
_CONTENTS = ("content", "file_text")
_MAX_BLOCKS = 200
_MAX_COMPARISONS = 1_000_000
"""Pairs of lines that one call's diffs may compare. Past it, all that differs is shown as replaced."""


class Block(Contract):
    """One or more arguments. Each line of a `diff` starts with a space, `+` or `-`."""

    label: str
    kind: Literal["value", "command", "diff"]
    text: str


class Preview(Contract):
    """A call's arguments, and one line that stands for them."""

    summary: str
    blocks: list[Block]


def preview_of(input: Any, defaults: dict[str, Any] | None = None) -> Preview:
    rest = dict(input) if isinstance(input, dict) else {"input": input}
    path = next((rest[name] for name in _PATHS if isinstance(rest.get(name), str)), None)
    command = _take_command(rest)
    diffs = _take_edits(rest) or (_take_content(rest) if path else [])
    summary = " ".join([block.text for block in command] + ([path] if path else []))
    if not summary:
        summary = ", ".join(f"{name}: {shown(value)[:200]}" for name, value in list(rest.items())[:8])
    values = _values(rest) + _values(defaults or {}, " (default)")
    return Preview(summary=clip(summary, 200), blocks=command + values + diffs)


def clipped(preview: Preview, limit: int) -> Preview:
    """With `limit` characters in all, for a timeline. An approval always shows the whole call."""
    blocks = []
    for block in preview.blocks:
        blocks.append(Block(label=clip(block.label, 200), kind=block.kind, text=clip(block.text, limit)))
        limit = max(limit - len(block.text), 100)
    return Preview(summary=preview.summary, blocks=blocks)


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more characters)"


def shown(value: Any) -> str:
    if isinstance(value, str):
        return value
    compact = json.dumps(value, ensure_ascii=False)
    # Indentation multiplies the size of a deep value.
    return json.dumps(value, ensure_ascii=False, indent=2) if 80 < len(compact) < 20_000 else compact


def _values(arguments: dict[str, Any], suffix: str = "") -> list[Block]:
    if len(arguments) > _MAX_BLOCKS:
        arguments = {"arguments": arguments}
    return [Block(label=name + suffix, kind="value", text=shown(value)) for name, value in arguments.items()]


def _take_command(rest: dict[str, Any]) -> list[Block]:
    return (
        [Block(label="Command", kind="command", text=rest.pop("command"))]
        if _has_text(rest, "command")
        else []
    )


def _take_content(rest: dict[str, Any]) -> list[Block]:
    for name in _CONTENTS:
        if _has_text(rest, name):
            return [Block(label="New content of the file", kind="diff", text=_diff("", rest.pop(name), 0))]
    return []


def _take_edits(rest: dict[str, Any]) -> list[Block]:
    if names := _edit_names(rest):
        return [
            Block(
                label="Edit",
                kind="diff",
                text=_diff(rest.pop(names[0]), rest.pop(names[1]), _MAX_COMPARISONS),
            )
        ]
    edits = rest.get("edits")
    if not (isinstance(edits, list) and 0 < len(edits) <= _MAX_BLOCKS and all(map(_edit_names, edits))):
        return []
    blocks = []
    for number, edit in enumerate(map(dict, rest.pop("edits")), 1):
        old, new = map(edit.pop, _edit_names(edit))
        label = f"Edit {number} of {len(edits)}"
        blocks.append(Block(label=label, kind="diff", text=_diff(old, new, _MAX_COMPARISONS // len(edits))))
        blocks += _values({f"Options of edit {number}": edit} if edit else {})
    return blocks


def _edit_names(edit: Any) -> tuple[str, ...]:
    return next((pair for pair in _EDITS if isinstance(edit, dict) and _has_text(edit, *pair)), ())


def _has_text(arguments: dict[str, Any], *names: str) -> bool:
    return all(isinstance(arguments.get(name), str) for name in names)


def _diff(old: str, new: str, comparisons: int) -> str:
    # Only "\n" ends a line: any other separator stays in its line, where the page marks it.
    before, after = (text.split("\n") if text else [] for text in (old, new))
    if before[-1:] in ([], [""]) and after[-1:] in ([], [""]) and (old, new) not in (("\n", ""), ("", "\n")):
        before, after = before[:-1], after[:-1]
    start = _shared(before, after)
    end = _shared(before[start:][::-1], after[start:][::-1])
    removed, added = before[start : len(before) - end], after[start : len(after) - end]
    steps: list[tuple[str, int, int, int, int]] = [("replace", 0, len(removed), 0, len(added))]
    if len(removed) * len(added) <= comparisons:
        steps = list(SequenceMatcher(None, removed, added).get_opcodes())
    lines = [f" {line}" for line in before[:start]]
    for step, left, right, first, last in steps:
        lines += [f"{' ' if step == 'equal' else '-'}{line}" for line in removed[left:right]]
        lines += [] if step == "equal" else [f"+{line}" for line in added[first:last]]
    return "\n".join(lines + [f" {line}" for line in before[len(before) - end :]])


def _shared(left: list[str], right: list[str]) -> int:
    """How many lines the two start with in common."""
    differing = (index for index, (one, other) in enumerate(zip(left, right, strict=False)) if one != other)
    return next(differing, min(len(left), len(right)))
