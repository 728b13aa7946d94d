"""Real Chromium, against servers on loopback that record every connection."""

import asyncio
import socket
import ssl
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from agentdock_toolkit.workspace import Browser
from support.serving import until


class Site:
    def __init__(self):
        self.pages, self.requests, self.connections = {}, [], 0

    async def answer(self, reader, writer):
        self.connections += 1
        with closing(writer), suppress(EOFError, OSError):
            method, path, _ = (await reader.readuntil(b"\r\n\r\n")).decode().split(" ", 2)
            self.requests.append(f"{method} {path}")
            page = self.pages.get(path, "<title>Plain</title>plain")
            head = f"302 Found\r\nLocation: {page}" if page.startswith("http") else "200 OK"
            head += f"\r\nContent-Type: text/html\r\nContent-Length: {len(page)}\r\nConnection: close"
            writer.write(f"HTTP/1.1 {head}\r\n\r\n{page}".encode())


@pytest.fixture
async def sites():
    sites = Site(), Site()
    servers = [await asyncio.start_server(site.answer, "127.0.0.1", 0) for site in sites]
    for site, server in zip(sites, servers, strict=True):
        site.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield sites
    for server in servers:
        server.close()


@pytest.fixture
def use(sites, drive, workspace, need):
    need("chromium")
    return drive(Browser(workspace, allowed_origins=[sites[0].url]))


async def test_a_page_is_read_and_operated(use, sites):
    known, other = sites
    known.pages["/"] = """<input id=a><select id=b><option>S<option>L</select><p id=out></p>
        <button onclick="out.textContent = a.value + b.value">Go</button>"""
    await use("browser", action="open", url=known.url)
    await use("browser", action="fill", selector="#a", text="size")
    await use("browser", action="press", selector="#a", text="-")
    await use("browser", action="select", selector="#b", text="L")
    await use("browser", action="scroll", text="bottom")
    ref = (await use("browser", action="snapshot")).partition('"Go" [ref=')[2].partition("]")[0]
    await use("browser", action="click", selector=ref)
    await use("browser", action="wait", text="size-L")
    assert (await use("browser", action="get_text", selector="#out", offset=4)).endswith("\n-L")
    assert (await use.turn(("browser", {"action": "screenshot"}))).tool_results[0].media
    assert other.url in await use.approved("browser", action="open", url=other.url)

    use.session = "another"
    assert "No page is open" in await use.fails("browser", action="snapshot")
    await use.asks("browser", action="open", url=other.url)


async def test_a_public_name_leads_to_a_private_address_only_if_configured(
    use, drive, workspace, sites, monkeypatch
):
    site, look_up = sites[1], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: look_up("127.0.0.1", *rest, **more))
    url = site.url.replace("127.0.0.1", "shop.example")

    assert "private address" in use.error(await use.decide(await use.asks("browser", action="open", url=url)))
    assert site.connections == 0
    assert "Plain" in await drive(Browser(workspace, allowed_origins=[url]))(
        "browser", action="open", url=url
    )


async def leads_elsewhere(use, **step):
    """The run that asks. A navigation that is slow to start is asked about at a later step."""
    for each in (step, *[{"action": "wait"}] * 100):
        if (result := await use.turn(("browser", each))).approval_requests:
            return result
        use.output(result)
    pytest.fail("Nothing was asked.")


async def test_every_way_to_a_new_origin_asks_before_it_connects(use, sites):
    known, other = sites
    known.pages = {
        "/redirect": f"{other.url}/to",
        "/frame": f"<iframe src={other.url}/to></iframe>",
        "/": f"""<a id=link href={other.url}/to>a</a> <a id=popup target=_blank href={other.url}/to>b</a>
            <form method=post action={other.url}/to><button id=form>c</button></form>""",
    }
    for way in ("redirect", "frame", "link", "popup", "form"):
        use.session, other.connections, other.requests = way, 0, []
        if f"/{way}" in known.pages:
            waiting = await leads_elsewhere(use, action="open", url=f"{known.url}/{way}")
        else:
            await use("browser", action="open", url=known.url)
            waiting = await leads_elsewhere(use, action="click", selector=f"#{way}")
        assert waiting.approval_requests[0].tool_call.input["origin"] == other.url
        assert other.connections == 0
        use.output(await use.decide(waiting))
        assert other.requests.count("POST /to" if way == "form" else "GET /to") == 1, way
        await use("browser", action="close")

    use.session, other.connections = "refused", 0
    await use("browser", action="open", url=known.url)
    output = use.output(await use.decide(await leads_elsewhere(use, action="click", selector="#link"), False))
    assert f"{other.url} was not approved.\nPage: {known.url}/" in output
    assert other.connections == 0


