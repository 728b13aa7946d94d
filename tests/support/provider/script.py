"""What a test tells the provider to send, and what the protocols share."""

import hashlib
import json
import re
from dataclasses import KW_ONLY, dataclass, field
from uuid import uuid4

HANG, CUT, END = object(), object(), object()
LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


@dataclass
class Think:
    """Reasoning."""

    text: str


@dataclass
class Call:
    """A tool call. Its id is random unless it is given."""

    name: str
    input: dict | str = "{}"
    _: KW_ONLY
    id: str | None = None

    @property
    def arguments(self):
        return self.input if isinstance(self.input, str) else json.dumps(self.input)

    def call_id(self, prefix):
        return f"{prefix}_{uuid4().hex[:24]}" if self.id is None else self.id


@dataclass
class Raw:
    """A dict to send as one chunk, or bytes to send as they are."""

    chunk: dict | bytes


@dataclass
class Fault:
    """An error object inside a stream, after the status 200."""

    message: str


@dataclass
class Pause:
    seconds: float


@dataclass
class HttpError:
    """An error response. `body` replaces the usual error object."""

    status: int
    message: str = "Something went wrong."
    _: KW_ONLY
    headers: dict = field(default_factory=dict)
    body: dict | str | None = None


class Reply:
    """Steps, a finish reason, `usage` as (input, output), a raw dict or `None`, and seconds per chunk."""

    def __init__(self, *steps, finish=None, usage=(10, 5), pace=0):
        self.steps = steps
        self.finish = finish or ("tool_calls" if any(isinstance(step, Call) for step in steps) else "stop")
        self.usage = usage
        self.pace = pace


class Refusal(Exception):
    """A request that a real provider answers with 400."""


def require(condition, message):
    if not condition:
        raise Refusal(message)


def require_arguments(text):
    try:
        require(isinstance(json.loads(text), dict), f"arguments are no object: {text!r}")
    except (TypeError, ValueError):
        raise Refusal(f"arguments aren't JSON: {text!r}") from None


def delta(finish_reason=None, **fields):
    """A Chat Completions chunk with this delta."""
    choice = {"index": 0, "delta": fields, "finish_reason": finish_reason}
    return Raw({"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": "test", "choices": [choice]})


def signature(text):
    """What the provider signs reasoning with, and checks when it comes back."""
    return hashlib.sha256(text.encode()).hexdigest()


def words(text):
    return re.findall(r"\S+\s*|\s+", text)


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def event(chunk):
    """A server-sent event, named if the chunk has a type."""
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    return f"{name}data: {json.dumps(chunk)}\n\n".encode()
