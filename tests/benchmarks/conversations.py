"""Whether opening a chat, editing it and listing chats cost more as there is more stored, on SQLite.

cd tests && ../.venv/bin/python -m benchmarks.conversations [SESSIONS]
"""

import asyncio
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

from agentdock import AgentDock, open_checkpoint
from agentdock.journal.codec import encode_commit
from agentdock.journal.entries import Ended, RunOpened
from agentdock.sessions.catalog import SESSIONS, Address, Head
from agentdock_models import ScriptedModel

ROUNDS, PAGE, REPLY = 21, 50, "Words. " * 40


def agent_on(path):
    return AgentDock(ScriptedModel(lambda request: REPLY), checkpoint=open_checkpoint(f"sqlite:///{path}"))


async def timed(work):
    began = time.process_time()
    result = await work
    return (time.process_time() - began) * 1000, result


async def compare(title, cases):
    """`cases` has two functions by name, which take turns. Each gives its milliseconds."""
    rounds = [[await case() for case in cases.values()] for _ in range(ROUNDS)]
    small, large = map(median, zip(*rounds, strict=True))
    first, second = cases
    print(
        f"{title}: {first} {small:.2f} ms, {second} {large:.2f} ms of CPU, {large / small:.2f}x", flush=True
    )


async def grow(agent, session_id, turns):
    """The last 50 turns are real runs. Importing the others saves time."""
    turn = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": REPLY}]
    if turns > 50:
        await agent.import_session(session_id, turn * (turns - 50))
    for _ in range(50):
        await agent.run("Go on.", session_id=session_id)


async def newest_messages(path):
    async with agent_on(path) as agent:
        await grow(agent, "short", 50)
        await grow(agent, "long", 5000)

    async def read(session_id):
        async with agent_on(path) as stranger:
            await stranger.get_messages("none")  # Connects.
            spent, page = await timed(stranger.get_messages(session_id, limit=PAGE))
        assert len(page.items) == PAGE
        return spent

    await compare("Newest messages", {"50 turns": lambda: read("short"), "5,000": lambda: read("long")})


async def edits(path):
    async with agent_on(path) as agent:
        await grow(agent, "s", 99)

        async def turn(*, edit):
            prompt = (await agent.get_messages("s", limit=2)).items[-1]
            replacing = prompt.message_id if edit else None
            spent, result = await timed(agent.run("Go on.", session_id="s", replacing=replacing))
            assert result.text == REPLY
            return spent

        await compare(
            "From turn 100", {"a turn": lambda: turn(edit=False), "an edit": lambda: turn(edit=True)}
        )


async def fill(path, count):
    """Writes sessions straight to the store, which is several times quicker than running them."""
    opened = RunOpened(run_id="r", uid="u", prompt=[], options={})
    records = encode_commit([opened, Ended(status="completed")], 0)

    async def add(number):
        address, now = Address(session_id=f"s{number}"), time.time()
        head = Head(address=address, created_at=now, updated_at=now, principal="ann", title="A chat")
        lease, _ = await checkpoint.store.acquire(SESSIONS, address.key, 600)
        assert await checkpoint.store.append(lease, 0, records, content=head.content(None), release=True)

    async with open_checkpoint(f"sqlite:///{path}") as checkpoint:
        for start in range(0, count, 500):
            await asyncio.gather(*map(add, range(start, min(start + 500, count))))


async def sidebar(folder, count):
    await fill(f"{folder}/few", 100)
    await fill(f"{folder}/many", count)

    async def read(agent):
        spent, page = await timed(agent.list_sessions(principal="ann", limit=PAGE))
        assert len(page.items) == PAGE
        return spent

    async with agent_on(f"{folder}/few") as few, agent_on(f"{folder}/many") as many:
        await compare(
            "A sidebar's page", {"100 sessions": lambda: read(few), f"{count:,}": lambda: read(many)}
        )


async def main(sessions):
    with TemporaryDirectory() as folder:
        await newest_messages(f"{folder}/messages")
        await edits(f"{folder}/edits")
        await sidebar(folder, sessions)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))
