"""The hub, open on live sample sessions. Run it with `make demo-hub`.

A support agent is attached to the hub, and two coding agents report to it through wrapped Anthropic clients.
Every model is scripted, every figure is made up, and no tool touches anything. Nothing is kept.
"""

import argparse
import asyncio
import json
import logging
import random
import socket
import tempfile
import webbrowser
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Any

import httpx2
import uvicorn
from anthropic import AsyncAnthropic
from starlette.middleware.trustedhost import TrustedHostMiddleware

from agentdock import AgentDock, tool
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_contracts import ReasoningPart, Usage
from agentdock_hub import Attached, Hub, Reviewer
from agentdock_models import RecordedRequest, ScriptedModel, ScriptedReply
from agentdock_sdk import AgentDockHub, HubError

MODELS = ["claude-sonnet-4-6", "claude-opus-4-6", "claude-haiku-4-5"]
PAST = 100
PAST_WORK = {
    ("storefront", "coding-agent"): [
        "Speed up product search",
        "Add tests for the cart",
        "Upgrade the linter",
    ],
    ("billing", "coding-agent"): ["Round tax on invoices", "Retry failed webhooks", "Split the export job"],
    ("reports", "research"): ["Summarize this week's reviews", "Compare shipping rates"],
}
BEFORE = """def load_session(token: str) -> Session | None:
    session = store.get(token)
    if session is None:
        return None
    if session.expires_at < datetime.now():
        return None
    return session
"""
AFTER = """def load_session(token: str) -> Session | None:
    session = store.get(token)
    if session is None:
        return None
    if session.expires_at <= datetime.now(UTC):
        store.delete(token)
        return None
    return session
"""
# For each task: its project, and turns of reasoning, text, a tool with its input, and that tool's result.
TASKS: dict[str, tuple[str, list[tuple[str, str, str, dict[str, Any], str]]]] = {
    "Fix sessions that expire early": (
        "storefront",
        [
            (
                "Only users east of UTC are affected, which points at a naive datetime.",
                "I'll read the code that checks expiry.",
                "Read",
                {"file_path": "src/auth/sessions.py"},
                BEFORE,
            ),
            (
                "",
                "Expiry is stored in UTC but compared with local time. I'll fix the comparison.",
                "Edit",
                {"file_path": "src/auth/sessions.py", "old_string": BEFORE, "new_string": AFTER},
                "Edited.",
            ),
            ("", "Now the tests.", "Bash", {"command": "pytest tests/auth -q"}, "14 passed"),
        ],
    ),
    "Add an index on invoices": (
        "billing",
        [
            ("", "Let me find the slow query.", "Grep", {"pattern": "FROM invoices"}, "src/export.py:41"),
            (
                "The table is large, so the index must be built without a lock.",
                "The export filters on due_at, which has no index.",
                "Bash",
                {
                    "command": "psql \"$DATABASE_URL\" -c 'CREATE INDEX CONCURRENTLY ON invoices (due_at)'",
                    "description": "Build the index without locking the table",
                },
                "CREATE INDEX",
            ),
        ],
    ),
}


@tool
def find_order(order_id: str) -> dict[str, Any]:
    """Look up an order."""
    return {"order_id": order_id, "item": "desk lamp", "paid": 40.0, "status": "delivered"}


@tool(requires_approval=True)
def refund(order_id: str, amount: float, notify_customer: bool = True) -> str:
    """Refund an order."""
    return f"Refunded {amount:.2f} on {order_id}."


def support_script(request: RecordedRequest) -> ScriptedReply:
    usage = Usage(input_tokens=900 + 150 * len(request.messages), output_tokens=80, cost=0.004)
    last = request.messages[-1].content[-1]
    if last.type != "tool-result":
        thought = ReasoningPart(text="I need the order before I can promise anything.")
        return [thought, "Let me look that up.", ScriptedModel.call("find_order", {"order_id": "A17"}), usage]
    if last.name == "refund":
        return ["The refund was declined." if last.error_code else "I have refunded 40 dollars.", usage]
    if "broken" in request.messages[0].text:
        call = ScriptedModel.call("refund", {"order_id": "A17", "amount": 40})
        return ["I'm sorry about the lamp. I'll ask for a full refund.", call, usage]
    return [
        "Your desk lamp has been delivered. The carrier left it at the front desk of the building.",
        usage,
    ]


async def support_desk(agent: AgentDock) -> None:
    prompt = "My lamp, order A17, arrived broken."
    await agent.run(prompt, session_id="ticket-4810", session_namespace="shop", principal="customer-17")
    for ticket in count(4811):
        await agent.run("Where is order A17?", session_id=f"ticket-{ticket}", session_namespace="shop")
        await asyncio.sleep(20)


async def messages_endpoint(request: httpx2.Request) -> httpx2.Response:
    """Stands in for Anthropic's API."""
    body = json.loads(request.content)
    turns, turn = TASKS[body["messages"][0]["content"]][1], len(body["messages"]) // 2
    content: list[dict[str, Any]] = [{"type": "text", "text": "That's done."}]
    if turn < len(turns):
        thinking, text, name, input, _ = turns[turn]
        content = [{"type": "thinking", "thinking": thinking, "signature": ""}] if thinking else []
        content += [{"type": "text", "text": text}]
        content += [{"type": "tool_use", "id": f"toolu_{turn}", "name": name, "input": input}]
    await asyncio.sleep(0.5)
    usage = {"input_tokens": 1400 + 600 * turn, "output_tokens": 260, "cache_read_input_tokens": 9000 * turn}
    reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "usage": usage}
    stop_reason = "tool_use" if turn < len(turns) else "end_turn"
    return httpx2.Response(200, json={**reply, "content": content, "stop_reason": stop_reason})


