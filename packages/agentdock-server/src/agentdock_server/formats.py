"""The version of what the server stores.

Format 1 has no `format` field. Format 2 gives threads, assistants and crons an owner.
"""

from pydantic_core import from_json

from agentdock_checkpoint import Document

from .errors import ApiError

FORMAT = 2

_FIELD = b'{"format":%d,'
_CURRENT = _FIELD % FORMAT


class NewerFormatError(ApiError):
    """A later version of the server wrote the record."""


def with_format(body: bytes, version: int = FORMAT) -> bytes:
    """The JSON object, which has other fields, with its format as the first."""
    return _FIELD % version + body[1:]


def format_of(document: Document) -> int:
    """The format of a stored record. Raises for a newer one, which this version could misread."""
    if document.body.startswith(_CURRENT):
        return FORMAT
    version: int = from_json(document.body).get("format", 1)
    if version > FORMAT:
        raise NewerFormatError(
            500,
            f"A record in {document.collection} is stored in format {version}, and this version of "
            f"agentdock-server reads up to format {FORMAT}. Upgrade it. The record was not changed.",
        )
    return version
