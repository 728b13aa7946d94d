import json

import pytest

from agentdock import InvalidArgumentError, tool
from agentdock_models import ScriptedModel
from agentdock_toolkit.advanced import Guardrails, Reflection, length_guard, reflecting
from support.agents import call
from support.provider import WIRES, Call, Think


@tool
def look() -> str:
    """Look."""
    return "seen"


@pytest.fixture(params=["middleware", "model"])
def reflective(request, dock):
    """Makes an agent that reflects, in either of the two ways."""

    def make(model, reflection, **options):
        if request.param == "model":
            return dock(reflecting(model, reflection), look, **options)
        return dock(model, look, middleware=[reflection], **options)

    return make


@pytest.mark.parametrize(
    ("reflection", "reflects"),
    [
        (Reflection(), [0, 1, 1, 1, 1]),
        (Reflection(strategy="periodic"), [0, 0, 0, 1, 0]),
        (Reflection(strategy="periodic", every=2), [0, 0, 1, 0, 1]),
        (Reflection(strategy="none"), [0, 0, 0, 0, 0]),
    ],
)
async def test_the_model_is_asked_to_reflect_on_the_same_steps_of_each_run(reflective, reflection, reflects):
    model = ScriptedModel([*[call("look")] * 4, "Done."] * 2)
    agent = reflective(model, reflection, defaults={"system_prompt": "Be brief."})
    for _ in range(2):
        assert (await agent.run("Go.", session_id="s")).text == "Done."
    assert ["<reflection>" in request.messages[-1].text for request in model.requests] == reflects * 2
    assert {request.system_prompt for request in model.requests} == {"Be brief."}
    assert "reflection" not in (await agent.get_session("s")).model_dump_json()


async def test_each_request_extends_the_one_before_also_after_a_restart(reflective, sqlite):
    model = ScriptedModel([call("look"), call("look"), "Done.", "Again."])
    for _ in range(2):
        await reflective(model, Reflection(), checkpoint=sqlite.open()).run("Go.", session_id="s")
    last = model.requests[-1].messages
    assert all(request.messages == last[: len(request.messages)] for request in model.requests)


@pytest.mark.parametrize("wire", WIRES)
async def test_every_provider_takes_the_note(dock, provider, wire):
    provider.queue([Think("Hm."), Call("look"), Call("look")], [Think("So."), Call("look")], "Done.")
    agent = dock(provider.model(wire=wire), look, middleware=[Reflection(prompt="What now?")])
    assert (await agent.run("Go.", session_id="s")).text == "Done."
    assert [json.dumps(body).count("What now?") for body in provider.requests] == [0, 1, 2]
    assert '"system"' not in json.dumps(provider.requests)


async def test_input_guards_dont_take_the_note_for_a_prompt(dock):
    options = Guardrails(input=[length_guard(max_chars=5)]).options(middleware=[Reflection()])
    agent = dock([call("look"), "Done."], look, **options)
    assert (await agent.run("Go.", session_id="s")).text == "Done."


@pytest.mark.parametrize(
    "options", [{"strategy": "often"}, {"every": 2}, {"strategy": "periodic", "every": 0}, {"prompt": " "}]
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(InvalidArgumentError):
        Reflection(**options)
