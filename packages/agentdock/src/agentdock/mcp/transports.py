"""The HTTP transport, and the checks on what either transport is given."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from agentdock_contracts import InvalidArgumentError

from ..values import MAX_VALUE_BYTES
from .errors import StatusError


def checked_environment(given: Mapping[str, str]) -> dict[str, str]:
    return _checked(given, r"[^\0]*", "The environment variable {!r} must be text with no NUL.")


def checked_headers(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"Headers are a mapping of names to text, not a {type(given).__name__}.")
    complaint = "The header {!r} must be printable ASCII text, with no space or line break at its ends."
    return _checked(given, r"(?! )[ -~]*(?<! )", complaint)


def _checked(given: Mapping[str, str], legal: str, complaint: str) -> dict[str, str]:
    """Checked here because the libraries' errors would quote the value, which may be a key."""
    for name, value in given.items():
        if not (isinstance(value, str) and re.fullmatch(legal, value)):
            raise InvalidArgumentError(complaint.format(name))
    return dict(given)


@asynccontextmanager
async def over_http(url: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    async with (
        httpx2.AsyncClient(
            headers=headers,
            timeout=None,  # The tool's timeout applies.
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [_raise_if_turned_away]},
        ) as http,
        streamable_http_client(
            url, http_client=http, max_sse_event_size=MAX_VALUE_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


async def _raise_if_turned_away(response: httpx2.Response) -> None:
    if response.status_code in (401, 403, 429):
        raise StatusError(f"HTTP status {response.status_code}", request=response.request)
