"""The cost of middleware that does nothing."""

from agentdock import Middleware

from .compare import answer, warm_up
from .contenders.for_agentdock import open_agent
from .script import Script, check


class Passing(Middleware):
    calls = 0

    async def check_prompt(self, prompt, run):
        return prompt

    async def wrap_run(self, run, call_next):
        await call_next()

    async def wrap_model(self, request, run, call_next):
        return await call_next(request)

    async def wrap_tool(self, call, run, call_next):
        self.calls += 1
        return await call_next()


async def three_against_none(job, *, tools, runs):
    """Two agents take turns. Each middleware overrides every hook, since no other would be called."""
    three = [Passing() for _ in range(3)]
    async with open_agent(job.setup()) as bare, open_agent(job.setup(), middleware=three) as wrapped:
        turns = [("none_", bare), ("three_", wrapped)]
        for _, stream in turns:
            await warm_up(stream)
        before = three[-1].calls
        for number in range(runs):
            for label, stream in turns[:: 1 if number % 2 else -1]:
                with job.timed(label):
                    await answer(stream, Script(tools=tools), f"s{number}")
    check("calls through the innermost middleware", three[-1].calls - before, tools * runs)
    figures = {name: value for name, value in job.medians().items() if name.endswith("cpu_ms")}
    return {**figures, "three_to_none": figures["three_cpu_ms"] / figures["none_cpu_ms"]}
