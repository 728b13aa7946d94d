"""Turns the fragments of a stream into one reply, whichever driver read them."""

import json
import secrets
import string
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Literal

from agentdock_contracts import (
    CustomPart,
    FinishReason,
    Json,
    Part,
    ReasoningPart,
    TextPart,
    ToolCall,
    clean_text,
)

from .exchange import DeltaKind, ModelError, OnDelta
from .finish_reasons import meaning_of
from .history import is_portable_id
from .metering import Meter, Tokens
from .values import parse_arguments, plain

MAX_REPLY_CHARS = 32_000_000
# Each part counts towards the limit, so an endless stream of empty ones ends too.
PART_CHARS = 1_000
# Arguments full of "}{" would otherwise be parsed again for each fragment.
_MAX_RESTART_CHECKS = 16
_MAX_PAUSES = 10


@dataclass(slots=True, kw_only=True)
class Draft:
    """A part that is still arriving."""

    kind: Literal["text", "reasoning", "call", "custom"]
    pieces: list[str] = field(default_factory=list)
    id: str = ""
    name: str = ""
    native: dict[str, Json] = field(default_factory=dict)
    """What the provider needs back with this part. A driver fills it in."""


class Assembler:
    """Collects one reply. A driver calls its methods in the order of the stream."""

    def __init__(
        self, on_delta: OnDelta, *, origin: str, on_part: Callable[[Part], None] | None = None
    ) -> None:
        self.size = 0
        """Characters so far. A stream in which this doesn't grow has stalled."""
        self.emitted = False
        """Whether the caller has seen some of the reply."""
        self.meter = Meter()
        self.finish_reason: FinishReason | None = None
        self.blocked = False
        """Whether the text is a refusal, which providers finish like any other answer."""
        self.open = Draft(kind="custom")
        """The text or reasoning that the next delta of its kind extends."""
        self._on_delta = on_delta
        self._on_part = on_part
        self._origin = origin
        self._parts: list[Draft | Part] = []
        self._half = ""
        self._ending = ""
        self._call: Draft | None = None
        self._announced = False
        self._restart_checks = 0
        self._calls_by_index: dict[Hashable, Draft] = {}
        self._calls_by_id: dict[tuple[str, Hashable], Draft] = {}

    def delta(self, kind: DeltaKind, text: str) -> None:
        """Add text or reasoning, and pass it on."""
        if not text:
            return
        if self.open.kind != kind:
            self.begin(kind)
        self.count(len(text))
        if self._half or not text.isascii():
            text, self._half = self._half + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half = text[:-1], text[-1]
            if not (text := clean_text(text)):
                return
        self.open.pieces.append(text)
        self.emitted = True
        self._on_delta(kind, text)

    def begin(self, kind: DeltaKind | Literal["custom"]) -> Draft:
        """Start a new part, even if the one before is of the same kind."""
        self._flush()
        self.open = Draft(kind=kind)
        self.add(self.open)
        return self.open

    def call(
        self,
        *,
        index: Hashable = None,
        id: str | None = None,
        name: str | None = None,
        arguments: Json = None,
        new: bool = False,
    ) -> Draft:
        """Add a fragment of a tool call. `arguments` is a piece of JSON text, or a whole decoded value.

        `new` is for protocols that say where a call begins. Otherwise ids and indexes tell.
        """
        text = arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)
        id, name = str(id or ""), str(name or "")
        call = None if new else self._continued(index, id, name)
        if call and name and call.name not in ("", name):
            if id or call.pieces:
                call = None
            else:
                call.name += name
        self._announced |= bool(name)
        if call and self._announced and text.lstrip().startswith("{") and self._is_whole(call):
            if call.id and text == "".join(call.pieces):
                return call  # The server repeats the finished call, which must not run twice.
            id, name, call = call.id, call.name, None
        if call is None:
            call = Draft(kind="call")
            self.add(call)
        call.id, call.name = call.id or id, call.name or name
        if text:
            self.count(len(text))
            call.pieces.append(text)
            self._announced = False
        self._call = self._calls_by_index[index] = call
        if id:
            self._calls_by_id[id, index] = self._calls_by_id[id, None] = call
        return call

    def _continued(self, index: Hashable, id: str, name: str) -> Draft | None:
        """The call that a fragment belongs to: by its id, otherwise its index, then the call in progress."""
        if known := self._calls_by_id.get((id, index)):
            return known
        call = self._call if index is None else self._calls_by_index.get(index)
        if call is None:
            return None if id or name else self._call
        # Some servers put a fresh id on every fragment, but only a call's first fragment has its name.
        return None if id and call.id and (name or index is None or _is_closed(call)) else call

    def _is_whole(self, call: Draft) -> bool:
        """Whether more arguments must be a second call under the same id and index."""
        if not _is_closed(call) or self._restart_checks == _MAX_RESTART_CHECKS:
            return False
        whole = parse_arguments("".join(call.pieces)) is not None
        self._restart_checks += not whole
        return whole

    def add(self, part: Draft | Part) -> None:
        """Add a part that arrived whole, such as a citation or an image."""
        self.count(PART_CHARS if isinstance(part, Draft) else PART_CHARS + len(part.model_dump_json()))
        self._parts.append(part)
        if not isinstance(part, Draft):
            self.show(part)
            if part.type == "image":
                self.meter.charge("images")

    def show(self, part: Draft | Part) -> None:
        """Pass a part on as it stands, while the reply goes on. A draft must be a custom one."""
        if self._on_part:
            self.emitted = True
            self._on_part(self._custom(part) if isinstance(part, Draft) else part)

    def texts(self) -> list[Draft]:
        """The text parts so far."""
        return [part for part in self._parts if isinstance(part, Draft) and part.kind == "text"]

    def span(self) -> tuple[int, int]:
        """Where the latest text part lies in the text of the whole reply."""
        lengths = [sum(map(len, text.pieces)) for text in self.texts()]
        return sum(lengths[:-1]), sum(lengths)

    def resume(self) -> list[Part]:
        """Count one more request for a reply that the provider paused, and return the parts to send back."""
        if self.meter.requests > _MAX_PAUSES:
            raise ModelError(f"The provider paused one reply more than {_MAX_PAUSES} times.")
        self.meter.requests += 1
        return self.content(())

    def count(self, chars: int) -> None:
        """Note output that is being kept."""
        self.size += chars
        if self.size > MAX_REPLY_CHARS:
            raise too_large()

    def report(self, tokens: Tokens) -> None:
        """Take the provider's count of tokens, in place of any earlier one."""
        self.meter.tokens = [tokens]

    def finish(self, reason: str) -> None:
        """Take the provider's finish reason, in its own word. A later `stop` hides no earlier one."""
        meaning = meaning_of(reason)
        if meaning == "failed":
            self.finish_reason = None
            raise _unfinished(reason)
        replaces = self.finish_reason in (None, "stop") or meaning not in ("stop", "other")
        if meaning != "pending" and replaces and self.finish_reason != "content_filter":
            self.finish_reason, self._ending = meaning, reason

    def finish_if_whole(self) -> None:
        """End a reply whose stream ended properly with no reason, unless it is empty or a call is cut."""
        arguments = ["".join(p.pieces) for p in self._parts if isinstance(p, Draft) and p.kind == "call"]
        if self._parts and all(text.strip() and parse_arguments(text) is not None for text in arguments):
            self.finish("stop")

    def result(self, used_ids: Container[str]) -> tuple[list[Part], FinishReason]:
        """The finished parts, with call ids that aren't in `used_ids`, and why the reply ended."""
        if self.finish_reason is None:
            raise ModelError("The stream ended before the reply was finished.", code="model_stream_cut")
        if self.blocked:
            self.finish_reason = "content_filter"
        if self.finish_reason == "other" and self._call:
            # The calls may not run, and the text before them would pass for an answer.
            raise _unfinished(self._ending)
        return self.content(used_ids), self.finish_reason

    def content(self, used_ids: Container[str]) -> list[Part]:
        """The parts so far."""
        self._flush()
        content: list[Part] = []
        ids: set[str] = set()
        for part in self._parts:
            if not isinstance(part, Draft):
                content.append(part)
            elif part.kind == "call":
                part.id = clean_text(part.id)
                while not part.id or part.id in ids or part.id in used_ids:
                    part.id = _new_id()
                ids.add(part.id)
                content.append(self._tool_call(part))
            elif part.kind == "reasoning" and (part.pieces or part.native):
                data = self.with_origin(part.native) if part.native else None
                content.append(ReasoningPart(text="".join(part.pieces), provider_data=data))
            elif part.kind == "custom":
                content.append(self._custom(part))
            elif part.pieces:
                data = self.with_origin(part.native) if part.native else None
                content.append(TextPart(text="".join(part.pieces), provider_data=data))
        return content

    def _custom(self, draft: Draft) -> CustomPart:
        return CustomPart(name=clean_text(draft.name), data=self.with_origin(draft.native))

    def _tool_call(self, call: Draft) -> ToolCall:
        text = clean_text("".join(call.pieces))
        # A reply that was cut right after a call's name has no arguments yet, which isn't the same as none.
        cut = call is self._call and not text.strip() and self.finish_reason == "length"
        arguments = None if cut else parse_arguments(text)
        return ToolCall(
            tool_call_id=call.id,
            name=clean_text(call.name),
            input=arguments or {},
            malformed_input=text if arguments is None else None,
            provider_data=self.with_origin(call.native)
            if call.native or not is_portable_id(call.id)
            else None,
        )

    def with_origin(self, native: dict[str, Json]) -> dict[str, Json]:
        """A provider's own data, fit to store and marked with where it may go back to."""
        return {**plain(native), "origin": self._origin}

    def _flush(self) -> None:
        """Give up on the other half of a surrogate pair."""
        if self._half:
            self._half = ""
            self.delta("text" if self.open.kind == "text" else "reasoning", "\ufffd")


def too_large() -> ModelError:
    """The error for a reply past `MAX_REPLY_CHARS`."""
    return ModelError(f"The reply is over {MAX_REPLY_CHARS:,} characters long.", code="model_reply_too_large")


def _unfinished(reason: str) -> ModelError:
    return ModelError(f"The provider ended its reply with {reason!r}.", code="model_stream_cut")


def _is_closed(call: Draft) -> bool:
    return bool(call.pieces) and call.pieces[-1].rstrip().endswith("}")


def _new_id() -> str:
    # Nine letters or digits are the one form that every provider takes, Mistral included.
    return "".join([secrets.choice(string.ascii_letters + string.digits) for _ in range(9)])
