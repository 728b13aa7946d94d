"""Headless Chromium that can reach nothing but loopback."""

import os
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE = 60_000
"""Milliseconds to wait for a page, which only a failing test uses up."""


@asynccontextmanager
async def chromium():
    program = shutil.which("chromium") or give_up("Chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=OFFLINE)
        yield browser
        await browser.close()


def give_up(missing, installer="install-browser"):
    end = pytest.fail if os.environ.get("AGENTDOCK_REQUIRE_SERVERS") == "1" else pytest.skip
    end(f"{missing} is missing. `bash .ci/{installer}` installs it.")
