"""The tool that drives a browser."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from secrets import token_hex
from typing import TYPE_CHECKING, NoReturn, Self

from agentdock import (
    ApprovalRequest,
    ImagePart,
    InvalidArgumentError,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    define_tool,
)
from agentdock_contracts import Duration

from .actions import NEEDS, Step, act, look
from .chromium import Chromium
from .paths import StrPath, Workspace, check_lists, check_positive
from .proxy import origin_of
from .shell import Session, session_of

if TYPE_CHECKING:
    from .tabs import Tabs

_MAX_HOPS = 20
_DESCRIPTION = (
    "Use a web browser. open a url, then snapshot to see the page's elements. The user approves each new "
    "origin. If a page lacks scripts or data from a blocked origin, ask for that one with allow."
)


@dataclass(kw_only=True)
class _Visitor:
    """What one session has of the browser."""

    approved: set[str]
    refused: set[str] = field(default_factory=set)
    tabs: "Tabs | None" = None
    acted: set[str] = field(default_factory=set)
    """The calls that have done their action, and wait to hear whether it may lead where it does."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Browser:
    """`browser`, in `tools`. Each session has its own pages, cookies and approved origins.

    Args:
        executable: Chromium's path or name. By default it is looked for on PATH.
        allowed_origins: Those that need no approval, such as `http://localhost:3000`.
        timeout: For loading a page, or for an element to appear.
        chromium_sandbox: Turn it off only where Chromium can't start with it, as in some containers.
    """

    def __init__(
        self,
        workspace: Workspace,
        *,
        executable: StrPath | None = None,
        allowed_origins: Iterable[str] = (),
        timeout: Duration = 30,
        chromium_sandbox: bool = True,
    ) -> None:
        self._timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        check_positive(timeout=self._timeout)
        check_lists(allowed_origins=allowed_origins)
        self._allowed = {_checked_origin(url) for url in allowed_origins}
        program = None if executable is None else os.path.expanduser(executable)
        self._chromium = Chromium(workspace, program, sandbox=chromium_sandbox)
        self._visitors = defaultdict[Session, _Visitor](lambda: _Visitor(approved=set(self._allowed)))
        self._closed = False
        self.tools: list[Tool] = [
            define_tool(name="browser", description=_DESCRIPTION, input=Step, run=self._run)
        ]

    async def close(self) -> None:
        """Close every page, and Chromium."""
        self._closed = True
        visitors = list(self._visitors.values())
        self._visitors.clear()
        await asyncio.gather(*(visitor.tabs.close() for visitor in visitors if visitor.tabs))
        await self._chromium.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, step: Step, ctx: ToolContext) -> str | ImagePart:
        if missing := [name for name in NEEDS.get(step.action, ()) if getattr(step, name) is None]:
            raise ToolError(f"{step.action} needs {' and '.join(missing)}.")
        visitor = self._visitors[session_of(ctx)]
        async with visitor.turn:
            await asyncio.to_thread(self._chromium.find)
            from playwright.async_api import Error

            try:
                # Playwright's own timeouts don't cover every call to a page whose script never yields.
                async with asyncio.timeout(3 * self._timeout + 30):
                    return await self._take(step, visitor, ctx)
            except TimeoutError:
                raise ToolError("The page doesn't respond. Use close.", outcome_unknown=True) from None
            except Error as error:
                cause = visitor.tabs.proxy.last_failure if visitor.tabs and "net::" in error.message else ""
                message = cause or error.message[:1000]
                raise ToolError(message, outcome_unknown=step.action in ("click", "press")) from None

    async def _take(self, step: Step, visitor: _Visitor, ctx: ToolContext) -> str | ImagePart:
        if step.action == "close":
            return await _close(visitor)
        refusals = _record(visitor, ctx)
        if step.action in ("open", "allow"):
            await self._admit(str(step.url), visitor, ctx, refusals)
        if (tabs := visitor.tabs) is None or not (tabs.pages or step.action in ("open", "allow")):
            raise ToolError("No page is open. Use open first.")
        if step.action in ("snapshot", "get_text", "screenshot"):
            await _follow(tabs, visitor, ctx)
            seen = await look(tabs.pages[-1], step)
            return seen if isinstance(seen, ImagePart) else f"{await _whereabouts(tabs, visitor)}\n{seen}"
        if not (ctx.decisions and ctx.idempotency_key in visitor.acted):
            await act(tabs, step)
            await tabs.settle()
        visitor.acted.add(ctx.idempotency_key)
        await _follow(tabs, visitor, ctx)
        visitor.acted.discard(ctx.idempotency_key)
        return "\n".join([*refusals.values(), await _whereabouts(tabs, visitor)])

    async def _admit(self, url: str, visitor: _Visitor, ctx: ToolContext, refusals: dict[str, str]) -> None:
        from .tabs import Tabs

        if not url.lower().startswith(("http://", "https://")) or (origin := origin_of(url)) is None:
            raise ToolError("The url must be a valid one that starts with http:// or https://.")
        if origin in refusals:
            raise ToolError(refusals[origin])
        if origin not in visitor.approved:
            _ask(ctx, {origin: url})
        if self._closed:
            raise ToolError("The browser is closed.")
        if visitor.tabs is None or not visitor.tabs.pages:
            await _close(visitor)
            chromium = await self._chromium.running()
            visitor.tabs = await Tabs.open(chromium, visitor.approved, self._allowed, self._timeout)


