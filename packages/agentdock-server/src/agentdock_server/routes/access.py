"""Finding the thread in a request's path, if the caller may reach it."""

from typing import Any
from uuid import UUID

from ..calls import Call
from ..threads import Thread


async def thread_for(call: Call, action: str, thread_id: str | None = None, /, **value: Any) -> Thread:
    thread_id = thread_id or call.id("thread_id")
    allowed = await call.authorize("threads", action, {"thread_id": UUID(thread_id), **value})
    return await call.server.threads.find(thread_id, allowed)
