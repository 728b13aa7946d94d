"""The one place that every request of a wrapped client passes, whichever method made it."""

import re
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import httpx2
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext, Middleware

from .approvals import Policy
from .calls import Call
from .costs import unknown_cost
from .errors import NotReviewableError
from .scopes import Scope, in_thread

_MESSAGES = re.compile(r"(^|/)v1/messages/?$")
_BATCHES = re.compile(r"(^|/)v1/messages/batches/?$")
_UNGATED = {
    "Batch results": re.compile(r"(^|/)v1/messages/batches/[^/]+/results"),
    "Managed agents' events": re.compile(r"(^|/)v1/sessions/.+/(events|stream)/?$"),
}


class Reporter(Middleware):
    """Reports and gates messages. It runs outermost, so it sees the answer that the caller would get."""

    def __init__(self, policy: Policy, scope: Scope) -> None:
        self.policy = policy
        self.scope = scope
        self.secrets: list[str] = []

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        if not (call := self._begin(request)):
            return call_next(request)
        with call.watched():
            result = call_next(request)
            if response := self._whole(call, request, result):
                response.read()
                call.read(response)
                _approve(call)
        return result

    async def handle_async(self, request: APIRequest, call_next: AsyncCallNext) -> AsyncAPIResponse[Any]:
        if not (call := self._begin(request)):
            return await call_next(request)
        with call.watched():
            result = await call_next(request)
            if response := self._whole(call, request, result):
                await response.aread()
                call.read(response)
                await _approve_async(call)
        return result

    def _begin(self, request: APIRequest) -> Call | None:
        path = urlsplit(request.url).path
        if _MESSAGES.search(path):
            record = self.scope.current()
            record.check()
            return Call(record, self.policy, request, self.secrets)
        if _BATCHES.search(path) and request.method.upper() == "POST" and not request.retries_taken:
            # Its usage comes much later, if this client fetches it at all.
            self.scope.current().report(lambda: [unknown_cost("(batches)")], essential=True)
        for name, pattern in _UNGATED.items():
            if self.policy.require_approval and pattern.search(path):
                raise NotReviewableError(
                    f"{name} can't be held for approval. Use the client that you wrapped."
                )
        return None

    def _whole(self, call: Call, request: APIRequest, result: object) -> httpx2.Response | None:
        """The response if it is to be read now. A stream is instead routed through the call."""
        response = getattr(result, "http_response", result)
        if not isinstance(response, httpx2.Response):
            if self.policy.require_approval:
                raise NotReviewableError("A middleware answered without a response, which can't be reviewed.")
            return None
        call.accepted = response.is_success
        if request.stream and response.is_success and not response.is_closed:
            response.stream = _Body(call, response)
            return None
        return response


def _approve(call: Call) -> None:
    if review := call.review():
        review.wait()


async def _approve_async(call: Call) -> None:
    if review := call.review():
        try:
            await in_thread(review.wait)
        finally:
            review.abandon()


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A stream's bytes. Events, text, snapshots and raw reads all come from them."""

    def __init__(self, call: Call, response: httpx2.Response) -> None:
        self._call = call
        self._source: Any = response.stream
        # Compressed bytes are decoded here, and no longer by the response.
        response.headers.pop("content-length", None)
        encoding = response.headers.pop("content-encoding", None)
        self._decoder = encoding and httpx2.Response(
            200, headers={"content-encoding": encoding}, stream=self._source, request=response.request
        )

    @property
    def elapsed(self) -> timedelta | None:
        """Where httpx looks for `Response.elapsed`."""
        return getattr(self._source, "elapsed", None)

    def __iter__(self) -> Iterator[bytes]:
        source = self._decoder.iter_bytes() if self._decoder else self._source
        with self._call.watched():
            for chunk in source:
                yield self._call.feed(chunk)
            self._source.close()  # Other calls may need the connection during the wait.
            _approve(self._call)
        yield self._call.release()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        source = self._decoder.aiter_bytes() if self._decoder else self._source
        with self._call.watched():
            async for chunk in source:
                yield self._call.feed(chunk)
            await self._source.aclose()
            await _approve_async(self._call)
        yield self._call.release()

    def close(self) -> None:
        self._call.close()
        self._source.close()

    async def aclose(self) -> None:
        self._call.close()
        await self._source.aclose()
