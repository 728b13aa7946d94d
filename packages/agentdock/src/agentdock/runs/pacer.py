"""Paces the start of new runs."""

import asyncio
from collections import deque


class Pacer:
    """Lets a few callers through in each turn of the event loop, in the order of their arrival.

    Without it, a burst of new runs would make every turn of the loop long, and stall all others' text.
    """

    def __init__(self, per_turn: int) -> None:
        self._per_turn = per_turn
        self._passed = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def enter(self) -> None:
        loop = asyncio.get_running_loop()
        if loop is not self._loop or not self._passed:
            self._loop, self._passed = loop, 0
            loop.call_soon(self._turn, loop)
        if self._passed < self._per_turn:
            self._passed += 1
        else:
            self._waiting.append(waiter := loop.create_future())
            await waiter

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self._passed = 0
        while self._waiting and self._passed < self._per_turn:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
                self._passed += 1
        if self._passed:
            loop.call_soon(self._turn, loop)
