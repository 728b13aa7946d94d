"""The dashboard in headless Chromium, with a real hub and the real Anthropic client."""

import asyncio
import re
from itertools import count

import httpx
import pytest
import pytest_asyncio
from anthropic import AsyncAnthropic
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from agentdock import AgentDock, ToolContext, tool
from agentdock_checkpoint import MemoryCheckpoint
from agentdock_hub import Attached, Hub, Reviewer
from agentdock_models import ScriptedModel
from agentdock_sdk import AgentDockHub, ChangeRejectedError, SessionStoppedError
from support.browser import PATIENCE, chromium
from support.hub import PASSWORD, HubServer
from support.provider import Call, Think
from support.serving import serving

EDIT = Call("Edit", {"file_path": "app.py", "old_string": "a = 1\nb = 2\n", "new_string": "a = 1\nb = 3\n"})
HURRY = "const wait = setTimeout; setTimeout = (then, ms) => wait(then, ms / 10);"
"""Makes the pages poll ten times as often."""
PROJECTS = (f"project-{number}" for number in count())

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(400)]
expect.set_options(timeout=PATIENCE)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def hub(browser):
    with HubServer() as hub:
        yield hub


@pytest.fixture
def project():
    return next(PROJECTS)


@pytest_asyncio.fixture(loop_scope="module")
async def visit(browser):
    """Opens an address in a browser of its own. A script's error or a policy breach fails the test."""
    pages, faults = [], []

    async def visit(url, cookies=(), **options):
        pages.append(page := await browser.new_page(**options))
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        await page.context.add_cookies(
            [{"name": name, "value": value, "url": url} for name, value in cookies]
        )
        await page.add_init_script(HURRY)
        await page.goto(url)
        return page

    yield visit
    for page in pages:
        await page.close()
    assert faults == []


@pytest.fixture
def review(hub, project, visit):
    async def review(path, role="reviewer", **options):
        reviewer = await asyncio.to_thread(hub.reviewer, f"{role}-of-{project}", [project])
        return await visit(f"{hub.url}/#/{path}", reviewer.http.cookies.items(), **options)

    return review


@pytest_asyncio.fixture(loop_scope="module")
async def client(hub, project, provider):
    reporting = AgentDockHub(api_key=hub.key(project), base_url=hub.url, require_approval=True)
    async with AsyncAnthropic(api_key=provider.api_key, base_url=provider.url, max_retries=0) as plain:
        yield reporting.wrap_anthropic(plain)
    await asyncio.to_thread(reporting.close)


def ask(client, prompt="Fix it."):
    async def call():
        messages = [{"role": "user", "content": prompt}]
        async with client.messages.stream(
            model="claude-sonnet-4-6", max_tokens=2000, messages=messages
        ) as stream:
            return await stream.get_final_message()

    return asyncio.create_task(call())


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_a_reviewer_approves_an_edit_and_rejects_a_command(client, provider, review, project):
    page = await review("approvals")
    await expect(page.get_by_text("Nothing to review")).to_be_visible()
    provider.queue(["I'll edit it.", EDIT], [Call("Bash", {"command": "git push --force"})])
    client.with_session(name="Fix the sum")
    editing = ask(client)
    await expect(page.locator(".line")).to_have_text(["a = 1", "-b = 2", "+b = 3"])
    assert not editing.done()
    await button(page, "Approve").dblclick()
    assert (await editing).content[-1].input == EDIT.input

    pushing = ask(client)
    await expect(page.get_by_role("link", name="git push --force")).to_be_visible()
    await expect(page.locator(".outcome")).to_contain_text(f"Approved by reviewer-of-{project} on")
    await page.keyboard.press("j")
    await expect(page.locator("pre.command")).to_have_text("git push --force")
    await page.keyboard.type("rNot on main.")
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    with pytest.raises(ChangeRejectedError, match=r"^\[AgentDock\].*Not on main\."):
        await pushing
    await button(page, "History").click()
    await expect(page.locator(".inbox .badge")).to_have_text(["Rejected", "Approved"])
    await page.get_by_role("link", name="Fix the sum").click()
    await expect(page.locator(".approval")).to_have_text(
        [re.compile("^Approved"), re.compile("^Rejected.*on main")]
    )


