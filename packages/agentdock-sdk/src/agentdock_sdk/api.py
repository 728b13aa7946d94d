"""Requests to the hub."""

import json
import re
import ssl
from contextlib import closing
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx2

MAX_BODY = 8_000_000
TIMEOUT = 5.0
_SURROGATE = re.compile("[\ud800-\udfff]")
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def encode(value: object) -> bytes:
    """Strict JSON, in which a lone surrogate has become U+FFFD, and a number out of range its name."""
    try:
        text = _ENCODER.encode(value)
    except ValueError:
        text = _ENCODER.encode(json.loads(json.dumps(value), parse_constant=str))
    try:
        return text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text).encode()


class RequestFailedError(Exception):
    """A request got no usable answer. `status` is `None` if it got none at all."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.may_pass = status is None or status in (408, 429) or status >= 500


class Api:
    """One process's connections to the hub, for use from any thread."""

    def __init__(self, url: httpx2.URL, key: str, tls: ssl.SSLContext) -> None:
        self._url = str(url).rstrip("/")
        self._headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
        # A bare transport, because a client would write a line to the application's log for every poll.
        self._transport = httpx2.HTTPTransport(
            verify=tls,
            proxy=None if proxy_bypass(url.host) else getproxies().get(url.scheme),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2),
        )

    def request(self, method: str, path: str, body: bytes = b"", *, expect: str) -> dict[str, Any]:
        """The hub's answer, which has the field `expect`."""
        request = httpx2.Request(
            method,
            f"{self._url}/api/v1{path}",
            headers=self._headers,
            content=body,
            extensions={"timeout": httpx2.Timeout(TIMEOUT).as_dict()},
        )
        try:
            with closing(self._transport.handle_request(request)) as response:
                response.read()
        except (httpx2.HTTPError, OSError) as error:
            raise RequestFailedError(f"the hub at {self._url} is unreachable ({error!r})") from None
        try:
            answer = dict(response.json())
        except (ValueError, TypeError):
            answer = {}
        if response.is_success and expect in answer:
            return answer
        status = response.status_code
        advice = "Check AGENTDOCK_API_KEY" if status == 401 else "Check AGENTDOCK_BASE_URL"
        detail = advice if status == 401 else answer.get("message", advice)
        raise RequestFailedError(f"the hub at {self._url} answered {status} ({detail})", status)

    def close(self) -> None:
        self._transport.close()
