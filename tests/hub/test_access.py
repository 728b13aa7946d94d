"""Keys, reviewers, and what keeps projects and other sites out."""

import asyncio

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from agentdock_hub import HubError, Reviewer
from support.hub import PASSWORD, cheap_passwords

SPENT = {"type": "cost_recorded", "model": "m", "inputTokens": 1, "outputTokens": 1}


@pytest.fixture(autouse=True)
def _quick_hashes():
    with cheap_passwords():
        yield


async def sign_in(site, name="reviewer", password=PASSWORD):
    http = site.http(**{"x-agentdock-hub": "1"})
    return http, await http.post("/sign-in", json={"name": name, "password": password})


async def status_of(http):
    return (await http.get("/review/overview")).status_code


async def test_keys_and_accounts_work_on_every_hub_until_removed_and_no_secret_is_stored(database, start):
    one, other = [await start(database.open(), reviewer_for=None) for _ in range(2)]
    key = await one.hub.keys.create("shop")
    await one.hub.reviewers.add("reviewer", PASSWORD, projects=["shop"])
    client, (browser, reply) = other.http(authorization=f"Bearer {key}"), await sign_in(other, "Reviewer")
    assert (await client.post("/stops", json={"sessionIds": []})).status_code == 200
    assert (await browser.get("/review/overview")).json()["reviewer"] == "reviewer"
    stored = await asyncio.to_thread(database.dump)
    assert b"reviewer" in stored
    for secret in (key[-48:], PASSWORD, reply.cookies["agentdock_hub"]):
        assert secret.encode() not in stored

    await one.hub.keys.revoke((await one.hub.keys.list())[0].id)
    await one.hub.reviewers.remove("reviewer")
    assert (await client.post("/stops", json={"sessionIds": []})).json()["code"] == "invalid_key"
    assert await status_of(browser) == 401


async def test_a_sign_in_ends_with_sign_out_a_new_password_or_a_new_account_of_that_name(start):
    site = await start(reviewer_for=None)
    reviewers = site.hub.reviewers
    await reviewers.add("reviewer", PASSWORD, projects=["*"])
    (first, reply), (second, _) = await sign_in(site), await sign_in(site)
    assert all(part in reply.headers["set-cookie"] for part in ("HttpOnly", "SameSite=strict"))
    await first.post("/sign-out")
    copied = site.http(cookie=f"agentdock_hub={reply.cookies['agentdock_hub']}")
    assert (await status_of(copied), await status_of(second)) == (401, 200)

    await reviewers.update("reviewer", password=PASSWORD)
    assert await status_of(second) == 401
    third, _ = await sign_in(site)
    await reviewers.remove("reviewer")
    await reviewers.add("reviewer", PASSWORD, projects=["*"])
    assert await status_of(third) == 401


async def test_failed_sign_ins_are_limited_across_hubs(sqlite, start):
    sites = [await start(sqlite.open(), reviewer_for=None) for _ in range(2)]
    for name in ("reviewer", "other"):
        await sites[0].hub.reviewers.add(name, PASSWORD, projects=["*"])
    assert [(await sign_in(sites[0]))[1].status_code for _ in range(11)] == [204] * 11
    tries = await asyncio.gather(*[sign_in(site, password="wrong") for site in sites * 7])
    assert sorted(reply.status_code for _, reply in tries) == [401] * 10 + [429] * 4
    assert (await sign_in(sites[1]))[1].status_code == 429
    assert (await sign_in(sites[1], "other"))[1].status_code == 204
    assert (await sign_in(sites[1], "nobody"))[1].json()["code"] == "wrong_password"


async def test_the_set_up_link_makes_one_account(start):
    site = await start(reviewer_for=None)
    token, unused = await site.hub.reviewers.set_up_token(), await site.hub.reviewers.set_up_token()
    http = site.http(**{"x-agentdock-hub": "1"})

    async def set_up(token, name="reviewer", password=PASSWORD):
        return (
            await http.post("/set-up", json={"token": token, "name": name, "password": password})
        ).status_code

    assert [await set_up("wrong"), await set_up(token, password="short"), await set_up(token)] == [
        403,
        422,
        204,
    ]
    assert await status_of(http) == 200
    assert [await set_up(token, "second"), await set_up(unused, "second")] == [403, 403]
    assert await site.hub.reviewers.list() == [Reviewer(name="reviewer", projects=["*"])]
    assert await site.hub.reviewers.set_up_token() is None