async def test_a_page_reaches_no_other_origin_until_it_is_allowed(use, sites):
    known, other = sites
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        stun = f"stun:127.0.0.1:{udp.getsockname()[1]}"
        known.pages["/moved"] = f"{other.url}/moved"
        known.pages["/"] = f"""<body><link rel=preconnect href={other.url}><img src={other.url}/image><script>
            const peer = new RTCPeerConnection({{iceServers: [{{urls: "{stun}"}}]}});
            peer.createDataChannel(""); peer.setLocalDescription();
            navigator.sendBeacon("{other.url}");
            const code = 'fetch("{other.url}").catch(() => postMessage(0))';
            Promise.allSettled([
                fetch("/moved"),
                new Promise(done => new WebSocket("ws{other.url[4:]}").onclose = done),
                new Promise(done => new Worker(URL.createObjectURL(new Blob([code]))).onmessage = done),
            ]).then(() => document.body.append("all tried"))</script>"""
        opened = await use("browser", action="open", url=known.url)
        assert f"blocked: {other.url}" in opened + await use("browser", action="wait", text="all tried")
        assert other.connections == 0
        with pytest.raises(BlockingIOError):
            udp.recv(1, socket.MSG_DONTWAIT)
        await use.approved("browser", action="allow", url=other.url)
        await until(lambda: "GET /image" in other.requests)


async def test_https_is_verified_and_is_an_origin_of_its_own(drive, workspace, outside, need):
    need("chromium")
    need("openssl")
    script = """openssl req -x509 -newkey rsa:2048 -nodes -keyout $0 -out $0 -subj /CN=localhost
        openssl pkey -in $0 -pubout -outform der | openssl dgst -sha256 -binary | openssl base64"""
    sites, servers, pins = [Site(), Site()], [], []
    for site, file in zip(sites, (outside / "trusted", outside / "unknown"), strict=True):
        made = await asyncio.to_thread(subprocess.run, ["sh", "-c", script, file], capture_output=True)
        pins.append(made.stdout.decode().strip())
        (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(file)
        servers.append(await asyncio.start_server(site.answer, "127.0.0.1", 0, ssl=tls))
        site.url = f"https://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}"
    trusting = outside / "chromium"
    trusting.write_text(f'#!/bin/sh\nexec chromium --ignore-certificate-errors-spki-list={pins[0]} "$@"')
    trusting.chmod(0o755)
    trusted, unknown = sites
    use = drive(Browser(workspace, executable=trusting, allowed_origins=[unknown.url]))

    with closing(servers[0]), closing(servers[1]):
        assert "Title: Plain" in await use.approved("browser", action="open", url=trusted.url)
        await use.asks("browser", action="open", url=trusted.url.replace("https", "http"))
        assert "ERR_CERT_" in await use.fails("browser", action="open", url=unknown.url)
    assert unknown.requests == []


OWNER = """
import asyncio, sys
from agentdock import ToolContext
from agentdock_toolkit.workspace import Browser, Workspace

async def main(root, program, url):
    [tool] = Browser(Workspace(root), executable=program, allowed_origins=[url]).tools
    await tool.invoke(tool.shape.parse({"action": "open", "url": url}), ToolContext(context=None))
    await asyncio.sleep(300)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_chromium_ends_when_its_owner_is_killed(sites, root, outside, need):
    need("chromium")
    program, lock = outside / "chromium", outside / "lock"
    program.write_text(f'#!/bin/sh\nexec 9>{lock}; flock 9; exec chromium "$@"')
    program.chmod(0o755)

    def has_ended():
        return subprocess.run(["flock", "--nonblock", lock, "true"]).returncode == 0

    owner = await asyncio.create_subprocess_exec(sys.executable, "-c", OWNER, root, program, sites[0].url)
    try:
        await until(lambda: sites[0].requests, 60)
        assert not has_ended()
    finally:
        owner.kill()
        await owner.wait()
    await until(has_ended, 60)


async def test_only_http_and_https_open(use, sites, outside):
    known, other = sites
    urls = [f"file://{outside}/private.py", "javascript:1", "data:text/html,x", f"view-source:{known.url}"]
    for url in [*urls, f"{other.url}\\@{known.url[7:]}"]:
        assert "http:// or https://" in await use.fails("browser", action="open", url=url)


async def test_what_is_missing_is_named(drive, workspace, monkeypatch):
    use = drive(Browser(workspace, executable="no-such-browser"))
    assert "apt install chromium" in await use.fails("browser", action="snapshot")
    monkeypatch.setitem(sys.modules, "playwright.async_api", None)
    assert "`browser` extra" in await use.fails("browser", action="snapshot")
