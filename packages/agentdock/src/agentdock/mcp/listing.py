"""A server's list of tools, read so that a broken one doesn't take the others with it."""

import hashlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import mcp

from agentdock_contracts import InvalidArgumentError, Json

from ..schemas import shape_of

MAX_PAGES = 1000

_AS_SENT = "agentdock/tools"
_FIRST_WITH_HEADERS = "2026-07-28"
"""From this version of the protocol on, a schema can name arguments that also go in HTTP headers."""


@dataclass(frozen=True, kw_only=True)
class ListedTool:
    description: str
    schema: dict[str, Json]
    problem: str | None
    """Why it can't be offered."""


async def set_tools_aside(message: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    """The SDK refuses a whole page for one malformed tool, so it gets only what it needs for headers."""
    result = await call_next(message)
    if message.method != "tools/list" or not isinstance(result.get("tools"), list):
        return result
    named = [each for each in result["tools"] if isinstance(each, dict) and isinstance(each.get("name"), str)]
    needed = [
        {"name": each["name"], "inputSchema": tool.schema}
        for each in named
        if message.context.protocol_version >= _FIRST_WITH_HEADERS and not (tool := _read(each)).problem
    ]
    return {**result, "tools": needed, "_meta": {_AS_SENT: named}}


async def list_tools(client: mcp.Client) -> dict[str, ListedTool]:
    """By the server's name for each, in the server's order."""
    listed: dict[str, ListedTool] = {}
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        listed |= {each["name"]: _read(each) for each in (page.meta or {})[_AS_SENT]}
        if not (cursor := page.next_cursor):
            return listed
    raise mcp.MCPError(mcp.types.INTERNAL_ERROR, f"it has more than {MAX_PAGES:,} pages of them")


def legal_name(name: str) -> str:
    """A digest keeps a changed name apart from every other, and the same in every process."""
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if legal == name and 0 < len(name) <= 64:
        return name
    return f"{legal[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _read(sent: dict[str, Json]) -> ListedTool:
    texts = [sent.get("description"), sent.get("title")]
    description = next((text for text in texts if text and isinstance(text, str)), "")
    given = sent.get("inputSchema")
    # Arguments are always an object, and servers often don't say so.
    schema = {"type": "object", **given} if isinstance(given, dict) else {}
    return ListedTool(description=description, schema=schema, problem=_problem(schema))


def _problem(schema: dict[str, Json]) -> str | None:
    if schema.get("type") != "object":
        return "Its input schema is missing, or doesn't describe an object."
    try:
        shape_of(schema, subject="Its input schema")
    except InvalidArgumentError as error:
        return str(error)
    return None
