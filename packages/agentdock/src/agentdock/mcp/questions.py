"""Finds the call that a server's question belongs to.

Before version 2026-07-28 of the protocol, a server asks with a request of its own, which doesn't name the
call. A question that reached the wrong call could be shown to the wrong user, so one in doubt is refused.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any, Protocol

from mcp import types

_SECONDS_TO_STOP = 60
"""For how long a server may still be working on a call that was cancelled."""


class Caller(Protocol):
    """A call in flight."""

    user: object
    """Equal for calls that are made for the same person."""

    @property
    def is_asking(self) -> bool: ...

    async def ask(self, question: types.ElicitRequestParams) -> types.ElicitResult: ...


_SENDER: ContextVar[Caller] = ContextVar("agentdock_mcp_sender")


class QuestionRouter:
    """The calls in flight on one connection."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._calls: set[Caller] = set()
        self._cancelled: dict[object, float] = {}
        self._origins: dict[object, Caller] = {}
        self._unassigned = 0
        self._call_ended = asyncio.Event()

    @contextmanager
    def in_flight(self, call: Caller) -> Iterator[None]:
        self._calls.add(call)
        token = _SENDER.set(call)
        try:
            yield
        except asyncio.CancelledError:
            self._cancelled = self._recently_cancelled() | {call.user: time.monotonic()}
            raise
        finally:
            _SENDER.reset(token)
            self._calls.remove(call)
            self._call_ended.set()

    def note_origin(self, received: Any, context: Context | None) -> None:
        """Over HTTP a question comes in the response to its call, which is read in that call's context."""
        message = getattr(received, "message", None)
        asks = isinstance(message, types.JSONRPCRequest) and message.method == "elicitation/create"
        if message and asks and context and (call := context.get(_SENDER)):
            self._origins[message.id] = call

    async def answer(
        self, context: Any, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        call = self._origins.pop(context.request_id, None) or await self._only_possible_call()
        if call is None or call not in self._calls:
            message = "The client can't tell which call this question belongs to. Try the call again later."
            return types.ErrorData(code=types.INVALID_REQUEST, message=message)
        return await call.ask(params)

    async def _only_possible_call(self) -> Caller | None:
        """The call that asked can't end before it is answered, so this waits for the others to end."""
        asking = {call for call in self._calls if call.is_asking}
        running = self._calls - asking
        self._unassigned += 1
        try:
            # If every call has asked, none would end. Refusing this question lets the others be assigned.
            if self._unassigned < len(running):
                await self._until_one_is_left(running)
        finally:
            self._unassigned -= 1
        possible = (running & self._calls) or (asking & self._calls)
        users = {call.user for call in possible | (asking & self._calls)} | self._recently_cancelled().keys()
        return possible.pop() if len(possible) == 1 and len(users) == 1 else None

    async def _until_one_is_left(self, calls: set[Caller]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while len(calls & self._calls) > 1:
                    self._call_ended.clear()
                    await self._call_ended.wait()

    def _recently_cancelled(self) -> dict[object, float]:
        since = time.monotonic() - _SECONDS_TO_STOP
        return {user: at for user, at in self._cancelled.items() if at > since}