def _checked_origin(url: str) -> str:
    origin = origin_of(url)
    if origin is None or url.removesuffix("/").count("/") != 2:
        raise InvalidArgumentError(f"{url!r} is not an origin, such as 'https://example.com'.")
    return origin


def _ask(ctx: ToolContext, urls: dict[str, str]) -> NoReturn:
    # The id holds the origin, so that a decision means the same to whichever process gets it.
    ctx.suspend(
        *(
            ApprovalRequest(
                approval_id=f"apr_{token_hex(12)}_{origin.encode().hex()}",
                tool_call=ToolCall(
                    tool_call_id=ctx.tool_call_id, name="browser", input={"origin": origin, "url": url[:2000]}
                ),
            )
            for origin, url in urls.items()
        )
    )


def _record(visitor: _Visitor, ctx: ToolContext) -> dict[str, str]:
    """Take in the answers, and give what to tell the model of each origin that was refused."""
    refusals = {}
    for decision in ctx.decisions:
        origin = bytes.fromhex(decision.approval_id.rpartition("_")[2]).decode()
        # A reviewer who edits the origin hasn't approved this one.
        if decision.approved and (decision.input is None or decision.input.get("origin") == origin):
            visitor.approved.add(origin)
        else:
            visitor.refused.add(origin)
            refusals[origin] = f"{origin} was not approved. {decision.reason or ''}".strip()
    return refusals


async def _follow(tabs: "Tabs", visitor: _Visitor, ctx: ToolContext) -> None:
    """Ask about each navigation that the proxy has refused, and finish or undo it."""
    for _ in range(_MAX_HOPS):
        if not (detours := await tabs.failed_detours()):
            return
        decided = visitor.approved | visitor.refused
        if unasked := {each.origin: each.request.url for each in detours if each.origin not in decided}:
            _ask(ctx, unasked)
        del tabs.detours[: len(detours)]
        for detour in detours:
            await (tabs.retry if detour.origin in visitor.approved else tabs.undo)(detour)
        await tabs.settle()


async def _close(visitor: _Visitor) -> str:
    if visitor.tabs and len(visitor.tabs.pages) > 1:
        await visitor.tabs.pages[-1].close()
        return f"Closed the popup.\n{await _whereabouts(visitor.tabs, visitor)}"
    if tabs := visitor.tabs:
        visitor.tabs = None
        await tabs.close()
    return "Closed."


async def _whereabouts(tabs: "Tabs", visitor: _Visitor) -> str:
    lines = ["No page is open."]
    if pages := tabs.pages:
        lines = [f"Page: {pages[-1].url[:2000]}", f"Title: {(await pages[-1].title())[:300]}"]
    if len(pages) > 1:
        lines.append("[This is a popup. close returns to the page before it.]")
    if blocked := sorted(tabs.blocked - visitor.approved):
        lines.append(f"[Requests to these origins were blocked: {', '.join(blocked)}.]")
    tabs.blocked.clear()
    return "\n".join(lines)
