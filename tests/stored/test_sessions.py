"""The runtime's sessions, as releases stored them."""

import pytest

from agentdock_models import ScriptedModel
from support.agents import approve, call, codes, collect
from support.native import as_user, hosted
from support.recordings import assert_whole

from .recorders.sessions import NAMESPACES, at, desk, read


@pytest.fixture
async def facts(stored):
    return await stored.restore("sessions")


async def test_sessions_open_whole(stored, facts):
    async with desk(stored.open()) as agent:
        assert_whole(await read(agent), facts["shown"])


async def test_waiting_approvals_resume_with_their_options_summary_and_child(stored, facts):
    model, effects = ScriptedModel(["Prose.", "true", "Done."]), []
    async with desk(stored.open(), model, ["Refunded."], effects) as agent:
        results = []
        for run_id in ("delegating", "waiting"):
            run = await agent.get_run(run_id, session_namespace="acme")
            results.append(await agent.resume(run_id, approve(run), **at(run.session_id)))
        assert not (await agent.list_runs(status="waiting_for_approval", session_namespace="acme")).items

    assert [(each.status, each.tool_errors) for each in results] == [("completed", [])] * 2
    assert (results[0].output, results[1].text) == (True, "Done.")
    assert effects == [("refund", "A17", 2**70)] * 2
    assert model.requests[0].system_prompt.startswith("Be brief.")
    assert model.requests[0].messages[0].text.endswith("The gist.")


async def test_an_orphan_recovers_without_repeating_its_tool_and_kept_values_remain(stored, facts):
    replies, effects = ["I'll check.", call("add_to_basket", {"item": "milk"}), "Added."], []
    async with desk(stored.open(), replies, effects=effects) as agent:
        recovered = await agent.recover("orphaned", **at("payment"))
        added = await agent.run("Milk too.", principal="ann", **at("basket"))

    assert (recovered.status, codes(recovered), effects) == ("completed", ["tool_outcome_unknown"], [])
    assert added.tool_results[0].output == ["tea", "milk"]


async def test_users_find_their_sessions_over_http(stored, facts):
    async with desk(stored.open()) as agent, hosted(agent) as http:
        for user, own in {"ann": {"delegated", "basket", "payment"}, "bob": {"refund"}}.items():
            listed = (await http.get("/sessions", headers=as_user(user))).json()["items"]
            assert {each["sessionId"] for each in listed} == own
            for session_id in own:
                assert (await http.get(f"/sessions/{session_id}", headers=as_user(user))).json()["messages"]


async def test_deleting_sessions_removes_their_children_kept_values_and_graph_checkpoints(stored, facts):
    async with desk(checkpoint := stored.open()) as agent:
        assert len(await collect(checkpoint.saver.alist(None))) == facts["graph_checkpoints"]
        for namespace in NAMESPACES:
            for session in facts["shown"][str(namespace)]["listed"]:
                assert await agent.delete_session(**at(session["session_id"], namespace))
            assert not (await agent.list_runs(session_namespace=namespace)).items
        assert not await collect(checkpoint.saver.alist(None))

    if stored.database:
        left = stored.database.dump()
        assert not [text for text in (b"A17", b'"tea"', b"delegating") if text in left]


async def test_sessions_have_pages_and_titles_and_can_be_forked(stored, facts):
    async with desk(stored.open(), lambda request: "Hello.") as agent:
        listed = (await agent.list_sessions(session_namespace="acme")).items
        assert {each.session_id: each.title for each in listed}["basket"] == "Tea, please."
        for name in [each.session_id for each in listed]:
            session = await agent.get_session(**at(name))
            assert (await agent.get_messages(**at(name))).items == session.messages[::-1]
            await agent.update_session(**at(name), title="Renamed")
            copy = await agent.fork_session(name, f"{name}+", session_namespace="acme")
            result = await agent.run("Hi.", **at(copy.session_id))
            ended = [each for each in session.messages if each.run_id != session.open_run_id]
            assert (await agent.get_session(**at(copy.session_id))).messages == ended + result.messages
            assert (copy.title, copy.owner, result.text) == ("Renamed", session.owner, "Hello.")


async def test_an_edit_repeats_no_call_that_a_release_made(stored, facts):
    replies, effects, results = [call("add_to_basket", {"item": "tea"}), "Ok.", call("charge"), "Ok."], [], []
    async with desk(stored.open(), replies, effects=effects) as agent:
        for name in ("basket", "payment"):
            first = (await agent.get_session(**at(name))).messages[0]
            results.append(await agent.run(first.text, replacing=first.message_id, **at(name)))

    assert results[0].tool_results[0].output == ["tea"]
    assert (codes(results[1]), effects) == (["tool_outcome_unknown"], [])
