"""Posts JSON to a provider and reads its stream, over connections that are reused."""

import asyncio
import os
import re
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.request import getproxies, proxy_bypass

import aiohttp
import certifi
from yarl import URL

from agentdock_contracts import InvalidArgumentError, Json

from .connections import Pool
from .exchange import ModelError
from .failures import PATH_ADVICE, provider_error, secrets_in
from .lines import LineReader, decode

_MAX_ERROR_BYTES = 65_536
_CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
_LEGAL_HEADER = re.compile(r"[ -~]*")


class Endpoint:
    """One URL of a provider. Making one opens no connection. A key is a bearer token, or in `key_header`."""

    def __init__(
        self,
        base_url: str,
        path: str,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] = {},
        key_header: str | None = None,
    ) -> None:
        base = parse_url(base_url)
        self.url = base.with_user(None).with_path(base.path.rstrip("/") + path, keep_query=True)
        self._headers = _headers(base, api_key, key_header, headers)
        self._proxy = _proxy(self.url)
        passwords = {"password": base.password, "proxy-password": self._proxy and self._proxy.password}
        self.secrets = secrets_in({**self._headers, **base.query, **passwords, "key": api_key})
        self._tls = self.url.scheme != "https" or _tls_context(*map(os.environ.get, _CA_VARIABLES))

    async def post(self, body: bytes, on_chunk: Callable[[Json], None]) -> bool:
        """Give `on_chunk` each JSON object of the response as it arrives: events, lines or one document.

        Returns whether the stream ended with `[DONE]`.
        """
        pool = await Pool.acquire(self)
        response = None
        try:
            response = await pool.session.post(
                self.url,
                data=body,
                headers=self._headers,
                proxy=self._proxy,
                ssl=self._tls,
                allow_redirects=False,
            )
            async with response:
                if response.status >= 300:
                    raise provider_error(await _error_body(response), response.status, response.headers)
                return await _read(response, on_chunk)
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost(error, answered=response is not None) from None
        finally:
            await pool.release()

    async def close(self) -> None:
        """Close this loop's connections, unless other models use them. Calls in flight go on."""
        await Pool.leave(self)

    def _lost(self, error: Exception, *, answered: bool) -> ModelError:
        reason = str(error) or type(error).__name__
        if answered:
            return ModelError(f"The connection was lost during the reply: {reason}", code="model_stream_cut")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return ModelError(f"{reason}. To trust a private CA, set SSL_CERT_FILE.")
        advice = "Check base_url or its environment variable, and that the server is running."
        return ModelError(f"Couldn't reach {self.url.origin()}. {advice} {reason}", code="model_unavailable")


def _headers(
    base: URL, api_key: str | None, key_header: str | None, given: Mapping[str, str]
) -> dict[str, str]:
    if not isinstance(api_key, str | None):
        raise InvalidArgumentError(f"api_key must be a str, not a {type(api_key).__name__}.")
    headers = {"content-type": "application/json"}
    if base.user is not None:
        headers["authorization"] = aiohttp.encode_basic_auth(base.user, base.password or "")
    if api_key:
        headers[key_header or "authorization"] = (
            api_key.strip() if key_header else f"Bearer {api_key.strip()}"
        )
    headers.update({name.lower(): value for name, value in given.items()})
    for name, value in headers.items():
        if not _LEGAL_HEADER.fullmatch(name + value):
            raise InvalidArgumentError(f"The header {name!r} (or the API key in it) must be printable ASCII.")
    return headers


def _proxy(url: URL) -> URL | None:
    """The environment's proxy. aiohttp's `trust_env` would look it up in a thread for every request."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.host_port_subcomponent or ""):
        return None
    if proxy.startswith("socks"):
        raise InvalidArgumentError("SOCKS proxies aren't supported. Name an HTTP proxy, or set NO_PROXY.")
    return URL(proxy if "://" in proxy else f"http://{proxy}")


@lru_cache(maxsize=4)
def _tls_context(cert_file: str | None, cert_dir: str | None, bundle: str | None) -> ssl.SSLContext:
    """Loading certificates is slow, and a server may build a model for each request."""
    context = ssl.create_default_context()  # OpenSSL reads the first two variables itself.
    if not (cert_file or cert_dir):
        context.load_verify_locations(bundle or certifi.where())
    return context


def parse_url(url: str) -> URL:
    """A base URL. The error leaves the URL out, since it may hold a password."""
    try:
        parsed = URL(url)
    except (TypeError, ValueError):
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidArgumentError(
            "base_url must be an http or https URL, such as 'http://localhost:8000/v1'."
        )
    return parsed


async def _read(response: aiohttp.ClientResponse, on_chunk: Callable[[Json], None]) -> bool:
    if response.content_type == "text/html":
        message = f"{response.url.origin()} answered with a web page. {PATH_ADVICE}"
        raise ModelError(message, code="model_request_invalid", refused=False)
    body = response.content
    reader = LineReader(on_chunk, document=response.content_type == "application/json")
    while not reader.done and (data := await body.readany()):
        reader.feed(data)
    if not reader.done:
        reader.end()
    elif not body.is_eof():
        # The connection can be used again only once the body has ended, which takes a moment at most.
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(0.25):
                await body.wait_eof()
    return reader.done


async def _error_body(response: aiohttp.ClientResponse) -> Json:
    try:
        body = await response.content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        body = short.partial
    except aiohttp.ClientError:
        body = b""
    try:
        return decode(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace").strip() or response.reason
