"""What every driver shares: retries, the stall timeout, usage, and errors that hold no secret."""

import asyncio
import logging
import math
import random
from abc import abstractmethod
from asyncio import sleep
from collections.abc import Set
from dataclasses import replace
from datetime import timedelta
from functools import cached_property

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from agentdock_contracts import InvalidArgumentError, Usage

from .assembler import Assembler, Tokens
from .catalog import Listing
from .exchange import Model, ModelError, ModelReply, ModelRequest, OnDelta
from .failures import ProviderError, redacted
from .history import simplified
from .options import CallOptions

logger = logging.getLogger("agentdock.models")

_TRANSIENT = ("model_rate_limited", "model_unavailable", "model_stream_cut")
_MAX_RETRY_AFTER = 60
_STALL_CHECKS = 4


class Driver(Model):
    """Calls one model of one provider. A subclass sends the request and reads the stream."""

    def __init__(
        self,
        *,
        provider: str,
        name: str,
        options: CallOptions,
        listing: Listing,
        secrets: Set[str] = frozenset(),
        dialect: str = "",
    ) -> None:
        self.provider = provider
        self.name = name
        self.origin = f"{provider}:{name}:{dialect}"
        """Marks `provider_data`, so that it goes back to the model that made it and to no other."""
        self.secrets = secrets
        self._listing = listing
        self._window = options.get("context_window")
        self._max_retries = options.get("max_retries", 2)
        stall = options.get("stall_timeout", 300)
        self._stall_timeout = stall.total_seconds() if isinstance(stall, timedelta) else stall
        if not 0 < self._stall_timeout < math.inf:
            raise InvalidArgumentError(f"stall_timeout must be a positive, finite duration, not {stall!r}.")

    @abstractmethod
    async def stream(self, request: ModelRequest, reply: Assembler) -> None:
        """Send the request once, and feed what comes back to `reply`."""

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        return self._window or self.known_window()

    def known_window(self) -> int | None:
        return self._listing.context_window()

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        deltas = _Deltas(on_delta)
        try:
            return await self._retried(request, deltas)
        except ModelError as error:
            refused = error.refused and error.code == "model_request_invalid" and not deltas.sent
            if not (refused and (simple := simplified(request.conversation))):
                raise
            logger.warning("Asking %s again without earlier media and reasoning. %r", self.name, str(error))
            try:
                return await self._retried(replace(request, conversation=simple), deltas)
            except ModelError as again:
                raise (error if again.code == error.code else again) from None

    async def _retried(self, request: ModelRequest, deltas: "_Deltas") -> ModelReply:
        # Nearly every call succeeds at once, and setting tenacity up costs a fifth as much as the call.
        try:
            return await self._once(request, deltas)
        except ModelError as error:
            failures = [error]

        async def attempt() -> ModelReply:
            if failures:
                raise failures.pop()
            return await self._once(request, deltas)

        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: not deltas.sent and _is_worth_retrying(error)),
            stop=stop_after_attempt(self._max_retries + 1),
            wait=_backoff,
            sleep=sleep,
            reraise=True,
        )
        return await retrying(attempt)

    async def _once(self, request: ModelRequest, deltas: "_Deltas") -> ModelReply:
        reply = Assembler(deltas.send, origin=self.origin)
        try:
            await self._watched(request, reply)
            content, finish_reason = reply.result(request.conversation.call_ids)
            usage = await self._usage(reply.tokens, reply.requests)
            return ModelReply(content=content, finish_reason=finish_reason, usage=usage, model=self.name)
        except Exception as error:
            failure = redacted(error, self.secrets)
        finally:
            deltas.sent |= reply.emitted
        raise failure

    async def _watched(self, request: ModelRequest, reply: Assembler) -> None:
        """Stream under the stall timeout. One slow timer watches the reply grow, so a chunk costs nothing."""
        loop = asyncio.get_running_loop()
        interval = self._stall_timeout / _STALL_CHECKS

        timer: asyncio.TimerHandle

        def check(size: int, idle: int) -> None:
            nonlocal timer
            idle = idle + 1 if reply.size == size else 0
            if idle == _STALL_CHECKS:
                deadline.reschedule(loop.time())
            else:
                timer = loop.call_later(interval, check, reply.size, idle)

        timer = loop.call_later(interval, check, 0, 0)
        try:
            async with asyncio.timeout(None) as deadline:
                await self.stream(request, reply)
        except TimeoutError:
            if not deadline.expired():
                raise
            if reply.finish_reason is None:
                message = f"The model sent nothing for {self._stall_timeout:g} seconds (stall_timeout)."
                raise ModelError(message, code="model_stream_stalled") from None
        finally:
            timer.cancel()

    async def _usage(self, tokens: Tokens, requests: int) -> Usage:
        if tokens.input is None and tokens.output is None:
            return Usage(requests=requests, unreported_requests=requests, cost=tokens.cost)
        if tokens.input is not None and tokens.total and tokens.total - tokens.input > (tokens.output or 0):
            # xAI and Gemini bill reasoning as output, but count it only in the total.
            tokens = replace(tokens, output=tokens.total - tokens.input)
        return Usage(
            requests=requests,
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            total_tokens=(tokens.input or 0) + (tokens.output or 0),
            cached_input_tokens=tokens.cached,
            cache_write_tokens=tokens.cache_write,
            reasoning_tokens=tokens.reasoning,
            cost=await self._listing.cost(tokens) if tokens.cost is None else tokens.cost,
        )


class _Deltas:
    """Where a call's deltas go, and whether any has gone there."""

    def __init__(self, send: OnDelta) -> None:
        self.send = send
        self.sent = False


def _is_worth_retrying(error: BaseException) -> bool:
    if not isinstance(error, ProviderError):
        return False
    return error.code in _TRANSIENT and (error.retry_after or 0) <= _MAX_RETRY_AFTER


def _backoff(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, ProviderError) and error.retry_after is not None:
        return error.retry_after
    return min(0.5 * 2.0 ** (state.attempt_number - 1), 8) * random.uniform(0.5, 1)
