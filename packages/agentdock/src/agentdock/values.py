"""Values on their way in, and what to say of one that is wrong."""

from pydantic import ValidationError
from pydantic_core import to_json

from agentdock_contracts import (
    AudioPart,
    FilePart,
    ImagePart,
    InvalidValueError,
    Json,
    VideoPart,
    clean_json,
    clean_text,
)

MAX_VALUE_BYTES = 64 * 1024 * 1024
MEDIA = (ImagePart, AudioPart, VideoPart, FilePart)


def normalize(value: object) -> Json:
    """A copy of `value` that every adapter and provider takes."""
    plain = clean_json(value)
    if (size := len(to_json(plain))) > MAX_VALUE_BYTES:
        raise InvalidValueError(f"it has {size:,} bytes as JSON, and the limit is {MAX_VALUE_BYTES:,}")
    return plain


def as_text(value: Json) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else to_json(value).decode()


def describe(error: ValidationError) -> str:
    """What is wrong with each field, without quoting any value."""
    problems = error.errors(include_url=False, include_input=False)[:10]
    return clean_text("; ".join(at_field(problem["loc"], problem["msg"]) for problem in problems))


def at_field(path: tuple[str | int, ...], problem: str) -> str:
    return f"{'.'.join(map(str, path))}: {problem}" if path else problem
