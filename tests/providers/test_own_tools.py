"""The work of a provider's own tools, as a run's events tell it."""

import pytest

from agentdock import AgentDock, Middleware
from agentdock_contracts import reduce_agent_events
from support.provider import CUT, HANG, Raw
from support.provider.anthropic import block

SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "rain"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
BEGUN = {"type": "web_search_call", "id": "ws_1", "status": "in_progress"}


def told(events):
    return [event.type.removeprefix("message.") for event in events if event.type.startswith("message.")]


@pytest.mark.parametrize(
    ("wire", "steps", "name"),
    [
        ("anthropic", block(5, SEARCH), "server_tool_use"),
        (
            "responses",
            [Raw({"type": "response.output_item.added", "output_index": 5, "item": BEGUN})],
            "web_search_call",
        ),
    ],
)
async def test_a_search_is_told_while_it_runs_and_again_in_a_replay(provider, wire, steps, name):
    provider.queue(["Looking", *steps, HANG, "Rain"])
    async with AgentDock(provider.model(wire=wire)) as agent:
        handle, events = await agent.stream("Weather?", session_id="s"), []
        async for event in handle:
            events.append(event)
            if event.type == "message.part.added":
                (so_far,) = reduce_agent_events(events).messages
                assert (so_far.text, so_far.content[1].name) == ("Looking", name)
                provider.release()
        assert [event async for event in agent.events(handle.run_id, session_id="s")] == events
    assert told(events) == ["started", "part.delta", "part.added", "part.delta", "completed"]


async def test_a_message_that_had_only_a_search_is_ended_when_the_run_fails(provider):
    provider.queue([*block(0, SEARCH), CUT], "Hello")
    async with AgentDock(provider.model(wire="anthropic", max_retries=0)) as agent:
        events = [event async for event in await agent.stream("Weather?", session_id="s")]
        assert (told(events), reduce_agent_events(events).messages) == (
            ["started", "part.added", "completed"],
            [],
        )
        assert (await agent.run("Hi", session_id="s")).text == "Hello"


async def test_a_middleware_that_holds_text_back_holds_the_search_too(provider):
    class Hold(Middleware):
        async def wrap_model(self, request, run, call_next):
            return await call_next(request, stream=False)

    provider.queue([*block(5, SEARCH), *block(6, FOUND), "Rain"])
    async with AgentDock(provider.model(wire="anthropic"), middleware=[Hold()]) as agent:
        events = [event async for event in await agent.stream("Weather?", session_id="s")]
    assert told(events) == ["started", "part.delta", "completed"]
