"""URLs as libpq takes them, and as hosted databases issue them."""

import asyncio
import socket
import subprocess
from urllib.parse import urlsplit

import pytest

from agentdock_checkpoint import CheckpointError, Content
from agentdock_checkpoint_postgres import PostgresCheckpoint
from support.databases import PostgresServer
from support.databases.servers import HOST


class TlsServer(PostgresServer):
    """Its certificate is its own authority, and is valid for its address but not for "localhost"."""

    def _prepare(self):
        super()._prepare()
        command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout server.key -out server.crt -subj /CN=db"
        arguments = [*command.split(), "-addext", f"subjectAltName=IP:{HOST}"]
        subprocess.run(arguments, cwd=self.folder / "data", check=True, capture_output=True, **self._user)

    def _arguments(self):
        return [*super()._arguments(), "-l"]


@pytest.fixture(scope="module")
def tls(places):
    if places.create("postgres").server is None:
        pytest.skip("It needs a server of its own.")
    with TlsServer() as server:
        yield server


async def works(url):
    async with PostgresCheckpoint(url) as adapter:
        await adapter.store.check_writable()
    return True


@pytest.mark.parametrize(
    "options",
    [
        "channel_binding=prefer&gssencmode=disable&sslsni=1&sslcompression=0&load_balance_hosts=random",
        "connect_timeout=15&client_encoding=LATIN1&fallback_application_name=shop",
        "connect_timeout=0&keepalives=0&options=-c%20statement_timeout%3D5s&sslmode=",
    ],
)
async def test_libpqs_options_are_taken(postgres, options):
    assert await works(f"{postgres.url}&{options}")


async def test_hostaddr_is_used_in_place_of_the_host(postgres):
    url = urlsplit(postgres.url)
    elsewhere = url._replace(netloc=url.netloc.replace(url.hostname, "%2Fno%2Fsuch%2Ffolder"))
    assert await works(f"{elsewhere.geturl()}&hostaddr={socket.gethostbyname(url.hostname)}")


async def test_keepalive_settings_reach_the_socket(postgres, monkeypatch):
    given, original = [], socket.socket.setsockopt
    monkeypatch.setattr(socket.socket, "setsockopt", lambda link, *o: given.append(o) or original(link, *o))
    async with PostgresCheckpoint(f"{postgres.url}&keepalives=1&keepalives_idle=30&keepalives_count=4") as db:
        assert await db.store.put("c", "k", Content(), expected=None)
    assert (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1) in given
    assert (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4) in given


async def test_connect_timeout_ends_the_wait_for_a_silent_server():
    links = []
    async with await asyncio.start_server(lambda _, link: links.append(link), HOST, 0) as server:
        url = f"postgresql://me@{HOST}:{server.sockets[0].getsockname()[1]}/?connect_timeout=1"
        with pytest.raises(CheckpointError):
            await PostgresCheckpoint(url, outage_timeout=1.5).initialize()
        for link in links:
            link.close()
    assert len(links) == 2


@pytest.mark.parametrize("options", ["sslrootcert=system", "sslmode=require&channel_binding=require"])
async def test_the_server_is_verified_by_the_systems_authorities(tls, options, monkeypatch):
    with pytest.raises(CheckpointError, match="certificate verify failed"):
        await works(f"{tls.url}?{options}")
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.folder / "data" / "server.crt"))
    assert await works(f"{tls.url}?{options}")
    with pytest.raises(CheckpointError, match="not valid for 'localhost'"):
        await works(f"{tls.url.replace(HOST, 'localhost')}?{options}")


async def test_required_channel_binding_takes_a_private_authority(tls):
    with pytest.raises(CheckpointError, match="as sslrootcert"):
        await works(f"{tls.url}?channel_binding=require")
    assert await works(f"{tls.url}?channel_binding=require&sslrootcert={tls.folder}/data/server.crt")


@pytest.mark.parametrize(
    "option", ["gssencmode=require", "require_auth=scram-sha-256", "connect_timeout=soon"]
)
def test_an_option_that_cannot_be_honoured_is_named(option):
    with pytest.raises(ValueError, match=option.partition("=")[0]):
        PostgresCheckpoint(f"postgresql://me:secret@{HOST}/app?{option}")