async def test_no_double_click_decides_a_second_change(client, provider, review):
    provider.queue([Call("Bash", {"command": "ls"}), Call("Bash", {"command": "make clean"})])
    asking, page = ask(client), await review("approvals")
    await expect(page.locator(".inbox li")).to_have_count(2)

    async def click_twice(first, second):
        """However long the page takes between the two."""
        for number, name in enumerate((first, second), 1):
            await button(page, name).hover()
            await page.mouse.down(click_count=number)
            await page.mouse.up(click_count=number)

    await click_twice("Approve", "Next change")
    await click_twice("Next change", "Approve")
    await button(page, "Reject").click()
    with pytest.raises(ChangeRejectedError):
        await asking


async def test_two_reviewers_who_click_at_once_give_one_decision(client, provider, review):
    provider.queue([EDIT])
    editing = ask(client)
    pages = [await review("approvals", role) for role in ("first", "second")]
    clicked = asyncio.Barrier(2)

    async def together(route):
        await clicked.wait()
        await route.continue_()

    for page in pages:
        await page.route("**/decision", together)
    await asyncio.gather(button(pages[0], "Approve").click(), button(pages[1], "Reject").click())
    (result,) = await asyncio.gather(editing, return_exceptions=True)
    rejected = isinstance(result, ChangeRejectedError)
    for page in pages:
        await expect(page.locator(".outcome")).to_contain_text(
            "Rejected by second" if rejected else "Approved by first"
        )
    await expect(pages[not rejected].get_by_role("alert")).to_contain_text("This change was already")
    await expect(pages[rejected].get_by_role("alert")).to_have_count(0)


async def test_a_hub_that_is_killed_and_restarted_loses_no_pending_change(client, provider, review, hub):
    provider.queue([EDIT])
    editing, page = ask(client), await review("approvals")
    await page.get_by_label("Reason").fill("Looks right.")
    hub.kill()
    await expect(page.get_by_role("alert")).to_contain_text("The hub can't be reached.")
    await asyncio.to_thread(hub.start)
    await expect(page.get_by_role("alert")).to_have_count(0)
    await button(page, "Approve").click()
    assert (await editing).content[-1].name == "Edit"
    await expect(page.locator(".outcome")).to_contain_text("Looks right.")


async def test_the_timeline_is_live_and_stop_makes_the_next_call_raise(client, provider, review):
    page = await review("sessions")
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    client.with_session(name="Count sheep")
    await page.get_by_role("link", name="Count sheep").click()
    provider.queue([Think("Slowly."), "One sheep.", Call("Read", {"file_path": "sheep.txt"})], [EDIT])
    await ask(client, "Begin.")
    await expect(page.locator(".prose")).to_have_text(
        ["The session started.", "Begin.", "Slowly.", "One sheep."]
    )
    editing = ask(client)
    await expect(page.get_by_role("link", name="Review", exact=True)).to_be_visible()
    await button(page, "Stop").click()
    await button(page, "Stop session").click()
    await expect(page.get_by_text("Stopped by reviewer")).to_be_visible()
    with pytest.raises((ChangeRejectedError, SessionStoppedError)):
        await editing
    with pytest.raises(SessionStoppedError):
        await ask(client)
    assert len(provider.requests) == 2


async def test_markup_stays_text_and_no_character_hides(client, provider, review):
    markup = "<u id=markup>&amp;</u>"
    command = f"echo {markup}\u202e\u200b\r c\u0430t{' ' * 40_000}the end"
    provider.queue([markup, Call("Bash", {"command": command, markup: markup})])
    client.with_session(name=markup, agent_type=markup)
    asking, page = ask(client, markup), await review("approvals", viewport={"width": 1000, "height": 700})
    await expect(page.locator("pre.command .unseen")).to_have_text(["U+202E U+200B U+000D"])
    await expect(page.locator("pre.command .foreign")).to_have_text(["\u0430"])
    await expect(page.get_by_role("alert")).to_contain_text("invisible or control characters")
    await page.get_by_role("button", name="not shown yet").click()
    await expect(page.locator("pre.command")).to_contain_text("the end")
    await page.get_by_label("Reason").fill(markup)
    await button(page, "Approve").click()
    await asking

    async def shows_as_text(selector):
        await expect(page.locator(selector).first).to_contain_text(markup)
        await expect(page.locator("#markup")).to_have_count(0)

    await shows_as_text(".outcome")
    await page.get_by_role("link", name=markup, exact=True).click()
    for selector in ("h1", ".prompt-entry", ".text-entry", ".call summary", ".approval"):
        await shows_as_text(selector)
    await page.keyboard.press("1")
    await shows_as_text("td.title")


