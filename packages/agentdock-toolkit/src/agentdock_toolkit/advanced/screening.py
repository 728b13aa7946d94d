"""Applies guards to a prompt, a reply and a tool's result."""

import asyncio
import logging
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from agentdock import AudioPart, FilePart, ImagePart, RefusedError, VideoPart
from agentdock_checkpoint.coordination import call
from agentdock_contracts import Json, Part, TextPart, ToolCall, clean_json, clean_text, text_of

from ..encoding import Encoding
from .guards import Guard

logger = logging.getLogger("agentdock.toolkit")

_TEXT_FILE = re.compile(r"text/|application/.*(json|xml|yaml)", re.IGNORECASE)
_MEDIA = (ImagePart, AudioPart, VideoPart, FilePart)


class GuardrailError(RefusedError):
    """Fails a run as `guardrail_input_blocked`, `guardrail_output_blocked` or `guardrail_failed`."""

    def __init__(self, message: str, *, guard: str, code: str, retry: bool) -> None:
        super().__init__(message, code=code, retry=retry)
        self.guard = guard


@dataclass(frozen=True)
class Checker:
    """One side's guards, in order. Each method gives what may pass, or raises `GuardrailError`."""

    side: str
    guards: Sequence[Guard]
    timeout: float

    async def text(self, text: str) -> str:
        return str(await self._value(text))

    async def result(self, result: object) -> object:
        items = result if isinstance(result, list | tuple) else [result]
        if not (media := [item for item in items if isinstance(item, _MEDIA)]):
            return await self._value(clean_json(result))
        rest = [
            item.text if isinstance(item, TextPart) else item
            for item in items
            if not isinstance(item, _MEDIA)
        ]
        output = await self._value(clean_json(rest[0] if len(rest) == 1 else rest or ""))
        return [output, *[await self._file(part) for part in media]]

    async def prompt(self, parts: list[Part]) -> list[Part]:
        return [await self._file(part) for part in await self._texts(parts)]

    async def reply(self, parts: list[Part]) -> list[Part]:
        """Reasoning, citations and a provider's own parts can't be rewritten, so they go if they offend."""
        for part in parts:
            if part.type == "tool-call":
                await self._tool_call(part)
        passed = await self._texts(parts)
        # A citation points at places in the text, so it doesn't outlive a filter.
        moved = text_of(passed) != text_of(parts)
        asides = [part for part in passed if part.type not in ("text", "tool-call")]
        thought = "".join(part.text for part in asides if part.type == "reasoning")
        rest = [part.model_dump(exclude={"type"}) for part in asides if part.type != "reasoning"]
        keep_thought, keep_rest = await self._allows(thought), await self._allows(_as_text(rest))
        kept = {
            "text": True,
            "tool-call": True,
            "reasoning": keep_thought,
            "citation": keep_rest and not moved,
        }
        return [part for part in passed if kept.get(part.type, keep_rest)]

    async def _value(self, value: Json) -> Json:
        """A guard checks all the keys and values as one text."""
        passed = value
        for guard in sorted(self.guards, key=lambda guard: guard.about_size):
            if reason := await self._objection(guard, passed):
                if guard.action != "filter":
                    raise self._refusal(guard, reason, retry=guard.action == "retry")
                passed = await self._filtered(guard, _as_text(passed) if guard.about_size else passed)
            if reason and passed == value:
                raise self._refusal(guard, reason)
        # A filter may miss something, or make something that an earlier guard forbids.
        for guard in self.guards if passed != value else ():
            if reason := await self._objection(guard, passed):
                raise self._refusal(guard, reason, retry=guard.action == "retry")
        return passed

    async def _filtered(self, guard: Guard, value: Json) -> Json:
        """The same shape, with each key and value filtered."""
        if isinstance(value, list):
            return [await self._filtered(guard, item) for item in value]
        if isinstance(value, dict):
            filtered: dict[str, Json] = {}
            for key, item in value.items():
                name = str(await self._filtered(guard, key))
                # Two keys may both become "[redacted]".
                name = f"{name} {len(filtered) + 1}" if name in filtered else name
                filtered[name] = await self._filtered(guard, item)
            return filtered
        if value is None or isinstance(value, bool):
            return value
        text = clean_text(await self._call(guard, guard.filter, str(value), str))
        return value if text == str(value) else text

    async def _texts(self, parts: list[Part]) -> list[Part]:
        """The text parts are read as one, as their reader gets them."""
        text = text_of(parts)
        if (passed := await self.text(text)) == text:
            return parts
        first = next(place for place, part in enumerate(parts) if part.type == "text")
        return [
            *parts[:first],
            TextPart(text=passed),
            *[part for part in parts[first:] if part.type != "text"],
        ]

    async def _file(self, part: Part) -> Part:
        """A text file reaches the model as text."""
        if part.type != "file" or part.data is None or not _TEXT_FILE.match(part.media_type or ""):
            return part
        try:
            data = b64decode(part.data)
            text = (Encoding.of(data) or Encoding()).decode(data, "replace")
        except ValueError:
            text = part.data
        if (passed := await self.text(text)) == text:
            return part
        return part.model_copy(update={"data": b64encode(passed.encode()).decode()})

    async def _tool_call(self, call: ToolCall) -> None:
        """Arguments are never filtered: the tool would do something that the model didn't ask for."""
        text = _as_text([call.name, call.input, call.malformed_input])
        for guard in self.guards:
            if guard.tool_calls and (reason := await self._objection(guard, text)):
                raise self._refusal(guard, f"A tool call broke the rule. {reason}", guard.action != "block")

    async def _allows(self, text: str) -> bool:
        guards = [guard for guard in self.guards if not guard.about_size]
        return not any([await self._objection(guard, text) for guard in guards])

    async def _objection(self, guard: Guard, value: Json) -> str | None:
        text = _as_text(value)
        verdict = await self._call(guard, guard.check, text, bool | str) if text else True
        return None if verdict is True else verdict or "It didn't pass the check."

    async def _call(self, guard: Guard, function: Any, text: str, returns: Any) -> Any:
        try:
            async with asyncio.timeout(self.timeout):
                result = await call(function, text)
        except Exception as error:
            # The exception's text may quote what was being checked, so only the log gets it.
            logger.error("Guard %r failed.", guard.name, exc_info=error)
            raise self._refusal(guard, f"The guard raised {type(error).__name__}.", crashed=True) from None
        if not isinstance(result, returns):
            raise self._refusal(guard, f"The guard returned a {type(result).__name__}.", crashed=True)
        return result

    def _refusal(
        self, guard: Guard, reason: str, retry: bool = False, *, crashed: bool = False
    ) -> GuardrailError:
        return GuardrailError(
            f"The {guard.name} guard blocked the {self.side}. {reason}",
            guard=guard.name,
            code="guardrail_failed" if crashed else f"guardrail_{self.side}_blocked",
            retry=retry,
        )


def _as_text(value: Json) -> str:
    """Every key and value as plain text, where JSON's escapes would hide a match."""
    return "\n".join(_leaves(value))


def _leaves(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _leaves(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)
