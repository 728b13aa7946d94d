"""Finding and starting Chromium."""

import asyncio
import os
from typing import TYPE_CHECKING

from agentdock import ToolError

from .paths import Workspace

if TYPE_CHECKING:
    from playwright.async_api import Browser, Playwright

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_ENVIRONMENT = ("HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "XDG_RUNTIME_DIR")
_OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-auto-reload",
    # These close the ways round a proxy: UDP, and looking a name up.
    "--disable-quic",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_NO_PLAYWRIGHT = (
    "The browser needs Playwright. Install agentdock-toolkit with its `browser` extra, or "
    "`pip install playwright`."
)
_NO_CHROMIUM = (
    "The browser needs Chromium, and {problem}. Install it with `apt install chromium`, or set the "
    "browser's `executable`."
)


class Chromium:
    """Started on first use, and again if it has crashed. Playwright ends it if this process dies."""

    def __init__(self, workspace: Workspace, executable: str | None, *, sandbox: bool) -> None:
        self._workspace = workspace
        self._executable = executable
        self._sandbox = sandbox
        self._playwright: Playwright | None = None
        self._starting: asyncio.Task[Browser] | None = None

    def find(self) -> str:
        """The program. This blocks, and raises `ToolError` if it or Playwright is missing."""
        try:
            import playwright.async_api  # noqa: F401
        except ImportError:
            raise ToolError(_NO_PLAYWRIGHT) from None
        given = self._executable
        if given and os.sep in given and os.access(given, os.X_OK):
            return given
        names = _PROGRAMS if given is None else [given]
        if program := next(filter(None, map(self._workspace.find_program, names)), None):
            return program
        raise ToolError(_NO_CHROMIUM.format(problem=f"{given} is no program" if given else "none is on PATH"))

    async def running(self) -> "Browser":
        task = self._starting
        if task is None or (task.done() and (task.exception() or not task.result().is_connected())):
            task = self._starting = asyncio.create_task(self._start())
        # A call that is stopped must not leave a browser half started, which nothing would close.
        return await asyncio.shield(task)

    async def close(self) -> None:
        task, self._starting = self._starting, None
        if task:
            await asyncio.wait([task])
            if not task.exception():
                await task.result().close()
        playwright, self._playwright = self._playwright, None
        if playwright:
            await playwright.stop()

    async def _start(self) -> "Browser":
        from playwright.async_api import Error, async_playwright

        program = await asyncio.to_thread(self.find)
        # The program is often a shell script, which looks up other programs.
        path = await asyncio.to_thread(self._workspace.search_path)
        self._playwright = self._playwright or await async_playwright().start()
        try:
            return await self._playwright.chromium.launch(
                executable_path=program,
                args=_OFFLINE,
                env={"PATH": path, **{name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}},
                # Chromium refuses to sandbox itself as root.
                chromium_sandbox=self._sandbox and os.geteuid() != 0,
                # Ctrl-C at a terminal is the application's to handle.
                handle_sigint=False,
            )
        except Error as error:
            raise ToolError(f"Chromium didn't start. {error.message[:1000]}") from None