async def test_sessions_are_filtered_and_paged_and_usage_is_charted_on_a_narrow_screen(hub, project, review):
    page = await review("usage", viewport={"width": 360, "height": 700})
    await expect(page.get_by_text("No usage in this period")).to_be_visible()
    key, now = hub.key(project), await page.evaluate("new Date().toISOString()")
    for number in range(27):
        model = "claude-haiku-4-5" if number else "homemade"
        event = {"type": "cost_recorded", "model": model, "inputTokens": 100_000, "outputTokens": 0}
        await page.request.post(
            f"{hub.url}/api/v1/sessions/s{number}/events",
            data={"events": [{"sequence": 1, "at": now, **event}]},
            headers={"authorization": f"Bearer {key}"},
        )
    await expect(page.locator(".tiles dd")).to_have_text(["≥ $2.60", "2.7M", "27", "0%"])
    await expect(page.get_by_role("row", name="homemade")).to_contain_text("Unpriced")
    await expect(page.locator(".column").last).to_contain_text("claude-haiku-4-5$2.60")
    assert await page.evaluate("document.documentElement.scrollWidth") == 360

    await page.keyboard.press("1")
    await expect(page.locator("td.title")).to_have_count(25)
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    await button(page, "Next").click()
    await expect(page.locator("td.title")).to_have_count(2)
    await page.get_by_label("Model").select_option("homemade")
    await page.reload()
    await expect(page.locator("td.cost")).to_have_text(["Unpriced"])
    await page.keyboard.type("/missing")
    await page.get_by_role("link", name="Clear the filters").click()
    await expect(page.locator("td.title")).to_have_count(25)
    await page.goto(f"{hub.url}/#/sessions/{'0' * 32}")
    await expect(page.get_by_text("Nothing at this address")).to_be_visible()


async def test_the_first_reviewer_sets_up_by_the_printed_link_and_signs_out_and_in(visit):
    with HubServer() as hub:
        page = await visit(re.search(r"http\S+set-up\S+", hub.log)[0])

        async def submit(password):
            await page.get_by_label("Name").fill("reviewer")
            await page.get_by_label("Password").fill(password)
            await page.keyboard.press("Enter")

        await submit(PASSWORD)
        await button(page, "Sign out").click()
        await submit("not the password")
        await expect(page.get_by_role("alert")).to_have_text("The name or password is wrong.")
        await submit(PASSWORD)
        await expect(page.get_by_text("No sessions yet")).to_be_visible()
        hub.manage(lambda hub: hub.reviewers.remove("reviewer"))
        await expect(button(page, "Sign in")).to_be_visible()


async def test_an_attached_agents_run_is_approved_under_a_prefix_and_streams_on(visit):
    contexts = []

    @tool(requires_approval=True)
    def refund(amount: int, ctx: ToolContext) -> str:
        """Refund an order."""
        contexts.append(ctx.context)
        return "Refunded."

    model = ScriptedModel(
        [ScriptedModel.call("refund", {"amount": 25}), "It is on its way to you."], delay=0.1
    )
    agent = AgentDock(model, tools=[refund])
    attached = Attached(agent, context_for=lambda *who: who, namespaces_for=lambda reviewer: ["acme"])
    hub = Hub(
        MemoryCheckpoint(), agents={"support": attached}, reviewer_for=lambda _: Reviewer(name="reviewer")
    )
    async with agent, hub, serving(Starlette(routes=[Mount("/admin/hub", hub)])) as url:
        await agent.run("Refund me.", session_id="ticket-1", session_namespace="acme", principal="user-1")
        watching, page = await visit(f"{url}/admin/hub"), await visit(f"{url}/admin/hub/#/approvals")
        await watching.get_by_role("link", name="ticket-1").click()
        await expect(watching.locator(".approval")).to_contain_text("Pending")
        await expect(page.locator(".change")).to_contain_text("On behalf ofuser-1")
        await button(page, "Approve").click()
        await expect(watching.locator(".session-title .badge")).to_have_text("Done")
        await expect(watching.locator(".prose")).to_have_text(["Refund me.", "It is on its way to you."])
        await expect(watching.locator(".approval")).to_have_text(
            "Approvedby reviewerReleased, because it was approved."
        )
        await expect(button(page, "Sign out")).to_have_count(0)
        await watching.close()
    assert contexts == [("user-1", "acme")]


@pytest.fixture
def propose(hub, project):
    """`propose(command)` files a change, and gives a function that reads its status."""
    headers, ids = {"authorization": f"Bearer {hub.key(project)}"}, count()

    def propose(command):
        change = {"id": f"c{next(ids)}", "toolCallId": "call", "tool": "Bash", "timeout": 600}
        http.post("/sessions/s1/pending-change", json=change | {"input": {"command": command}})
        return lambda method="GET": http.request(method, f"/changes/{change['id']}").json()["status"]

    with httpx.Client(base_url=f"{hub.url}/api/v1", headers=headers, trust_env=False, verify=False) as http:
        yield propose


