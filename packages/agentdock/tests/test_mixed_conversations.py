"""Seeded mixes of all that can happen to a conversation, played by a warm agent and by restarted ones."""

import asyncio
import random
from collections import Counter
from itertools import count

import pytest

from agentdock import tool
from agentdock_models import ScriptedModel
from support.agents import approve, call, said, until
from support.provider import Call

MOVES = ["prompt"] * 3 + ["near_edit", "far_edit"] * 2 + ["go_back", "steer", "stop", "crash", "fork"]
ROUNDS = 3


def child_script(request):
    last = request.messages[-1]
    return call("pay", {"number": int(last.text.split()[0])}) if last.role == "user" else "Paid."


class Player:
    """Each payment has a number of its own, and is asked for again only where the branch doesn't show it."""

    def __init__(self, seed, dock, provider, sqlite, *, warm):
        self.random, self.dock, self.provider, self.sqlite = random.Random(seed), dock, provider, sqlite
        self.numbers, self.calls = count(1), count()
        self.asked, self.paid, self.runs = [], [], []
        self.session_id, self.held, self.entered = f"warm={warm}", None, asyncio.Event()
        self.model = provider.model()
        self.agent, self.warm = self.new_agent(), warm

    def new_agent(self, checkpoint=None, **options):
        async def pay(number: int) -> str:
            self.paid.append(number)
            if self.held:
                self.entered.set()
                await self.held.wait()
            return f"Paid {number}."

        child = self.dock(child_script, tool(pay)).as_tool(name="delegate", description="")
        summaries = {"trigger": {"tokens": 450}, "summary_model": ScriptedModel(lambda request: "Gist.")}
        return self.dock(
            self.model,
            *[tool(pay), tool(pay, name="confirm", requires_approval=True), child],
            checkpoint=checkpoint or self.sqlite.open(),
            context_management={"summarization": summaries},
            defaults={"on_pending_approval": "supersede"},
            **options,
        )

    def script(self, body):
        last, turn = body["messages"][-1], next(self.calls)
        name, _, number = str(last["content"]).rpartition("\n")[2].partition(" ")
        if last["role"] != "user" or name not in ("pay", "confirm", "delegate"):
            return f"Reply {turn}. {'Words. ' * 20}"
        arguments = {"task": f"{number} in wording {turn}"} if name == "delegate" else {"number": int(number)}
        return Call(name, arguments, id=f"call_{turn}")

    def fresh(self, *kinds):
        self.asked.append(f"{self.random.choice(kinds)} {next(self.numbers)}")
        return self.asked[-1]

    async def messages(self, **which):
        session = await self.agent.get_session(self.session_id, **which)
        return session.messages if session else []

    async def say(self, kept, **place):
        shown = [each.text for each in kept]
        dropped = [each for each in self.asked if each not in shown]
        again = dropped and self.random.random() < 0.6
        text = self.random.choice(dropped[-4:]) if again else self.fresh("pay", "confirm", "delegate", "chat")
        result = await self.agent.run(text, session_id=self.session_id, **place)
        if result.approval_requests and self.random.random() < 0.6:
            result = await self.agent.resume(result.run_id, approve(result), session_id=self.session_id)
        assert result.status in ("completed", "waiting_for_approval"), result.error
        assert await said(self.agent, self.session_id) == [*[m.text for m in kept if m.role == "user"], text]
        self.runs.append(result.run_id)

    async def prompt(self):
        await self.say(await self.messages())

    async def near_edit(self, among=slice(-2, None)):
        messages = await self.messages()
        places = [index for index, each in enumerate(messages) if each.role == "user"][among]
        if places:
            index = self.random.choice(places)
            await self.say(messages[:index], replacing=messages[index].message_id)

    async def far_edit(self):
        await self.near_edit(slice(None))

    async def go_back(self):
        if self.runs:
            run_id = self.random.choice(self.runs)
            await self.say(await self.messages(run_id=run_id), after_run=run_id)

    async def hold(self, agent):
        """Starts a run, and returns when it is in the middle of a payment."""
        self.held, self.entered = asyncio.Event(), asyncio.Event()
        run = await agent.stream(self.fresh("pay", "delegate"), session_id=self.session_id)
        await until(self.entered.is_set)
        held, self.held = self.held, None
        self.runs.append(run.run_id)
        return run, held

    async def steer(self, *, stopping=False):
        (run, held), text = await self.hold(self.agent), self.fresh("chat", "pay")
        for _ in range(2):
            await self.agent.stream(
                text, session_id=self.session_id, run_id=run.run_id + text, on_busy="steer"
            )
        await self.agent.stop(run.run_id) if stopping else held.set()
        assert (await run.result()).status == ("cancelled" if stopping else "completed")
        assert (await said(self.agent, self.session_id)).count(text) == 1

    async def stop(self):
        await self.steer(stopping=True)

    async def crash(self):
        """From the middle of a payment on, nothing that the run writes reaches its journal."""
        doomed = self.new_agent(checkpoint := self.sqlite.open(), lease_ttl=0.5)
        run, _ = await self.hold(doomed)

        async def lost(*args, **options):
            raise RuntimeError("The process has died.")

        async def orphaned():
            return (await self.agent.get_run(run.run_id)).status == "orphaned"

        checkpoint.store.append = lost
        await doomed.close(0)
        await until(orphaned)
        if self.random.random() < 0.5:
            await self.near_edit(slice(-1, None))
        else:
            await self.agent.recover(run.run_id, session_id=self.session_id)

    async def fork(self):
        if users := [each.message_id for each in await self.messages() if each.role == "user"]:
            source, before = self.session_id, self.random.choice([None, users[-1]])
            self.session_id, self.runs = f"{source}+", []
            await self.agent.fork_session(source, self.session_id, before=before)

    async def paged(self):
        found, cursor = [], None
        while True:
            page = await self.agent.get_messages(self.session_id, limit=7, cursor=cursor)
            found += page.items
            if (cursor := page.next_cursor) is None:
                return found[::-1]

    async def play(self):
        """Gives the requests that the provider got."""
        start, self.provider.script = len(self.provider.requests), self.script
        for move in self.random.sample(MOVES * ROUNDS, len(MOVES) * ROUNDS):
            await getattr(self, move)()
            if not self.warm:
                await self.agent.close()
                self.agent = self.new_agent()
            assert [number for number, times in Counter(self.paid).items() if times > 1] == [], move
            assert await self.paged() == await self.messages(), move
        return self.provider.requests[start:]


@pytest.mark.parametrize("seed", [1, 2])
async def test_no_mix_repeats_an_effect_and_a_restart_changes_no_request(seed, dock, provider, sqlite):
    warm, restarted = [await Player(seed, dock, provider, sqlite, warm=each).play() for each in (True, False)]
    for one, other in zip(warm, restarted, strict=True):
        assert one == other
    assert [text for text in ("Gist.", "was edited at this point") if text not in str(warm)] == []
