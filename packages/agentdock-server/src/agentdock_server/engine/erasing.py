"""Removing what is left of a deleted thread."""

import asyncio

from ..graph import Scope
from ..threads import EDIT_SECONDS, Thread
from .services import Services


async def erase_thread(services: Services, thread: Thread) -> bool:
    """Remove all of a deleted thread, unless it has a run yet to stop or someone holds it."""
    if thread.line or thread.held or not (held := await services.threads.save(thread.hold())):
        return False
    async with asyncio.timeout(EDIT_SECONDS):
        runs = [(run.run_id, run.graph_id) async for run in services.runs.scan(thread.thread_id)]
        used, served = {*thread.graph_ids, *(graph_id for _, graph_id in runs)}, {*services.graphs.ids}
        # Graphs share a saver, so the others can remove the state of one that was renamed or retired.
        for graph_id in used if used <= served else served:
            if delete := services.graphs.offers(graph_id, "delete_thread"):
                await delete(Scope(graph_id=graph_id, thread_id=thread.thread_id))
        for run_id, _ in runs:
            # A stateless run's events stay for their short time, for a client that lost its connection.
            await (services.runs.delete(run_id) if thread.temporary else services.runs.erase(run_id))
    await services.threads.delete(thread.thread_id, expected=held.revision)
    return True
