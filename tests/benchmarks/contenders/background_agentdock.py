"""Agentdock as a worker, with its defaults."""

from contextlib import asynccontextmanager
from datetime import timedelta

from agentdock import AgentDock, Middleware, ToolContext, close_on_signal, open_checkpoint, tool
from agentdock_models import ScriptedModel

from ..script import check
from .for_agentdock import build


class _Marks(Middleware):
    def __init__(self, marks):
        self._marks = marks

    async def wrap_run(self, run, call_next):
        self._marks.add("began", run.session_id)
        await call_next()
        self._marks.add("ended", run.session_id)


class _Client:
    def __init__(self, agent):
        self._agent = agent

    async def submit(self, prompt, key):
        await self._agent.submit(prompt, session_id=key, run_id=key)

    async def signal(self, key):
        await self._agent.signal(key)

    async def answer(self, key):
        result = await self._agent.recover(key, session_id=key, on_busy="wait")
        check("the run's end", (result.status, result.error), ("completed", None))
        return result.text


def _waiting(setup, marks, **options):
    @tool(idempotent=True)
    async def wait(kind: str, ctx: ToolContext) -> str:
        """Wait for a signal, for a day, or in this process."""
        if kind == "signal":
            await ctx.wait_for(ctx.session_id)
            marks.add("woken", ctx.session_id)
        elif kind == "day":
            await ctx.sleep(timedelta(days=1))
        else:
            await marks.hold(ctx.session_id)
        return "Over."

    def script(request):
        last = request.messages[-1]
        return ScriptedModel.call("wait", {"kind": last.text}) if last.role == "user" else "Done."

    model = ScriptedModel(script)
    return AgentDock(model, tools=[wait], checkpoint=open_checkpoint(setup.database), **options)


@asynccontextmanager
async def open_client(setup, marks, *, works, waiting):
    options = {"name": "bench", "context_for": _context_for, "middleware": [_Marks(marks)]}
    options |= {} if works else {"concurrency": 0}
    agent = _waiting(setup, marks, **options) if waiting else build(setup, **options)
    async with close_on_signal(agent, grace_period=0):
        yield _Client(agent)


async def _context_for(principal, namespace):
    return principal
