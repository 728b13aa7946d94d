"""Both `useStream` hooks, unmodified, in headless Chromium, on a page of another origin than the server."""

from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from support.browser import PATIENCE, chromium, give_up
from support.launching import TOOLS
from support.serving import serving, until

SITE = TOOLS / "browser/site"

pytestmark = pytest.mark.timeout(400)
both_hooks = pytest.mark.parametrize("hook", ["classic", "newer"])


class Chat:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.approve = page.get_by_role("button", name="Approve pay")

    @property
    def thread_id(self):
        return parse_qs(urlsplit(self.page.url).query)["thread"][0]

    async def send(self, text):
        await self.page.get_by_role("textbox").fill(text)
        await self.page.keyboard.press("Enter")

    async def shows(self, status, *lines):
        await expect(self.page.get_by_role("listitem")).to_have_text(list(lines), timeout=PATIENCE)
        await expect(self.page.get_by_role("status")).to_have_text(status, timeout=PATIENCE)


@pytest.fixture
async def open_chat(sqlite, launch, hook):
    if not (SITE / "index.html").exists():
        give_up("The page")

    async def open_chat(graph):
        await page.goto(f"{origin}/?{urlencode({'hook': hook, 'server': server.url, 'graph': graph})}")
        return Chat(page, server)

    server = await launch("start", AGENTDOCK_DATABASE_URL=sqlite.url)
    site = Starlette(routes=[Mount("/", StaticFiles(directory=SITE, html=True))])
    async with serving(site) as origin, chromium() as browser:
        page, faults = await browser.new_page(), []
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("response", lambda reply: reply.status >= 400 and faults.append((reply.status, reply.url)))
        yield open_chat
    assert faults == []


@both_hooks
async def test_a_graph_streams_pauses_and_resumes_across_reloads(open_chat, gates):
    chat, lines = await open_chat("chat"), ["human: Refund me.", "ai: Let me refund that."]
    await chat.send("Refund me.")
    await chat.shows("busy", lines[0], "ai: Let me refund")
    await chat.page.reload()
    await chat.shows("busy", lines[0], "ai: Let me refund")
    gates.open("that.")
    await chat.shows("idle", *lines)
    await chat.approve.wait_for()

    await chat.page.reload()
    await chat.shows("idle", *lines)
    await chat.approve.click()
    await gates.reached("A17")
    gates.open("A17")
    await chat.shows("idle", *lines, "ai: Done: approve")
    await expect(chat.approve).to_be_hidden(timeout=PATIENCE)


@pytest.mark.parametrize("hook", ["classic"])
async def test_an_agent_is_edited_regenerated_and_continued_on_another_branch(open_chat, gates):
    def turn(order):
        gates.open(order)
        return [f"human: notify {order}", "ai: Let me refund that.", "tool: told", "ai: Done: told"]

    chat, first, edited, later = await open_chat("agent"), turn("A1"), turn("B2"), turn("C3")

    def button(name):
        return chat.page.get_by_role("button", name=name)

    await chat.send("notify A1")
    await chat.shows("idle", *first)
    await chat.page.get_by_role("textbox").fill("notify B2")
    await button("Edit").click()
    await chat.shows("idle", *edited)
    await button("Branch 1").click()
    await chat.shows("idle", *first)
    await button("Regenerate").click()
    await button("Branch 3").wait_for()
    await chat.shows("idle", *first)
    assert len(gates.entries("A1")) == 1

    await button("Branch 2").click()
    await chat.shows("idle", *edited)
    await chat.send("notify C3")
    await chat.shows("idle", *edited, *later)


@both_hooks
async def test_an_agent_is_approved_rejoined_and_stopped(open_chat, gates):
    chat, lines = await open_chat("agent"), ["human: pay A17", "ai: Let me refund that."]
    await chat.send("pay A17")
    await chat.approve.wait_for()
    await chat.shows("idle", *lines)
    await chat.page.reload()
    await chat.approve.click()
    await gates.reached("A17")
    await chat.shows("busy", *lines)

    await chat.page.reload()
    await chat.shows("busy", *lines)
    gates.open("A17")
    lines += ["tool: paid", "ai: Done: paid"]
    await chat.shows("idle", *lines)
    await expect(chat.approve).to_be_hidden(timeout=PATIENCE)
    assert len(gates.entries("A17")) == 1

    await chat.send("notify B2")
    await gates.reached("B2")
    await chat.shows("busy", *lines, "human: notify B2", "ai: Let me refund that.")
    await chat.page.get_by_role("button", name="Stop").click()

    async def stopped():
        return (await chat.server.client.threads.get_state(chat.thread_id))["metadata"][
            "status"
        ] == "cancelled"

    await until(stopped)