async def coding_agent(url: str, key: str, task: str) -> None:
    """Does its task, and starts over a while after it is approved, rejected or stopped."""
    scripted = httpx2.AsyncClient(transport=httpx2.MockTransport(messages_endpoint))
    with AgentDockHub(api_key=key, base_url=url, require_approval=True, approval_timeout=1800) as hub:
        client = hub.wrap_anthropic(AsyncAnthropic(api_key="unused", http_client=scripted))
        while True:
            with suppress(HubError):
                async with client.with_session(agent_type="coding-agent", name=task):
                    messages: list[Any] = [{"role": "user", "content": task}]
                    for *_, output in TASKS[task][1]:
                        reply = await client.messages.create(
                            model=MODELS[0], max_tokens=1024, messages=messages
                        )
                        (call,) = [block for block in reply.content if block.type == "tool_use"]
                        result = {"type": "tool_result", "tool_use_id": call.id, "content": output}
                        messages.append({"role": "assistant", "content": reply.content})
                        messages.append({"role": "user", "content": [result]})
                    await client.messages.create(model=MODELS[0], max_tokens=1024, messages=messages)
            await asyncio.sleep(15)


def past_session(dice: random.Random, number: int) -> tuple[str, list[dict[str, Any]]]:
    """A project, and the events that a client would have sent to it."""
    (project, agent_type), names = dice.choice(list(PAST_WORK.items()))
    name, (model,) = dice.choice(names), dice.choices(MODELS, [5, 2, 3])
    call = {"type": "cost_recorded", "model": model, "inputTokens": dice.randrange(8_000, 60_000)}
    call |= {"outputTokens": dice.randrange(500, 6_000), "cacheReadTokens": dice.randrange(150_000)}
    ending = {"status": "failed", "error": "The API is overloaded."} if number % 11 == 4 else {}
    said: dict[str, Any] = {"type": "text", "text": "This is a sample session."}
    events: list[dict[str, Any]] = [
        {"type": "session_started", "name": name, "agentType": agent_type},
        {"type": "prompt", "text": f"{name}."},
        *[said, call] * dice.randrange(2, 9),
        {"type": "session_ended", "status": "done", **ending},
    ]
    at = (datetime.now(UTC) - timedelta(days=30 * (number / PAST) ** 1.3, minutes=9)).isoformat()
    return project, [{"sequence": index, "at": at, **each} for index, each in enumerate(events, 1)]


async def report_past_month(url: str, keys: dict[str, str]) -> None:
    """Sessions for the charts."""
    dice, turns = random.Random(7), asyncio.Semaphore(10)

    async def report(id: str, project: str, events: list[dict[str, Any]]) -> None:
        headers = {"Authorization": f"Bearer {keys[project]}"}
        async with turns:
            reply = await http.post(f"/sessions/{id}/events", json={"events": events}, headers=headers)
        reply.raise_for_status()

    async with httpx2.AsyncClient(base_url=f"{url}/api/v1", trust_env=False, timeout=60) as http:
        await asyncio.gather(*[report(f"sample-{each}", *past_session(dice, each)) for each in range(PAST)])


async def main(folder: str, listener: socket.socket, *, open_browser: bool) -> None:
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    agent = AgentDock(ScriptedModel(support_script, delay=0.08), tools=[find_order, refund])
    support = Attached(
        agent, context_for=lambda principal, namespace: None, namespaces_for=lambda _: ["shop"]
    )
    hub = Hub(
        SqliteCheckpoint(f"{folder}/hub.sqlite"),
        agents={"support": support},
        # Anyone on this machine is the reviewer, which will do only for sample data.
        reviewer_for=lambda request: Reviewer(name="reviewer", projects=["*"]),
    )
    app = TrustedHostMiddleware(hub, ["127.0.0.1", "localhost"])
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    # After Ctrl-C, the clients would warn that the hub has gone.
    logging.basicConfig()
    logging.root.handlers[0].addFilter(lambda _: not server.should_exit)
    async with agent, hub, asyncio.TaskGroup() as group:
        serving = group.create_task(server.serve([listener]))
        keys = {project: await hub.keys.create(project) for project, _ in PAST_WORK}
        work = [coding_agent(url, keys[project], task) for task, (project, _) in TASKS.items()]
        agents = [group.create_task(each) for each in (support_desk(agent), *work)]
        await report_past_month(url, keys)
        print(f"The hub is at {url}/ with sample sessions. Ctrl-C ends it.", flush=True)
        if open_browser:
            await asyncio.to_thread(webbrowser.open, url)
        await serving
        for each in agents:
            each.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The hub, open on live sample sessions.")
    parser.add_argument("--port", type=int, default=0, help="default: any free one")
    parser.add_argument("--no-browser", action="store_true")
    options = parser.parse_args()
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory() as temporary,
        socket.create_server(("127.0.0.1", options.port)) as port,
    ):
        asyncio.run(main(temporary, port, open_browser=not options.no_browser))
