"""Memory as Markdown files that a person can read and edit."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from agentdock import Tool, ToolCall, ToolError, tool

from .documents import DocumentError, find_file, read_document, unix_lines
from .entries import Entry, as_item, read_entries, without
from .home import home_folder, project_key
from .ranking import rank
from .records import Words, edit, read_inside, told_to_model
from .workspace import Workspace
from .workspace.text import cut

Kind: TypeAlias = Literal["identity", "preferences", "project", "memory", "context", "decisions"]

PROMPT_CHARS: dict[Kind, int] = {
    "identity": 4_000,
    "preferences": 4_000,
    "project": 16_000,
    "memory": 8_000,
    "context": 8_000,
    "decisions": 4_000,
}
"""How much of each file enters the prompt."""

_GLOBAL = ("identity", "preferences")
_GROWING = ("preferences", "memory", "decisions")
_MAX_ENTRY = 2_000
_MAX_RECALLED = 10

_EntryText: TypeAlias = Annotated[Words, Field(max_length=_MAX_ENTRY)]
_Summary: TypeAlias = Annotated[Words, Field(max_length=PROMPT_CHARS["context"])]


class Memory:
    """The files of one agent name in one workspace, with the two that all agents share."""

    def __init__(self, name: str, workspace: Workspace) -> None:
        self._home = home_folder()
        self.workspace = workspace
        self.folder = self._home / "agents" / project_key(name, workspace.root)
        """It has the project's files, and is made at the first write."""

    def path(self, kind: Kind) -> Path:
        """Where a file is, or would be."""
        folder = self._home if kind in _GLOBAL else self.folder
        return find_file(folder, f"{kind}.md") or folder / f"{kind}.md"

    def read(self) -> tuple[dict[Kind, tuple[str, str]], list[str]]:
        """The name and text of each file that has any, and why others couldn't be read."""
        found, problems = {}, []
        for kind in PROMPT_CHARS:
            own = self.path(kind)
            fallbacks = ("CLAUDE.md", "AGENTS.md") if kind == "project" else ()
            for file in filter(None, [own, *(find_file(self.workspace.root, name) for name in fallbacks)]):
                try:
                    document = read_document(file) if file == own else read_inside(self.workspace, file)
                    if text := document.text.strip():
                        found[kind] = (file.name, text)
                        break
                except DocumentError as error:
                    problems.append(str(error))
        return found, problems


def excerpt(kind: Kind, text: str) -> str:
    """What the prompt holds of a file: of one that grows at its end, the newest lines."""
    limit = PROMPT_CHARS[kind]
    if kind not in _GROWING or len(text) <= limit:
        return cut(text, limit, "Search the rest with recall.")
    partial, _, whole = text[-limit:].partition("\n")
    return f"[Older entries are cut. Search them with recall.]\n{whole or partial}"


def memory_tools(memory: Memory) -> list[Tool]:
    """`remember`, `recall`, `update_context` and `forget`."""

    @tool(idempotent=True, requires_approval=_is_preference)
    def remember(text: _EntryText, is_decision: bool = False, is_preference: bool = False) -> str:
        """Keep one fact for later conversations. Never store a secret.

        Args:
            text: The fact, in words that make sense on their own.
            is_decision: Also add it to the project's decision log.
            is_preference: It is how the user likes things done in every project, not only this one.
                The user is asked first.
        """
        text = unix_lines(text)
        file = memory.path("preferences" if is_preference else "memory")
        with told_to_model():
            edit(file, lambda old: _with_entry(old, text))
            if is_decision:
                edit(memory.path("decisions"), lambda old: _with_decision(old, text))
        return f"It is in {file.name}{' and decisions.md' if is_decision else ''}."

    @tool(idempotent=True)
    def recall(query: _EntryText) -> dict[str, Any]:
        """Search what has been remembered, the project's notes and its decisions. The best come first.

        Args:
            query: Keywords.
        """
        files, problems = memory.read()
        entries = [(name, entry) for name, text in files.values() for entry in read_entries(text)]
        order = rank(query, [(entry.text, entry.heading) for _, entry in entries], weights=(3, 1))
        best = [entries[index] for index in order[:_MAX_RECALLED]]
        answer: dict[str, Any] = {
            "entries": [
                {"source": name, "text": cut(entry.text, _MAX_ENTRY, f"The rest is in {name}.")}
                for name, entry in best
            ]
        }
        if len(order) > len(best):
            answer["more"] = f"{len(order) - len(best)} more match. Use more specific words."
        return answer | ({"unreadable": problems} if problems else {})

    @tool(idempotent=True)
    def update_context(summary: _Summary) -> str:
        """Replace the note on where the work stands, with which the next conversation starts.

        Args:
            summary: What was done, what is open and what comes next, in Markdown.
        """
        with told_to_model():
            edit(memory.path("context"), lambda _: f"{unix_lines(summary).strip()}\n")
        return "context.md is replaced."

    @tool(requires_approval=_is_preference)
    def forget(fact: _EntryText, is_preference: bool = False) -> str:
        """Remove one remembered fact or preference. The decision log never changes.

        Args:
            fact: The entry's text, or a part that no other entry has.
            is_preference: It is in preferences.md. The user is asked first.
        """
        file = memory.path("preferences" if is_preference else "memory")
        with told_to_model():
            text = _only_match(fact, file)
            edit(file, lambda old: without(old, _same_as(text, old)))
        return f"Removed from {file.name}: {cut(text, _MAX_ENTRY, 'All of it is removed.')}"

    return [remember, recall, update_context, forget]


def _is_preference(call: ToolCall, context: object) -> bool:
    """A preference reaches every workspace, so one misled run mustn't write it unasked."""
    return bool(call.input.get("is_preference"))


def _with_entry(old: str, text: str) -> str:
    return old if _same_as(text, old) else _appended(old, text)


def _with_decision(old: str, text: str) -> str:
    """Only an immediate repeat is left out: a decision may be reversed, and then made again."""
    dated = f"{date.today()}: {text.strip()}"
    repeated = any(_plain(last.text) == _plain(dated) for last in read_entries(old)[-1:])
    return old if repeated else _appended(old, dated)


def _appended(old: str, text: str) -> str:
    return old + ("\n" if old and not old.endswith("\n") else "") + as_item(text)


def _same_as(text: str, document: str) -> list[Entry]:
    wanted = _plain(text)
    return [entry for entry in read_entries(document) if _plain(entry.text) == wanted]


def _only_match(fact: str, file: Path) -> str:
    wanted = _plain(fact)
    entries = {_plain(entry.text): entry.text for entry in read_entries(read_document(file).text)}
    found = [entries[wanted]] if wanted in entries else [entries[key] for key in entries if wanted in key]
    if not found:
        raise ToolError(f"No entry of {file.name} has that text. Find its wording and file with recall.")
    if len(found) > 1:
        listed = "".join(as_item(cut(text, 200, "It goes on.")) for text in found[:_MAX_RECALLED])
        raise ToolError(f"{len(found)} entries have that text, so none was removed. Name one:\n{listed}")
    return found[0]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