@pytest.mark.parametrize("reviewer_for", [None, lambda request: Reviewer(name="anyone", projects=["*"])])
async def test_each_route_takes_a_key_or_a_reviewer_but_never_both(start, reviewer_for):
    site = await start(reviewer_for=reviewer_for)
    await site.hub.reviewers.add("reviewer", PASSWORD, projects=["*"])
    agent, (browser, _) = (await site.client()).http, await sign_in(site)
    agent.headers["x-agentdock-hub"] = "1"
    assert await status_of(browser) == 200
    paths = (await site.http().get("/openapi.json")).json()["paths"]
    routes = [
        (method, path, each["tags"]) for path, methods in paths.items() for method, each in methods.items()
    ]
    assert len(routes) == (15 if reviewer_for else 18)
    for method, path, tags in routes:
        path = path.removeprefix("/api/v1").format(id="c1", ref="0" * 32)
        if tags == ["Reporting"]:
            assert (await browser.request(method, path, json={})).json()["code"] == "invalid_key"
        elif tags != ["Signing in"]:
            assert (await agent.request(method, path, json={})).json()["code"] == "not_a_reviewer"
            if not reviewer_for:
                assert (await site.http(**{"x-agentdock-hub": "1"}).request(method, path)).status_code == 401


async def test_a_request_from_another_site_is_refused(site):
    await (await site.client()).propose()
    reviewer = site.reviewer()
    (change,) = await reviewer.changes()
    path = f"/review/changes/{change['ref']}/decision"
    foreign = [{"sec-fetch-site": "same-site"}, {"origin": "http://elsewhere.test"}, {"origin": "null"}]
    for headers in foreign:
        assert (await reviewer.http.post(path, json={"approved": True}, headers=headers)).status_code == 403
    form = site.http(**{"x-reviewer": reviewer.http.headers["x-reviewer"]})
    assert (await form.post(path, json={"approved": True})).json()["code"] == "cross_site"
    assert await reviewer.changes() == [change]
    assert (await reviewer.http.post(path, json={"approved": True}, headers={"origin": site.url})).is_success


async def test_projects_are_apart_whatever_their_names_and_ids(site):
    owner = await site.client("a")
    await owner.send("b-s1", SPENT)
    await owner.propose(session="b-s1")
    (session,), (change,) = await site.reviewer().sessions(), await site.reviewer().changes()

    for project in ("A", "a-b", "a."):
        client, reviewer = await site.client(project), site.reviewer(projects=[project])
        for id in ("c1", change["ref"]):
            assert (await client.http.get(f"/changes/{id}")).status_code == 404
            assert (await client.http.delete(f"/changes/{id}")).status_code == 404
        for path in ("sessions/{0}", "sessions/{0}/timeline", "changes/{1}"):
            reply = await reviewer.http.get("/review/" + path.format(session["ref"], change["ref"]))
            assert reply.status_code == 404
        assert [(await each).status_code for each in (reviewer.stop(session), reviewer.decide(change))] == [
            404
        ] * 2
        for asked in ("", "a", "*"):
            lists = (reviewer.sessions, reviewer.changes, reviewer.usage)
            assert [await each(project=asked) for each in lists] == [[], [], {}]
        assert [each["name"] for each in await reviewer.get("projects")] == [project]
        await client.propose(session="b-s1")
        await reviewer.stop(await reviewer.sees("waiting"))

    assert (await owner.change())["status"] == "pending"
    assert (await owner.post("/stops", {"sessionIds": ["b-s1"]})).json() == {"stopped": []}
    for name in ("*", "a:b", "a/b", "", "a\n"):
        with pytest.raises(HubError, match="can't name a project"):
            await site.hub.keys.create(name)
    with pytest.raises(HubError, match="as a list"):
        Reviewer(name="reviewer", projects="shop")


async def test_a_timeline_ends_when_its_reviewer_loses_the_project(start, tune):
    tune("routes.sessions._RECHECK_SECONDS", -1)
    projects = ["shop"]
    site = await start(reviewer_for=lambda request: Reviewer(name="reviewer", projects=projects))
    client, reviewer = await site.client(), site.reviewer()
    await client.send("s1", SPENT)
    batches = reviewer.follow(await reviewer.sees("running"))
    while await anext(batches):
        pass
    projects.clear()
    await client.send("s1", SPENT, first=2)
    assert [batch async for batch in batches] == []


async def test_a_mounted_hub_keeps_its_cookie_to_its_prefix_and_loads_nothing_from_elsewhere(start):
    def host(hub):
        return Starlette(routes=[Mount("/tools/hub", hub)])

    site = await start(host=host, prefix="/tools/hub", reviewer_for=None)
    await site.hub.reviewers.add("reviewer", PASSWORD, projects=["*"])
    http, reply = await sign_in(site)
    assert "Path=/tools/hub/api/v1" in reply.headers["set-cookie"]
    assert await status_of(http) == 200
    page = await http.get(site.url, follow_redirects=True)
    assert (page.status_code, "//" in page.text) == (200, False)
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert (await http.get("/openapi.json")).json()["servers"] == [{"url": "/tools/hub"}]
    assert (await http.get("/nothing")).json()["code"] == "not_found"