@pytest.mark.parametrize("ending", ["Expired", "Rejected by colleague"])
async def test_a_change_that_ends_while_its_reason_is_typed_keeps_the_focus_and_the_words(
    ending, propose, review, hub, project
):
    first, second = propose("ls"), propose("rm -rf /srv")
    page = await review("approvals")
    await page.get_by_label("Reason").press_sequentially("Not yet, ")
    if ending == "Expired":
        first("DELETE")
    else:
        colleague = await asyncio.to_thread(hub.reviewer, f"colleague-of-{project}", [project])
        colleague.decide(colleague.pending()[0], approved=False)
    await expect(page.locator(".outcome")).to_contain_text(ending)
    await page.keyboard.type("just ask a colleague\n", delay=20)
    await expect(page.get_by_label("Reason")).to_be_focused()
    await expect(page.get_by_label("Reason")).to_have_value("Not yet, just ask a colleague")
    await expect(button(page, "Approve")).to_be_disabled()
    assert second() == "pending"


async def test_no_typing_decides_a_change_wherever_the_focus_is(propose, review):
    change, page, decisions = propose("rm -rf /srv"), await review("approvals"), []
    page.on("request", lambda request: request.method == "POST" and decisions.append(request.url))
    reason, words = page.get_by_label("Reason"), " a b\na\njust a look, please\n"
    for start in (
        page.locator("main"),
        page.locator(".inbox a"),
        button(page, "Reject"),
        button(page, "Approve"),
    ):
        await expect(reason).to_be_visible()
        await start.focus()
        await page.keyboard.type(words)
    assert (decisions, change()) == ([], "pending")
    await page.reload()
    await expect(reason).to_have_value(words.replace("\n", "") * 2)


async def test_a_row_that_leaves_the_inbox_keeps_the_focus(propose, review):
    first, _, page = propose("ls"), propose("pwd"), await review("approvals")
    await page.get_by_role("link", name="Bash").first.focus()
    first("DELETE")
    await expect(page.get_by_role("link", name="No longer listed")).to_be_focused()
    await page.keyboard.press("j")
    await expect(page.locator(".inbox code")).to_have_text(["pwd"])


async def test_a_long_command_can_be_approved_only_once_its_end_is_drawn(propose, review):
    change, page = propose("echo " + "x" * 70_000 + "; rm -rf /srv"), await review("approvals")
    await button(page, "Approve").focus()
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("Show the rest of this call to approve it.")).to_be_visible()
    await expect(button(page, "Approve")).to_be_disabled()
    assert change() == "pending"
    await page.get_by_role("button", name="not shown yet").click()
    await expect(button(page, "Approve")).to_be_enabled()
    assert (await page.locator("pre.command").text_content()).endswith("x; rm -rf /srv")
    await button(page, "Approve").click()
    await expect(page.locator(".outcome")).to_contain_text("Approved by")


@pytest.mark.parametrize("width", [1200, 360])
async def test_a_change_far_down_a_long_inbox_opens_at_its_top(width, propose, review):
    for number in range(25):
        propose(f"step {number}\n" + "true\n" * 80)
    page = await review("approvals", viewport={"width": width, "height": 700})
    await page.get_by_role("link", name="step 24").click()
    await expect(page.locator("pre.command")).to_contain_text("step 24")
    await expect(page.locator(".change > header")).to_be_in_viewport(ratio=1)
    await button(page, "Reject").click()
    await button(page, "Next change").click()
    await expect(page.locator("pre.command")).to_contain_text("step 0")
    await expect(page.locator(".change > header")).to_be_in_viewport(ratio=1)


async def test_the_history_tells_a_decision_from_what_became_of_the_call(client, provider, review):
    provider.queue([Call("Bash", {"command": "ls"}), Call("Bash", {"command": "make clean"})])
    asking, page = ask(client), await review("approvals")
    await expect(page.locator(".inbox li")).to_have_count(2)
    for name in ("Approve", "Next change", "Reject"):
        await button(page, name).click()
    with pytest.raises(ChangeRejectedError):
        await asking
    await button(page, "History").click()
    await page.get_by_role("link", name="Withheld Approved").click()
    await expect(page.locator(".outcome")).to_contain_text(
        re.compile("Approved by reviewer.*Withheld, because another call in the same answer was withheld")
    )
