"""Makes a conversation legal for a provider, whatever happened in it."""

import binascii
import hashlib
import re
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, Generic, TypeVar

from agentdock_contracts import FilePart, MediaPart, Message, Part, Role, TextPart, ToolCall, ToolResult

from .exchange import Conversation

_Wire = TypeVar("_Wire")

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_MISTRAL = re.compile("[sx]tral", re.IGNORECASE)
_TEXT_FILE = re.compile(r"text/|application/([\w.-]+\+)?(json|xml|yaml)\b", re.IGNORECASE)
_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(slots=True)
class _Turn(Generic[_Wire]):
    role: Role
    parts: list[Part]
    wire: list[_Wire] | None = None
    """This turn, where it doesn't depend on others."""
    joined: tuple[list[list[Part]], list[_Wire]] | None = None
    """Otherwise, the parts that it last depended on, and its form together with those of the same role."""


class _KeptTurns(weakref.ref[Message]):
    """A message's turns, for as long as it lives: middleware may rebuild a conversation at each step."""

    __slots__ = ("address", "key", "turns")
    address: int
    key: Hashable
    turns: list[_Turn[Any]]

    def forget(self) -> None:
        _kept.pop(self.address, None)


_kept: dict[int, _KeptTurns] = {}  # By `id`, since a message can't be hashed.


class History(Generic[_Wire]):
    """Gives a driver's `encode` each message once, after these repairs:

    - no message or text is empty, no two neighbours have the same role, and the assistant isn't last;
    - tool names and call ids are legal;
    - `provider_data`, reasoning, custom parts and a model's images are there only if they came from `origin`;
    - a text file has become its text, and media that `takes` refuses a line that says so;
    - without `media_in_results`, a tool's media has moved to a user message after the results.

    Histories with equal `key` and `origin` must convert alike, since they share their results.
    """

    def __init__(
        self,
        encode: Callable[[Role, list[Part]], list[_Wire]],
        *,
        key: Hashable,
        origin: str,
        takes: Callable[[MediaPart], bool],
        media_in_results: bool = False,
    ) -> None:
        self._encode = encode
        self._key = (key, origin)
        self._origin = origin
        self._takes = takes
        # Mistral's models have rules of their own, whoever serves them.
        self._mistral = _MISTRAL.search(origin) is not None
        self._media_in_results = media_in_results

    def encode(self, conversation: Conversation) -> list[_Wire]:
        """The conversation in the provider's form."""
        converted = conversation.converted(self._kept_turns, key=self._key)
        turns = [turn for turns in converted for turn in turns]
        if turns and turns[-1].role == "assistant":
            turns.append(_Turn("user", [TextPart(text="Continue.")]))
        wire: list[_Wire] = []
        before: list[Part] = []
        for role, group in groupby(turns, attrgetter("role")):
            run = list(group)
            last = run[-1]
            if len(run) == 1 and role != "tool" and not self._mistral:
                if last.wire is None:
                    last.wire = self._encode(role, last.parts)
                wire += last.wire
            else:
                sources, joined = [before, *[turn.parts for turn in run]], last.joined
                if joined is None or joined[0] != sources:
                    parts = [part for turn in run for part in turn.parts]
                    joined = last.joined = sources, self._encoded(role, parts, before)
                wire += joined[1]
            before = last.parts
        return wire

    def _encoded(self, role: Role, parts: list[Part], before: list[Part]) -> list[_Wire]:
        wire = self._encode(role, _paired(parts, before) if role == "tool" else parts)
        if self._mistral and role == "user" and before and before[0].type == "tool-result":
            wire[:0] = self._encode("assistant", [TextPart(text="[Results received]")])
        return wire

    def _kept_turns(self, message: Message) -> list[_Turn[_Wire]]:
        kept = _kept.get(id(message))
        if kept is None or kept.key != self._key:
            kept = _KeptTurns(message, _KeptTurns.forget)
            kept.address, kept.key, kept.turns = id(message), self._key, self._turns(message)
            _kept[kept.address] = kept
        return kept.turns

    def _turns(self, message: Message) -> list[_Turn[_Wire]]:
        if message.role == "tool":
            return self._results([part for part in message.content if part.type == "tool-result"])
        if message.role != "assistant":
            parts = [self._shown(part) for part in message.content if not _is_blank(part)]
            return [_Turn("user", parts or [TextPart(text="[An empty message]")])]
        parts = [said for part in message.content if (said := self._said(part))]
        has_answer = any(part.type in ("text", "tool-call", "image") for part in parts)
        return [_Turn("assistant", parts)] if has_answer else []

    def _results(self, results: list[ToolResult]) -> list[_Turn[_Wire]]:
        answers: list[Part] = []
        moved: list[Part] = []
        for result in results:
            shown = [self._shown(part) for part in result.media]
            kept = [part for part in shown if part.type != "text"]
            if result.media:
                notes = [part.text for part in shown if part.type == "text"]
                output = "\n".join([result.output, *notes])
                media = kept if self._media_in_results else []
                result = result.model_copy(update={"output": output, "media": media})
            if kept and not self._media_in_results:
                moved += [TextPart(text=f"[From the result of the tool {result.name}:]"), *kept]
            answers.append(result)
        return [_Turn("tool", answers), _Turn("user", moved)] if moved else [_Turn("tool", answers)]

    def _shown(self, part: Part) -> Part:
        """A part of a user's message, as text or as media that the provider takes."""
        match part.type:
            case "text":
                return part
            case "file" if (text := _as_text(part)) is not None:
                note = " (it isn't all UTF-8, so some characters are lost)" if "\ufffd" in text else ""
                return TextPart(text=f"[The file {part.filename or 'attached'}{note}:]\n{text}")
            case "image" | "audio" | "video" | "file":
                return part if self._takes(part) else _placeholder(part)
        return TextPart(text=part.model_dump_json(exclude_none=True))

    def _said(self, part: Part) -> Part | None:
        match part.type:
            case "text":
                if _is_blank(part):
                    return None
                foreign = part.provider_data and not self._is_own(part.provider_data)
                return TextPart(text=part.text) if foreign else part
            case "tool-call":
                return self._legal(part)
            case "reasoning":
                return part if self._is_own(part.provider_data) else None
            case "custom":
                return part if self._is_own(part.data) else None
            case "image" if self._is_own(part.provider_data):
                return part
            case "image" | "audio" | "video" | "file":
                return _placeholder(part)
        return None

    def _legal(self, call: ToolCall) -> ToolCall:
        changes: dict[str, object] = {}
        if (name := _legal_name(call.name)) != call.name:
            changes["name"] = name
        if not self._is_own(call.provider_data):
            if call.provider_data:
                changes["provider_data"] = None
            if not (_MISTRAL_ID if self._mistral else _PORTABLE_ID).fullmatch(call.tool_call_id):
                digest = hashlib.sha256(call.tool_call_id.encode()).hexdigest()
                changes["tool_call_id"] = digest[: 9 if self._mistral else 24]
        return call.model_copy(update=changes) if changes else call

    def _is_own(self, data: object) -> bool:
        return isinstance(data, dict) and data.get("origin") == self._origin


