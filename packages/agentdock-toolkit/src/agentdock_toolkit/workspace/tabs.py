"""One session's pages, and what the proxy has kept them from."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from playwright.async_api import Browser, BrowserContext, Error, Frame, Page, Request, WebSocket

from .proxy import Proxy, origin_of

MAX_PAGES = 10
MAX_BLOCKED = 20
_QUIET = 0.15
"""Seconds without a request, after which an action's effects are taken to have shown."""
_MAX_SETTLING = 2.0
_POLL = 0.05
_MAX_POLLS = 100


@dataclass(frozen=True, kw_only=True)
class Detour:
    """A navigation that the proxy refused."""

    origin: str
    request: Request


class Tabs:
    def __init__(self, context: BrowserContext, proxy: Proxy, approved: set[str]) -> None:
        self.proxy = proxy
        self.detours: list[Detour] = []
        self.blocked: set[str] = set()
        """The origins of every refused request, since the model was last told."""
        self._context = context
        self._approved = approved
        self._last_request = 0.0
        self._navigations: set[Request] = set()
        context.on("page", self._on_page)
        context.on("request", self._on_request)
        context.on("requestfinished", self._on_answer)
        context.on("requestfailed", self._on_answer)

    @classmethod
    async def open(cls, browser: Browser, approved: set[str], configured: set[str], timeout: float) -> Self:
        proxy = Proxy(approved, configured)
        try:
            context = await browser.new_context(
                # By default Chromium goes to this machine directly.
                proxy={"server": await proxy.open(), "bypass": "<-loopback>"},
                accept_downloads=False,
                service_workers="block",
            )
        except BaseException:
            await proxy.close()
            raise
        context.set_default_timeout(timeout * 1000)
        return cls(context, proxy, approved)

    async def close(self) -> None:
        await self.proxy.close()
        with suppress(Error):
            await self._context.close()

    @property
    def pages(self) -> list[Page]:
        """The last one is current, so a popup takes over until it is closed."""
        return self._context.pages

    async def go_to(self, url: str) -> None:
        page = self.pages[-1] if self.pages else await self._context.new_page()
        self.detours.clear()
        await self._load(page.main_frame, url)

    async def settle(self) -> None:
        """Give the page a moment to start, and to finish, what an action has set off."""
        clock = asyncio.get_running_loop().time
        began = self._last_request = clock()
        while clock() - began < _MAX_SETTLING:
            await asyncio.sleep(_POLL)
            if not self._navigations and clock() - self._last_request > _QUIET:
                break

    async def failed_detours(self) -> list[Detour]:
        """The detours, once they have failed. One that was still on its way when approved would go twice."""
        for detour in (detours := list(self.detours)):
            with suppress(Error, TimeoutError):
                await asyncio.wait_for(detour.request.response(), _MAX_POLLS * _POLL)
        return detours

    async def retry(self, detour: Detour) -> None:
        """Send a refused navigation again, without repeating the action that led to it."""
        if (frame := await self._frame_of(detour)) is None:
            return
        if detour.request.method != "GET" and frame.parent_frame is None:
            await self._load(frame, None)
        elif detour.request.method == "GET":
            await self._load(frame, detour.request.url)

    async def undo(self, detour: Detour) -> None:
        """Leave the error page that a refused navigation has left."""
        frame = await self._frame_of(detour)
        if frame and frame.parent_frame is None and frame.url.startswith("chrome-error:"):
            with suppress(Error):
                await frame.page.go_back(wait_until="domcontentloaded")
            if len(self.pages) > 1 and origin_of(frame.url) is None:
                await frame.page.close()

    async def reload(self) -> None:
        if self.pages and origin_of(self.pages[-1].url):
            await self._load(self.pages[-1].main_frame, self.pages[-1].url)

    async def _load(self, frame: Frame, url: str | None) -> None:
        before, self.proxy.last_failure = len(self.detours), ""
        try:
            if url is None:
                await frame.page.reload(wait_until="domcontentloaded")
            else:
                await frame.goto(url, wait_until="domcontentloaded")
        except Error:
            # The error page is still on its way, and would interrupt the next navigation.
            await self.settle()
            if len(self.detours) == before:
                raise

    async def _frame_of(self, detour: Detour) -> Frame | None:
        """The frame, once it shows the error page, which would interrupt another navigation."""
        frame = None
        for _ in range(_MAX_POLLS):
            with suppress(Error):  # A popup's first request is older than its page.
                frame = detour.request.frame
            if frame and (frame.is_detached() or frame.url.startswith("chrome-error:")):
                break
            await asyncio.sleep(_POLL)
        return None if frame is None or frame.is_detached() else frame

    async def _on_page(self, page: Page) -> None:
        page.on("websocket", self._on_socket)
        if len(self.pages) > MAX_PAGES:
            with suppress(Error):
                await page.close()

    def _on_socket(self, socket: WebSocket) -> None:
        self._refused(socket.url)

    def _on_request(self, request: Request) -> None:
        self._last_request = asyncio.get_running_loop().time()
        origin = self._refused(request.url)
        if request.is_navigation_request():
            self._navigations.add(request)
            if origin and len(self.detours) < MAX_BLOCKED:
                self.detours.append(Detour(origin=origin, request=request))

    def _on_answer(self, request: Request) -> None:
        self._last_request = asyncio.get_running_loop().time()
        self._navigations.discard(request)

    def _refused(self, url: str) -> str | None:
        if (origin := origin_of(url)) is None or origin in self._approved:
            return None
        if len(self.blocked) < MAX_BLOCKED:
            self.blocked.add(origin)
        return origin
