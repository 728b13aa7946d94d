"""Memory as Markdown files that a person can read and edit."""

import os
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias
from weakref import WeakValueDictionary

from pydantic import Field

from agentdock import Tool, ToolCall, ToolContext, ToolError, tool
from agentdock.ranking import rank
from agentdock_checkpoint.coordination import in_thread

from .documents import Document, DocumentError, find_file, read_document, unix_lines
from .editing import Words, as_tool_error, edit, read_inside
from .entries import Entry, as_item, read_entries, without
from .home import home_folder, project_key
from .workspace import Workspace
from .workspace.text import cut
from .workspace.versions import note_read, seen, version_of

Kind: TypeAlias = Literal[
    "identity", "global_preferences", "preferences", "project", "memory", "context", "decisions"
]

PROMPT_CHARS: dict[Kind, int] = {
    "identity": 4_000,
    "global_preferences": 4_000,
    "preferences": 4_000,
    "project": 16_000,
    "memory": 8_000,
    "context": 8_000,
    "decisions": 4_000,
}
"""How much of each file enters the prompt."""

_GROWING = ("global_preferences", "preferences", "memory", "decisions")
_MAX_ENTRY = 2_000
_MAX_RECALLED = 10

_EntryText: TypeAlias = Annotated[Words, Field(max_length=_MAX_ENTRY)]
_Summary: TypeAlias = Annotated[Words, Field(max_length=PROMPT_CHARS["context"])]


class Memory:
    """The files of one agent name in one workspace, with the two that a person writes for all agents.

    Args:
        home: The folder for all of them, in place of `AGENT_SDK_HOME` or `~/.agntk`.
        share_preferences: Record preferences in the global file, which every agent with this home reads.
    """

    def __init__(
        self,
        name: str,
        workspace: Workspace,
        *,
        home: str | os.PathLike[str] | None = None,
        share_preferences: bool = False,
    ) -> None:
        self.home = home_folder(home)
        self.workspace = workspace
        self.folder = self.home / "agents" / project_key(name, workspace.root)
        """It has the agent's own files, and is made at the first write."""
        self.preferences: Kind = "global_preferences" if share_preferences else "preferences"
        """Where preferences are recorded."""
        self.context_shown: WeakValueDictionary[str, Document] = WeakValueDictionary()
        """By session, `context.md` as the system prompt of an open conversation has it."""

    def path(self, kind: Kind) -> Path:
        """Where a file is, or would be."""
        folder = self.home if kind in ("identity", "global_preferences") else self.folder
        name = f"{kind.removeprefix('global_')}.md"
        return find_file(folder, name) or folder / name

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
            is_preference: It is how the user likes things done, whatever the task. The user is asked first.
        """
        text = unix_lines(text)
        file = memory.path(memory.preferences if is_preference else "memory")
        with as_tool_error():
            edit(file, lambda old: _with_entry(old, text), home=memory.home)
            if is_decision:
                edit(memory.path("decisions"), lambda old: _with_decision(old, text), home=memory.home)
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
    async def update_context(summary: _Summary, ctx: ToolContext) -> str:
        """Replace the note on where the work stands, with which the next conversation starts.

        Args:
            summary: What was done, what is open and what comes next, in Markdown.
        """
        await _replace_context(memory, ctx, f"{unix_lines(summary).strip()}\n")
        return "context.md is replaced."

    @tool(requires_approval=_is_preference)
    def forget(fact: _EntryText, is_preference: bool = False) -> str:
        """Remove one remembered fact or preference. The decision log never changes.

        Args:
            fact: The entry's text, or a part that no other entry has.
            is_preference: It is in preferences.md. The user is asked first.
        """
        file = memory.path(memory.preferences if is_preference else "memory")
        with as_tool_error():
            text = _only_match(fact, file)
            edit(file, lambda old: without(old, _same_as(text, old)), home=memory.home)
        return f"Removed from {file.name}: {cut(text, _MAX_ENTRY, 'All of it is removed.')}"

    return [remember, recall, update_context, forget]


async def _replace_context(memory: Memory, ctx: ToolContext, summary: str) -> None:
    """Text that the model hasn't seen, from a person or another conversation, is shown to it first."""
    file, shown = memory.path("context"), memory.context_shown.get(ctx.session_id)
    known = (await seen(ctx, file)).version

    def replace(old: str) -> str:
        unseen = old.strip() and version_of(old.encode()) != known and not (shown and shown.text == old)
        return old if unseen else summary

    with as_tool_error():
        text = await in_thread(edit, file, replace, home=memory.home)
    await note_read(ctx, file, version_of(text.encode()))
    if text != summary:
        raise ToolError(
            f"{file.name} has text that you haven't seen. Call again with a summary that keeps what still "
            f"holds of it:\n{text}"
        )


def _is_preference(call: ToolCall, context: object) -> bool:
    """A preference speaks for the user, so one misled run mustn't write it unasked."""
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
        raise ToolError(
            f"No entry of {file.name} that you may remove has that text. Find its wording with recall."
        )
    if len(found) > 1:
        listed = "".join(as_item(cut(text, 200, "It goes on.")) for text in found[:_MAX_RECALLED])
        raise ToolError(f"{len(found)} entries have that text, so none was removed. Name one:\n{listed}")
    return found[0]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
