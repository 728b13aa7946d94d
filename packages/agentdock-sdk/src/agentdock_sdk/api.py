"""Requests to the hub."""

import json
import re
import ssl
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx2

Json = dict[str, Any]
MAX_BODY = 8_000_000
TIMEOUT = 5.0
_STATUSES = ("pending", "approved", "rejected", "expired")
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

    def report(self, session_id: str, events: Sequence[bytes]) -> bool:
        """Send a batch, and learn whether the session is stopped."""
        path, body = f"/sessions/{session_id}/events", b'{"events":[%b]}' % b",".join(events)
        answer = self._request("POST", path, body, lambda answer: isinstance(answer.get("stopped"), bool))
        return bool(answer["stopped"])

    def stopped(self, ids: Sequence[str], *, wait: float) -> list[str]:
        """Which of the sessions are stopped, as soon as one is."""
        body = encode({"sessionIds": ids, "wait": wait})
        answer = self._request("POST", "/stops", body, lambda answer: isinstance(answer.get("stopped"), list))
        return [each for each in ids if each in answer["stopped"]]

    def change(self, change_id: str, method: str, path: str, body: bytes = b"") -> Json:
        """The change's state after the request."""
        return self._request(
            method,
            path,
            body,
            lambda answer: answer.get("id") == change_id and answer.get("status") in _STATUSES,
        )

    def _request(self, method: str, path: str, body: bytes, fits: Callable[[Json], bool]) -> Json:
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
        except (ValueError, TypeError, RecursionError):
            answer = {}
        if response.is_success and fits(answer):
            return answer
        status = response.status_code
        detail = (
            "Check AGENTDOCK_API_KEY" if status == 401 else answer.get("message", "Check AGENTDOCK_BASE_URL")
        )
        raise RequestFailedError(f"the hub at {self._url} answered {status} ({detail})", status)

    def close(self) -> None:
        self._transport.close()
