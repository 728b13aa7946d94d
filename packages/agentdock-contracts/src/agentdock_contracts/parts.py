"""The parts that a message is made of."""

from base64 import b64encode
from collections.abc import Iterable
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, field_validator, model_validator

from .base import Contract, Json

ToolErrorCode: TypeAlias = Literal[
    "tool_input_invalid",
    "tool_unknown",
    "tool_execution_failed",
    "tool_timeout",
    "tool_output_invalid",
    "tool_rejected",
    "tool_cancelled",
    "tool_outcome_unknown",
    "authorization_denied",
    "authorization_failed",
    "authorization_timeout",
]
"""Why a call failed."""

# Few parts have it, and each delta of a stream is a text part, so JSON has no `null` for it.
_RARE = Field(default=None, exclude_if=lambda value: value is None)


class TextPart(Contract):
    """Text for the reader."""

    type: Literal["text"] = "text"
    text: str
    provider_data: dict[str, Json] | None = _RARE
    """Labels and signatures, which go back to the model that wrote the text."""


class ReasoningPart(Contract):
    """What the model thought before it answered."""

    type: Literal["reasoning"] = "reasoning"
    text: str
    provider_data: dict[str, Json] | None = None
    """Signatures and encrypted blocks, which go back to their provider unchanged."""


class Media(Contract):
    """Content given by `url`, or inline as `data` (bytes or base64 text) with its `media_type`."""

    url: str | None = None
    data: str | None = None
    media_type: str | None = None

    @field_validator("data", mode="before")
    @classmethod
    def _encode(cls, data: object) -> object:
        return b64encode(data).decode() if isinstance(data, bytes) else data

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.url is None) == (self.data is None):
            raise ValueError("give either url or data")
        if self.data is not None and not self.media_type:
            raise ValueError("data needs a media_type, such as 'image/png'")
        return self


class ImagePart(Media):
    """An image."""

    type: Literal["image"] = "image"
    provider_data: dict[str, Json] | None = _RARE
    """Set on an image that goes back to the model that made it."""


class AudioPart(Media):
    """A sound recording."""

    type: Literal["audio"] = "audio"


class VideoPart(Media):
    """A video."""

    type: Literal["video"] = "video"


class FilePart(Media):
    """A document, such as a PDF."""

    type: Literal["file"] = "file"
    filename: str | None = None


MediaPart: TypeAlias = Annotated[ImagePart | AudioPart | VideoPart | FilePart, Field(discriminator="type")]
"""An image, a sound, a video or a file."""


class CitationPart(Contract):
    """A source for the text of the same message."""

    type: Literal["citation"] = "citation"
    url: str | None = None
    title: str | None = None
    cited_text: str | None = None
    """The words of the source."""
    start_index: int | None = None
    """With `end_index`, the slice of the message's text that the source supports."""
    end_index: int | None = None
    first_page: int | None = None
    """With `last_page`, the pages of a PDF that are cited, counted from 1."""
    last_page: int | None = None
    source_start_index: int | None = None
    """With `source_end_index`, the slice of a text document that is cited."""
    source_end_index: int | None = None


class ToolCall(Contract):
    """The model's request to run a tool."""

    type: Literal["tool-call"] = "tool-call"
    tool_call_id: str
    name: str
    input: dict[str, Json]
    malformed_input: str | None = None
    """The arguments as they came, if they were no JSON object. Such a call never runs; `input` is empty."""
    provider_data: dict[str, Json] | None = None


class ToolResult(Contract):
    """The answer to a call. If the call failed, `error_code` is set and `output` says why."""

    type: Literal["tool-result"] = "tool-result"
    tool_call_id: str
    name: str
    output: Json = None
    media: list[MediaPart] = Field(default_factory=list)
    error_code: ToolErrorCode | None = None
    in_background: bool = False
    """The call goes on, and `output` only tells the model so. A later run has its real result."""


class CustomPart(Contract):
    """Named JSON that no other kind of part describes."""

    type: Literal["custom"] = "custom"
    name: str
    data: Json = None


Part: TypeAlias = Annotated[
    TextPart
    | ReasoningPart
    | ImagePart
    | AudioPart
    | VideoPart
    | FilePart
    | CitationPart
    | ToolCall
    | ToolResult
    | CustomPart,
    Field(discriminator="type"),
]
"""Any part of a message. Comparing its `type` narrows it for a type checker."""


def text_of(parts: Iterable[Part]) -> str:
    """Join the text parts."""
    return "".join([part.text for part in parts if part.type == "text"])
