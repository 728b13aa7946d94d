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
from typing import Unpack

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from agentdock_contracts import InvalidArgumentError, Usage

from .assembler import Assembler
from .catalog import CatalogEntry
from .exchange import Model, ModelError, ModelReply, ModelRequest, OnDelta
from .failures import ProviderError, redacted
from .history import simplified
from .options import CallOptions, checked
from .tries import Tries

logger = logging.getLogger("agentdock.models")

_TRANSIENT = ("model_rate_limited", "model_unavailable", "model_stream_cut")
_MAX_RETRY_AFTER = 60
_STALL_CHECKS = 4


class Driver(Model):
    """A model with retries, a stall timeout, checked calls and prices. A subclass writes `stream`.

    No error shows any of `secrets`. The list price and the window are looked up by `provider` and `name`.
    """

    def __init__(
        self,
        *,
        provider: str,
        name: str,
        secrets: Set[str] = frozenset(),
        **options: Unpack[CallOptions],
    ) -> None:
        options = checked(name, options, CallOptions)
        self.provider = provider
        self.name = name
        self.origin = f"{provider}:{name}:"
        """Marks `provider_data`, so that it goes back to the model that made it and to no other."""
        self.secrets = secrets
        self._catalog = CatalogEntry(name, provider)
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
        """The context window, if the option doesn't give it."""
        return self._catalog.context_window()

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        """Call `stream` until it gives a finished reply, or another try wouldn't help."""
        tries = Tries(request)
        try:
            return await self._retried(request, on_delta, tries)
        except ModelError as error:
            refused = error.refused and error.code == "model_request_invalid" and tries.may_repeat
            if not (refused and (simple := simplified(request.conversation))):
                raise
            logger.warning("Asking %s again without earlier media and reasoning. %r", self.name, str(error))
            await tries.withdraw()
            try:
                return await self._retried(replace(request, conversation=simple), on_delta, tries)
            except ModelError as again:
                error.usage = again.usage
                raise (error if again.code == error.code else again) from None

    async def _retried(self, request: ModelRequest, on_delta: OnDelta, tries: Tries) -> ModelReply:
        # Nearly every call succeeds at once, and setting tenacity up costs a fifth as much as the call.
        try:
            return await self._once(request, on_delta, tries)
        except ModelError as error:
            failures = [error]

        async def attempt() -> ModelReply:
            if failures:
                raise failures.pop()
            await tries.withdraw()
            return await self._once(request, on_delta, tries)

        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: tries.may_repeat and _is_worth_retrying(error)),
            stop=stop_after_attempt(self._max_retries + 1),
            wait=_backoff,
            sleep=sleep,
            reraise=True,
        )
        return await retrying(attempt)

    async def _once(self, request: ModelRequest, on_delta: OnDelta, tries: Tries) -> ModelReply:
        reply = Assembler(on_delta, origin=self.origin, on_part=request.on_part)
        try:
            await self._stream_until_stalled(request, reply)
            content, finish_reason = reply.result(request.conversation.call_ids)
            finished = ModelReply(
                content=content,
                finish_reason=finish_reason,
                usage=await self._catalog.usage(reply.meter),
                model=self.name,
                context_tokens=reply.meter.context_tokens,
            )
            return tries.succeed(finished)
        except Exception as error:
            failure = redacted(error, self.secrets)
        usage = await self._catalog.usage(reply.meter) if reply.size or reply.meter.tokens else Usage()
        failure.usage = tries.fail(usage, streamed=reply.emitted)
        raise failure

    async def _stream_until_stalled(self, request: ModelRequest, reply: Assembler) -> None:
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
        except ProviderError as error:
            # Some filters end a reply with an error. Output shows that the prompt had passed.
            if not (error.filtered and reply.size):
                raise
            reply.finish("content_filter")
        finally:
            timer.cancel()


def _is_worth_retrying(error: BaseException) -> bool:
    if not isinstance(error, ProviderError):
        return False
    return error.code in _TRANSIENT and (error.retry_after or 0) <= _MAX_RETRY_AFTER


def _backoff(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, ProviderError) and error.retry_after is not None:
        return error.retry_after
    return min(0.5 * 2.0 ** (state.attempt_number - 1), 8) * random.uniform(0.5, 1)