def is_portable_id(call_id: str) -> bool:
    """Whether other providers take this id. If not, only the one that made it sees it again."""
    return _PORTABLE_ID.fullmatch(call_id) is not None


def _placeholder(part: MediaPart) -> TextPart:
    """Tells the model of media that it doesn't get."""
    label = (part.filename if part.type == "file" else None) or part.media_type
    about = f"{part.type} ({label})" if label else part.type
    return TextPart(text=f"[Attached {about} left out: it can't be sent to this model]")


def simplified(conversation: Conversation) -> Conversation | None:
    """The conversation without `provider_data`, and without media outside the newest prompt.

    A provider that refuses an old image or signature would refuse every later turn. `None` if there is none.
    """
    messages = conversation.messages
    prompt = next((message for message in reversed(messages) if message.role == "user"), None)
    simple = [
        message if message is prompt else message.model_copy(update={"content": _simple(message.content)})
        for message in messages
    ]
    return None if simple == messages else Conversation(simple)


def _simple(parts: list[Part]) -> list[Part]:
    simple: list[Part] = []
    for part in parts:
        match part.type:
            case "image" | "audio" | "video" | "file":
                simple.append(_placeholder(part))
            case "tool-result":
                output = "\n".join([part.output, *[_placeholder(media).text for media in part.media]])
                simple.append(part.model_copy(update={"output": output, "media": []}))
            case "tool-call" | "reasoning":
                simple.append(part.model_copy(update={"provider_data": None}))
            case "text" if part.provider_data:
                simple.append(TextPart(text=part.text))
            case "text" | "citation":
                simple.append(part)
    return simple


def _paired(results: list[Part], asked: list[Part]) -> list[Part]:
    """Results under the ids and names that their calls were sent with."""
    calls = [part for part in asked if part.type == "tool-call"]
    return [
        result.model_copy(update={"tool_call_id": call.tool_call_id, "name": call.name})
        if isinstance(result, ToolResult)
        and (result.tool_call_id, result.name) != (call.tool_call_id, call.name)
        else result
        for call, result in zip(calls, results, strict=True)
    ]


def _as_text(file: FilePart) -> str | None:
    if file.data is None or not _TEXT_FILE.match(file.media_type or ""):
        return None
    try:
        return binascii.a2b_base64(file.data).decode("utf-8-sig", "replace")
    except ValueError:
        return None


def _legal_name(name: str) -> str:
    return _ILLEGAL_IN_NAME.sub("_", name[:64]) or "unnamed"


def _is_blank(part: Part) -> bool:
    return part.type == "text" and (not part.text or part.text.isspace())
