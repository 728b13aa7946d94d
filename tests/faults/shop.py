"""The application that every process runs: tools that keep a ledger on disk, and a model led by its prompt.

A prompt is an order's name, then the tools to call in each reply: "o1 lookup+notify refund" is two replies
with calls and then an answer. "delegate" hands the rest of the prompt to a child agent, and "ponder" makes
the answer stall halfway until `provider.release()`.
"sell", "lapse" and "remind" take steps and wait between them.
"""

import asyncio
import json
import os
import re
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from agentdock import AgentDock, ApprovalDecision, ToolContext, tool
from agentdock_models import AgentDockModel
from support.provider import HANG, Call, Provider, Reply

REPEATABLE = ("lookup", "poll")
NAP = 0.3
"""Seconds for which "remind" sleeps, and "lapse" waits for its signal."""
STEPS = {"sell": ("charge", "deliver"), "lapse": ("reserve", "free"), "remind": ("plan", "call")}
_PROMPT = re.compile(r"[\w-]+( [a-z+]+)*")


@dataclass(frozen=True)
class Ledger:
    """What really happened, in one order for all processes. A line survives the death of its writer."""

    folder: Path

    def note(self, order, what, key=None):
        line = json.dumps({"order": order, "what": what, "key": key, "pid": os.getpid(), "at": time.time()})
        with (self.folder / "ledger").open("a") as file:
            file.write(f"{line}\n")

    def lines(self, order=None, what=None):
        path = self.folder / "ledger"
        lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [line for line in lines if order in (None, line["order"]) and what in (None, line["what"])]

    def count(self, order, what):
        return len(self.lines(order, what))

    def repeated(self, order=None):
        """Calls that ran twice. A repeatable tool may, if it has the same key each time."""
        runs = {
            (line["order"], line["what"], line["key"] if line["what"] in REPEATABLE else number)
            for number, line in enumerate(self.lines(order))
            if line["key"]
        }
        return [call for call, count in Counter(run[:2] for run in runs).items() if count > 1]

    def unapproved(self, order=None):
        """Gated calls that ran with no approval before them."""
        approved, found = set(), []
        for line in self.lines(order):
            if line["what"] == "approval":
                approved.add(line["order"])
            elif line["what"] == "wipe" or (line["what"] == "refund" and line["order"] not in approved):
                found.append((line["order"], line["what"]))
        return found

    def review(self, waiting):
        """Approve refunds, and reject all else."""
        decisions = []
        for request in waiting.approval_requests:
            if approved := request.tool_call.name == "refund":
                self.note(request.tool_call.input["order"], "approval")
            decisions.append(ApprovalDecision(approval_id=request.approval_id, approved=approved))
        return decisions

    def release(self):
        """Let `ship` and `poll` return, now and later."""
        (self.folder / "released").touch()

    async def released(self):
        while not (self.folder / "released").exists():  # noqa: ASYNC110 (another process changes it)
            await asyncio.sleep(0.02)


def make_agent(checkpoint, base_url, ledger, *, latency=0, **options):
    """`latency` is how long each authorization and each tool takes. With a `name`, it continues its runs."""
    if "name" in options:
        options["context_for"] = lambda principal, namespace: namespace

    async def authorize(call, context):
        await asyncio.sleep(latency)
        return True

    def make(name, *, slow=False, **options):
        @tool(name=name, authorize=authorize, idempotent=name in REPEATABLE, **options)
        async def act(order: str, ctx: ToolContext) -> str:
            """Act on an order."""
            ledger.note(order, name, ctx.idempotency_key)
            await (ledger.released() if slow else asyncio.sleep(latency))
            return f"{name} done"

        return act

    tools = [
        make("lookup"),
        make("notify"),
        make("refund", requires_approval=True),
        make("wipe", requires_approval=True),
        make("ship", slow=True),
        make("poll", slow=True),
        *(_waiting_tool(name, ledger, latency) for name in STEPS),
    ]
    model = AgentDockModel.openai_compatible("test-model", base_url=base_url, api_key=Provider.api_key)
    child = AgentDock(model, tools=tools).as_tool(name="delegate", description="Hand over an order.")
    return AgentDock(model, tools=[*tools, child], checkpoint=checkpoint, **options)


def _waiting_tool(name, ledger, latency):
    async def wait(order, ctx):
        if name == "remind":
            await ctx.sleep(NAP)
            return "slept"
        try:
            return await ctx.wait_for(f"paid:{order}", timeout=NAP if name == "lapse" else None)
        except TimeoutError:
            return "unpaid"

    @tool(name=name, idempotent=True)
    async def act(order: str, ctx: ToolContext) -> str:
        """Take a step, wait, and take another."""

        async def effect(step):
            ledger.note(order, step, ctx.idempotency_key)
            await asyncio.sleep(latency)

        first, second = STEPS[name]
        await ctx.step(first, lambda: effect(first))
        outcome = await wait(order, ctx)
        await ctx.step(second, lambda: effect(second))
        return f"=>{outcome}"

    return act


def script(body, pace=0):
    """The provider's reply. It never asks for a call twice, so any repeat is the runtime's."""
    messages = body["messages"]
    asked = max(index for index, message in enumerate(messages) if message["role"] == "user")
    prompt = messages[asked]["content"]
    # The prompt of a run that got no reply is joined to the next one.
    order, *plan = (prompt if isinstance(prompt, str) else prompt[-1]["text"]).splitlines()[-1].split()
    if not _PROMPT.fullmatch(" ".join([order, *plan])) and "[The background call" in str(prompt):
        return Reply("Noted.", pace=pace)
    done = sum("tool_calls" in message for message in messages[asked:])
    if "delegate" in plan:
        at = plan.index("delegate")
        plan, task = plan[: at + 1], " ".join([order, *plan[at + 1 :]])
    match plan[done:]:
        case []:
            steps = [answer(order)]
        case ["ponder", *_]:
            steps = ["Let me think. ", HANG, answer(order)]
        case ["delegate"]:
            steps = [Call("delegate", {"task": task})]
        case [names, *_]:
            steps = ["One moment.", *(Call(name, {"order": order}) for name in names.split("+"))]
    return Reply(*steps, pace=pace)


def answer(order):
    return f"Order {order} is done."
