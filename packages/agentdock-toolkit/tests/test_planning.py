import asyncio
import json

import pytest

from agentdock import ToolError
from agentdock_toolkit import planning_tools, progress_tools
from agentdock_toolkit.editing import edit
from agentdock_toolkit.workspace import Workspace
from support.agents import call


@pytest.fixture
def plan(ask, sqlite):
    """Each call is made by a new agent, as after a restart."""
    return lambda action, **input: ask(
        planning_tools(), "plan", checkpoint=sqlite.open(), action=action, **input
    )


@pytest.fixture
def progress(project):
    return progress_tools(Workspace(project))


async def test_a_plan_survives_a_restart_and_belongs_to_its_session(plan):
    await plan("create", title="Fix", steps=["Find", "Edit"])
    await plan("add", steps=["Test", "Edit"])
    await plan("update", step_name="Find", status="completed")
    await plan("update", step_name="2", note="In a.py")
    assert await plan("view") == (
        "Fix: 1 of 3 completed\n1. [completed] Find\n2. [pending] Edit (In a.py)\n3. [pending] Test"
    )
    assert await plan("view", session_id="../other") == "There is no plan yet."
    assert await plan("create", steps=["Anew"]) == "Plan: 0 of 1 completed\n1. [pending] Anew"


async def test_a_plan_is_deleted_with_its_session(plan, dock, sqlite):
    await plan("create", steps=["Find"])
    await dock([], checkpoint=sqlite.open()).delete_session("s")
    assert await plan("view") == "There is no plan yet."


@pytest.mark.parametrize(
    ("action", "input", "cause"),
    [
        ("create", {}, "Give steps"),
        ("add", {"steps": [str(n) for n in range(100)]}, "at most 100"),
        ("add", {"steps": ["Edit"], "status": "completed"}, "add doesn't take status"),
        ("update", {"step_name": "Find"}, "status or note"),
        ("update", {"step_name": "Fnid", "status": "completed"}, "1. [pending] Find"),
    ],
)
async def test_a_wrong_call_leaves_the_plan_as_it_was(plan, action, input, cause):
    before = await plan("create", steps=["Find"])
    assert cause in (await plan(action, **input)).message
    assert await plan("view") == before


async def test_thoughts_can_be_revised_and_branched(ask):
    def think(number, more, **input):
        fields = {"thought_number": number, "total_thoughts": 2, "next_thought_needed": more}
        return ask(planning_tools(), "deep_reasoning", thought="Hm.", **fields, **input)

    assert await think(2, True, revises_thought=1) == "Thought 2 of 2, revising thought 1. Go on."
    assert await think(3, False, branch_from_thought=1, branch_id="b") == (
        "Thought 3 of 3, on branch b, branching from thought 1. Now act on your conclusion."
    )
    assert "must be less" in (await think(2, True, revises_thought=2)).message


async def test_progress_is_kept_in_the_workspace(progress, ask, project):
    assert await ask(progress, "progress_read") == {"counts": {}, "features": [], "log": []}
    await asyncio.gather(*(ask(progress, "progress_update", feature_id=f"f{n}") for n in range(5)))
    await ask(progress, "progress_update", feature_id="f1", name="Login", status="completed", action="Did it")

    read = await ask(progress, "progress_read")

    assert read["counts"] == {"pending": 4, "completed": 1}
    assert [each["name"] for each in read["features"] if each["id"] == "f1"] == ["Login"]
    assert [each["action"] for each in read["log"]] == ["Did it"]
    assert [file.name for file in project.iterdir()] == ["progress.json"]
    assert "Give feature_id" in (await ask(progress, "progress_update", status="blocked", action="x")).message


async def test_an_update_keeps_what_a_person_added(progress, ask, project, as_saved):
    by_hand = {
        "owner": "Zoë \ud83d",
        "features": [{"id": 1, "status": "review", "points": 3}],
        "log": [*range(30)],
    }
    (file := project / "progress.json").write_bytes(as_saved(json.dumps(by_hand, indent=2)))

    await ask(progress, "progress_update", feature_id="1", notes="Nearly")

    saved = json.loads(file.read_bytes())
    saved["features"][0].pop("updated_at")
    assert saved == {**by_hand, "features": [{"id": 1, "status": "review", "points": 3, "notes": "Nearly"}]}
    assert (await ask(progress, "progress_read"))["more"] == "10 earlier actions are in progress.json."


@pytest.mark.parametrize("text", ['{"features": [', "[]", "null", '{"level": 3}', '{"features": [{}]}'])
async def test_a_damaged_progress_file_is_reported_and_never_overwritten(progress, ask, project, text):
    (file := project / "progress.json").write_text(text)
    for failure in (await ask(progress, "progress_read"), await ask(progress, "progress_update", action="x")):
        assert f"{file}: " in failure.message
    assert file.read_text() == text


@pytest.mark.parametrize("target", ["../outside.json", ".env", ".agent-sdk.json"])
async def test_the_progress_file_cant_be_a_link(progress, ask, project, target):
    (project / "progress.json").symlink_to(target)
    for failure in (await ask(progress, "progress_read"), await ask(progress, "progress_update", action="x")):
        assert "is a link" in failure.message
    assert not (project / target).exists()


def test_a_link_that_appears_during_an_update_isnt_followed(project):
    file = project / "progress.json"

    def change(text):
        file.symlink_to("../outside.json")
        return "{}"

    with pytest.raises(ToolError, match="links"):
        edit(file, change, home=project.parent, workspace=Workspace(project))
    assert not (project / "../outside.json").exists()


async def test_a_protected_progress_file_needs_approval(project, dock):
    tools = progress_tools(Workspace(project, protected=["progress.json"]))
    result = await dock([call("progress_update", {"action": "x"})], *tools).run("Go.", session_id="s")
    assert result.status == "waiting_for_approval"
