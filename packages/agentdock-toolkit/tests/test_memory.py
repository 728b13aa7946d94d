import asyncio
import sys
from datetime import date

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentdock import InvalidArgumentError
from agentdock_toolkit import Memory, memory_tools
from agentdock_toolkit.workspace import Workspace
from support.agents import approve, call

NOTES = """\
# Notes by hand

* Deploys go out on Tuesdays
  unless it's a holiday.
  - Ask the café team first.
* The database is Postgres 16

A paragraph about 数据库备份.

```sh
# not a heading

- not an item
```
"""


@pytest.fixture
def memory(project):
    memory = Memory("bot", Workspace(project))
    memory.folder.mkdir(parents=True)
    return memory


@pytest.fixture
def tools(memory):
    return memory_tools(memory)


async def test_what_is_remembered_is_in_the_next_conversations_prompt(toolkit_agent, home, tmp_path):
    calls = [
        call("remember", {"text": "We use Postgres.", "is_decision": True}),
        call("remember", {"text": "Answer in French.", "is_preference": True}),
        call("update_context", {"summary": "Halfway through the migration."}),
    ]
    (home / "identity.md").write_text("I am the night shift.")
    agent = toolkit_agent([calls, "Noted."])
    waiting = await agent.run("Note this.")
    assert (await agent.resume(waiting.run_id, approve(waiting))).tool_errors == []

    def knows(conversation):
        texts = ["night shift", "in French", "- We use Postgres", f"{date.today()}: We use", "Halfway"]
        return [text in conversation.get_system_prompt() for text in texts]

    assert knows(agent) == [True, False, False, False, False]
    assert knows(agent.conversation()) == knows(toolkit_agent()) == [True] * 5
    (other := tmp_path / "elsewhere" / "project").mkdir(parents=True)
    for stranger in (toolkit_agent(name="Bot"), toolkit_agent(workspace_root=other)):
        assert knows(stranger) == [True, False, False, False, False]


async def test_a_recorded_preference_stays_with_its_agent_and_a_persons_reaches_all(toolkit_agent, home):
    (home / "preferences.md").write_text("- Be brief.\n")
    calls = [
        call("remember", {"text": "Acme pays late.", "is_preference": True}),
        call("forget", {"fact": "Be brief.", "is_preference": True}),
    ]
    acme = toolkit_agent([calls, "Noted."], name="acme")
    waiting = await acme.run("Note this.")
    await acme.resume(waiting.run_id, approve(waiting))

    other = toolkit_agent([call("recall", {"query": "acme"}), "None."], name="other")
    prompts = [acme.conversation().get_system_prompt(), other.get_system_prompt()]
    assert [("Be brief" in each, "pays late" in each) for each in prompts] == [(True, True), (True, False)]
    assert (await other.run("Recall.")).tool_results[0].output == {"entries": []}


async def test_an_agent_with_its_own_home_keeps_everything_there(toolkit_agent, home, project):
    (home / "identity.md").write_text("I am another's.")
    calls = [
        call("remember", {"text": "A fact.", "is_decision": True}),
        call("update_context", {"summary": "Halfway."}),
        call("progress_update", {"action": "Began."}),
        call("file_read", {"path": "own/identity.md"}),
    ]
    (project / "own").mkdir()
    (project / "own/identity.md").write_text("I am my own.")
    agent = toolkit_agent([calls, "Noted."], home=project / "own")

    assert [error.name for error in (await agent.run("Go.")).tool_errors] == ["file_read"]
    assert ("my own" in agent.get_system_prompt(), "another's" in agent.get_system_prompt()) == (True, False)
    assert agent.memory.path("context").is_relative_to(project / "own")
    assert [file.name for file in home.iterdir()] == ["identity.md"]


async def test_the_context_is_replaced_only_by_a_conversation_that_has_seen_it(memory, toolkit_agent):
    (file := memory.path("context")).write_text("Old\n")
    updates = [call("update_context", {"summary": text}) for text in ("One", "Two", "Three", "Four")]
    agent = toolkit_agent([updates[0], updates[1], "Done.", updates[2], "Done.", updates[3], "Done."])
    assert (await agent.run("Go.")).tool_errors == []

    file.write_text("The user's\n")
    assert "The user's" in (await agent.run("Go.")).tool_errors[0].message
    assert file.read_text() == "The user's\n"

    await agent.run("Go.")
    assert file.read_text() == "Four\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [(b"- a\n- b\r\n- c\n", b"- a\n- b\r\n- c\n- d\n"), (b"- a\r- b\r", b"- a\r- b\r- d\r")],
)
async def test_an_entry_leaves_the_other_lines_ends_as_they_are(memory, tools, ask, before, after):
    memory.path("memory").write_bytes(before)
    await ask(tools, "remember", text="d")
    assert memory.path("memory").read_bytes() == after


@pytest.mark.parametrize("name", ["../../out", "/etc", "..", ".", "a/b", "a\\b", "x\0", "助手", "n" * 999])
def test_no_name_leaves_its_own_folder_in_the_home(project, home, name):
    folder = Memory(name, Workspace(project)).folder
    folder.mkdir(parents=True)
    assert folder.resolve().parents[1] == home / "agents"


def test_an_empty_name_is_refused(project):
    with pytest.raises(InvalidArgumentError, match="name"):
        Memory(" ", Workspace(project))


async def test_an_edit_keeps_every_other_byte_of_a_persons_file(memory, tools, ask, as_saved):
    (file := memory.folder / "Memory.md").write_bytes(as_saved(NOTES))

    found = await ask(tools, "recall", query="when do we deploy?")
    assert [(each["source"], each["text"].split()[-4]) for each in found["entries"]] == [("Memory.md", "the")]
    await ask(tools, "remember", text="Added later")
    assert "Removed from Memory.md" in await ask(tools, "forget", fact="CAFÉ team")

    expected = NOTES.replace(NOTES[NOTES.index("* Deploys") : NOTES.index("* The data")], "")
    assert file.read_bytes().rstrip(b"\n") == as_saved(f"{expected}- Added later\n").rstrip(b"\n")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.lists(st.sampled_from(["x", "\n", "\r\n", "# ", "- ", "```", "  ", "\t", "\x0c", "\u2028", "1. "])))
def test_any_text_is_one_entry_that_forget_takes_out_again(memory, tools, pieces):
    remember, _, _, forget = tools
    memory.path("memory").write_text(NOTES)
    remember(text := f"{''.join(pieces)}fact{''.join(pieces)}")
    remember(text)
    forget(text)
    assert memory.path("memory").read_text() == NOTES


async def test_forget_removes_nothing_unless_one_entry_is_meant(memory, tools, ask):
    for text in ("Port 80", "Port 8080"):
        await ask(tools, "remember", text=text, is_decision=True)

    assert "2 entries" in (await ask(tools, "forget", fact="port")).message
    assert "No entry" in (await ask(tools, "forget", fact="zebra")).message
    assert (await ask(tools, "forget", fact=" ")).code == "tool_input_invalid"
    await ask(tools, "forget", fact="port 80")

    assert memory.path("memory").read_text() == "- Port 8080\n"
    assert memory.path("decisions").read_text().count("Port 80") == 2


async def test_a_preference_changes_only_with_approval(memory, tools, dock, ask):
    file = memory.path("preferences")
    file.write_text("- Short answers\n")
    assert "No entry of memory.md" in (await ask(tools, "forget", fact="short")).message
    changes = [
        call("forget", {"fact": "short", "is_preference": True}),
        call("remember", {"text": "Long answers", "is_preference": True}),
    ]
    agent = dock([changes, "Done."], *tools)

    waiting = await agent.run("Go.", session_id="s")
    assert (len(waiting.approval_requests), file.read_text()) == (2, "- Short answers\n")

    await agent.resume(waiting.run_id, approve(waiting), session_id="s")
    assert file.read_text() == "- Long answers\n"


async def test_forget_shows_entries_that_have_no_spaces(memory, tools, ask):
    memory.path("memory").write_text(f"- 甲{'数据库' * 100}\n- 乙{'数据库' * 100}\n")
    assert "乙数据库" in (await ask(tools, "forget", fact="数据库")).message


async def test_a_file_full_of_code_fences_is_read_once(tools, ask, project):
    (project / "CLAUDE.md").write_text("```x\n- a\n``` `\n" * 60_000 + "```\n- A zebra\n")
    assert (await ask(tools, "recall", query="zebra"))["entries"][0]["text"] == "A zebra"


async def test_a_decision_that_is_made_again_is_logged_again(memory, tools, ask):
    for text in ("Tabs", "Tabs", "Spaces", "Tabs"):
        await ask(tools, "remember", text=text, is_decision=True)
    assert memory.path("decisions").read_text().split()[2::3] == ["Tabs", "Spaces", "Tabs"]


async def test_recall_ranks_entries_of_every_file(memory, tools, ask, project):
    memory.path("memory").write_text(NOTES + "".join(f"- Server {n} has a database\n" for n in range(20)))
    (project / "AGENTS.md").write_text("Back up the Postgres database nightly.")

    found = await ask(tools, "recall", query='nightly "database" OR (postgres*')

    assert [each["source"] for each in found["entries"][:2]] == ["AGENTS.md", "memory.md"]
    assert found["entries"][1]["text"] == "The database is Postgres 16"
    assert (len(found["entries"]), found["more"]) == (10, "12 more match. Use more specific words.")
    assert len((await ask(tools, "recall", query="备份"))["entries"]) == 1
    assert await ask(tools, "recall", query="?!") == {"entries": []}


async def test_an_unreadable_file_is_reported_and_left_alone(memory, tools, ask, toolkit_agent, caplog):
    (file := memory.path("memory")).write_bytes(b"- caf\xe9\n")
    agent = toolkit_agent()
    await agent.init()

    (notice,) = agent.notices
    assert f"{file}: it isn't UTF-8" in notice
    assert notice in caplog.text
    assert "UTF-8" in (await ask(tools, "remember", text="More")).message
    assert "UTF-8" in (await ask(tools, "recall", query="café"))["unreadable"][0]
    assert file.read_bytes() == b"- caf\xe9\n"


async def test_project_notes_fall_back_to_the_workspaces_files(memory, project, toolkit_agent):
    agent = toolkit_agent()
    memory.path("project").write_text("\n")
    for file in (project / "agents.md", project / "CLAUDE.md", memory.path("project")):
        file.write_text(f"Notes in {file.name}")
        prompt = agent.conversation().get_system_prompt()
        assert (f"Notes in {file.name}" in prompt, prompt.count("Notes in")) == (True, 1)


@pytest.mark.parametrize("target", ["../outside.md", ".env"])
async def test_project_notes_cant_link_to_the_outside_or_a_secret(project, toolkit_agent, tools, ask, target):
    (project / target).write_text("hunter2")
    (project / "CLAUDE.md").symlink_to(target)
    (project / "real.md").write_text("Use tabs.")
    (project / "AGENTS.md").symlink_to("real.md")
    agent = toolkit_agent()

    assert "hunter2" not in agent.get_system_prompt()
    assert "Use tabs." in agent.get_system_prompt()
    assert "CLAUDE.md" in agent.notices[0]
    assert (await ask(tools, "recall", query="hunter2"))["entries"] == []


async def test_the_prompt_holds_the_newest_of_a_long_memory_and_recall_the_rest(
    memory, project, toolkit_agent, tools, ask
):
    memory.path("memory").write_text("".join(f"- Fact number {n}.\n" for n in range(20_000)))
    (project / "CLAUDE.md").write_text("First. " + "x" * 500_000)

    prompt = toolkit_agent().get_system_prompt()

    assert len(prompt) < 26_000
    assert ("number 19999." in prompt, "number 123." in prompt, "First." in prompt) == (True, False, True)
    assert prompt.count("with recall") == 2
    assert (await ask(tools, "recall", query="number 17001"))["entries"][0]["text"] == "Fact number 17001."


WRITER = """
import sys
from concurrent.futures import ThreadPoolExecutor
from agentdock_toolkit import Memory, memory_tools
from agentdock_toolkit.workspace import Workspace

remember = memory_tools(Memory("bot", Workspace(sys.argv[1])))[0]
print(flush=True), input()
list(ThreadPoolExecutor(3).map(remember, [f"{sys.argv[2]}{n}" for n in range(30)]))
"""


async def test_processes_that_remember_at_once_lose_nothing(memory, project):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    writers = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", WRITER, project, tag, **pipes)
        for tag in "ab"
    ]
    for writer in writers:
        await writer.stdout.readline()
    await asyncio.gather(*(writer.communicate(b"\n") for writer in writers))

    lines = memory.path("memory").read_text().splitlines()
    assert sorted(lines) == sorted(f"- {tag}{n}" for tag in "ab" for n in range(30))
