"""The client in a real pseudo-terminal."""

import asyncio
import io
import json
import os
import re
import select
import signal
import sys
import time

import pytest
from rich.console import Console

from agentdock_toolkit import load_config
from agentdock_toolkit.cli.terminal import Keyboard
from support.provider import HANG, Call, HttpError, Reply, delta

ASKS = "say why not]"
CTRL_C, CTRL_D = "\x03", "\x04"
HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m\x1b]52;c;b3duZWQ=\x1b\\ [blink]x[/oops] \u202e"
# Colours, erasing, moving and showing the cursor, and the line editor's modes and question.
OWN_SEQUENCES = re.compile(r"\x1b\[(?:[\d;]*m|[0-2]?K|0?J|\d*[ABCD]|\?\d+[hl]|6n)")


def command(text):
    return Call("shell", {"command": text, "outside_sandbox": True})


def prompts(body):
    return [message["content"] for message in body["messages"] if message["role"] == "user"]


def test_a_chat_shows_markdown_as_it_comes_tool_activity_and_usage(terminal, provider, workspace):
    (workspace / "app.py").write_text("".join(f"line_{number} = 1\n" for number in range(20)))
    answer = (
        "# Findings\n\nIt has **twenty** lines.\n\n- one\n- two\n\n```python\nx = 1\n\ny = 2\n```\n\nAnd so "
    )
    usage = {"prompt_tokens": 1200, "completion_tokens": 30, "cost": 0.0125}
    provider.queue(
        ["Let me look.", Call("file_read", {"path": "app.py"})], Reply(answer, HANG, "on.", usage=usage)
    )
    chat = terminal()
    chat.type("What is in app.py?\r")
    chat.see("And so")
    assert "Writing… Ctrl-C stops" in chat.text
    provider.queue("Bye.", "Hello.")
    assert chat.raw.rfind("\x1b[?2004h") > chat.raw.rfind("\x1b[?2004l")
    chat.process.send("\x1b[200~Two\rpasted\x1b[201~")
    provider.release()
    chat.see("1,210 tokens in, 35 out · $0.0125")
    chat.type("\x1b\rlines\r", at="pasted")
    chat.see("so far: 1,220 tokens in")
    chat.type("/new\r")
    chat.type("Hi\r")
    chat.type(CTRL_D)
    assert chat.exit_code() == 0
    assert "Let me look.\n\n✓ file_read app.py\n" in chat.text
    assert "... 17 more lines" in chat.text
    assert (
        "Findings\n\nIt has twenty lines.\n\n • one\n • two\n\n  x = 1\n\n  y = 2\n\nAnd so on.\n"
        in chat.text
    )
    assert "Ctrl-C stops\n" not in chat.text
    assert [prompts(body) for body in provider.requests[2:]] == [
        ["What is in app.py?", "Two\npasted\nlines"],
        ["Hi"],
    ]


def test_ctrl_c_stops_a_reply_a_command_or_a_question_and_keeps_the_conversation(
    terminal, provider, workspace
):
    provider.queue(
        ["Once upon ", HANG],
        command("echo begun; sleep 60"),
        command("touch never"),
        command("touch never"),
        "Still here.",
    )
    chat = terminal()
    chat.type("A story\r")
    chat.see("Once upon")
    chat.process.send(CTRL_C)
    chat.type("Wait\r")
    chat.type("y\r", at=ASKS)
    chat.see("○ shell echo begun; sleep 60\n  begun")
    chat.process.send(CTRL_C)
    chat.type("Touch\r")
    chat.type(CTRL_C, at=ASKS)
    chat.type("Again\r")
    chat.until(lambda: chat.text.endswith(ASKS))
    chat.process.kill(signal.SIGINT)
    chat.type(f"a draft{CTRL_C}")
    chat.type("There?\r")
    chat.see("Still here.")
    chat.type("/exit\r")
    assert chat.exit_code() == 0
    assert chat.text.count("Stopped. The conversation is kept.") == 4
    assert not (workspace / "never").exists()
    assert prompts(provider.requests[-1]) == ["A story", "Wait", "Touch", "Again", "There?"]
    assert provider.requests[-1]["messages"][2]["content"] == "Once upon "


def test_a_reviewer_sees_which_origin_the_browser_asks_for(terminal, provider, workspace):
    # Nothing starts before the approval, so any program will do.
    url, program = "http://127.0.0.1:9/page?q=1", workspace.parent / f"{workspace.name}-bin/chromium"
    program.parent.mkdir()
    program.touch(0o755)
    provider.queue(Call("browser", {"action": "open", "url": url}), "Fine.")
    chat = terminal("Go", PATH=str(program.parent))
    chat.type("n\r", at=ASKS)
    assert chat.exit_code() == 0
    assert f"│ origin: http://127.0.0.1:9\n│ url: {url}\n│ This allows all of the origin" in chat.text


def test_a_reviewer_sees_the_diff_and_all_of_a_command_and_keys_typed_early_approve_nothing(
    terminal, provider, workspace
):
    (workspace / ".git").mkdir()
    (workspace / ".git/config").write_text("[core]\n\tpager = less\n")
    edit = Call("file_edit", {"path": ".git/config", "old_text": "less", "new_text": "more\u200b"})
    sly = "touch hidden #\r\x1b[2Kls \u202e\n" + "echo " + "a b " * 30 + "end"
    provider.queue(["Wait. ", HANG, edit, command(sly)], command("touch hidden" + "\n" * 80 + "ls"), "Fine.")
    chat = terminal("Go")
    chat.see("Wait.")
    chat.process.send("y\ry\r")
    provider.release()
    chat.type("yes\ry\r", at=ASKS)
    chat.see("shell needs approval")
    chat.until(lambda: chat.text.endswith(ASKS))
    assert "│ -   pager = less\n│ +   pager = more\\u200b\n" in chat.text
    assert r"│   1 touch hidden #\r\x1b[2Kls \u202e" in chat.text
    assert "│ outside_sandbox: true\n│ cwd: .\n│ It runs outside the sandbox" in chat.text
    assert re.search(r"│   2 echo (a b )+a\n↪  b (a b )+end", chat.text)
    chat.type("Not that\r", at=ASKS)
    chat.see("Scroll up to read all 87 lines.")
    chat.type("\r", at=ASKS)
    assert chat.exit_code() == 0
    assert "more" in (workspace / ".git/config").read_text()
    assert not (workspace / "hidden").exists()
    assert "Not that" in provider.requests[1]["messages"][-1]["content"]


def test_a_reviewer_is_told_what_a_command_gets_in_the_sandbox(terminal, provider):
    if os.system("bwrap --unshare-all --ro-bind / / true 2>/dev/null"):
        pytest.skip("There is no sandbox here.")
    provider.queue(Call("shell", {"command": "git pull", "network": True, "git": True}), "Fine.")
    chat = terminal("Go")
    chat.type("n\r", at=ASKS)
    assert chat.exit_code() == 0
    assert "It stays in the sandbox, and can send what it reads" in chat.text
    assert "It stays in the sandbox, and can change git's history" in chat.text
    assert "outside the sandbox" not in chat.text


def test_continue_asks_again_and_recovers_a_killed_run_without_repeating_a_command(
    terminal, provider, workspace
):
    provider.queue(command("echo once >> log"), ["Half an ans", HANG], "The whole answer.")
    first = terminal()
    first.type("Log it\r")
    first.type(CTRL_D, at=ASKS)
    assert first.exit_code() == 3

    second = terminal("--continue")
    second.see("command: echo once >> log")
    second.type("y\r", at=ASKS)
    second.see("Half an ans")
    second.process.kill(signal.SIGKILL)

    third = terminal("--continue")
    third.see("The whole answer.")
    third.type(CTRL_D)
    assert third.exit_code() == 0
    assert (workspace / "log").read_text() == "once\n"
    assert "Half an ans" not in json.dumps(provider.requests)

    fourth = terminal("-c")
    fourth.see("> Log it\n\nThe whole answer.\n\n>")


def test_of_two_clients_at_a_sub_agents_question_the_first_decides(terminal, provider, workspace):
    provider.queue(Call("spawn_agent", {"task": "Log it"}), command("echo once >> log"), "Logged.", "Done.")
    first = terminal("Go")
    first.see("command: echo once >> log")
    second = terminal("--continue", TERM="dumb")
    second.see(ASKS)
    first.type("y\r", at=ASKS)
    assert first.exit_code() == 0
    second.type("y\r", at=ASKS)
    second.type(CTRL_D)
    assert second.exit_code() == 0
    assert "\x1b" not in second.raw
    assert re.search(r"\] y\nRun .* was resumed or has ended: it is now\scompleted.\n\n>$", second.text)
    assert (workspace / "log").read_text() == "once\n"


def test_no_escape_sequence_or_markup_takes_effect_whatever_carries_it(terminal, provider, workspace):
    (workspace / f"name{HOSTILE.replace('/', '')}").write_text(HOSTILE)
    (workspace / "skills" / "bad\x1b]0;owned\x07").mkdir(parents=True)
    (workspace / "skills" / "bad\x1b]0;owned\x07" / "SKILL.md").write_text("---\n[\n---\n")
    markdown = (
        " &#27;]0;owned&#7; &#x202e; [a](http://x/%1b]0;owned%07) <http://x/%1b%5d0;owned%07> ![&#27;](u)"
    )
    calls = (
        Call("glob", {"pattern": "name*"}),
        Call("grep", {"pattern": "own"}),
        Call(HOSTILE, {HOSTILE: HOSTILE}),
    )
    provider.queue(
        [
            *[delta(content=character) for character in HOSTILE],
            markdown,
            f"\n\n```{HOSTILE}\n{HOSTILE}\n```",
            *calls,
        ],
        command(r"printf '\033]0;owned\007\n'; sleep 0.4 # " + HOSTILE),
        HttpError(400, HOSTILE),
    )
    chat = terminal("--verbose", "Go", rows=100)
    chat.type("y\r", at=ASKS)
    assert chat.exit_code() == 1
    assert not re.search(
        "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202e]", OWN_SEQUENCES.sub("", chat.raw).replace("\b", "")
    )
    assert chat.screen.title == ""
    assert chat.text.count("[blink]x[/oops]") >= 4
    assert "The run failed (model_request_invalid)." in chat.text


def test_being_terminated_restores_the_terminal(terminal, provider):
    provider.queue(["Once upon ", HANG])
    chat = terminal("A story")
    chat.see("Once upon")
    assert not chat.process.getecho()
    chat.process.kill(signal.SIGTERM)
    chat.until(chat.process.eof)
    assert chat.process.getecho()
    assert (chat.exit_code(), chat.screen.cursor.hidden) == (130, False)


@pytest.mark.parametrize(("reply", "shown"), [(["Once upon ", HANG], "Once upon"), (command("ls"), ASKS)])
def test_closing_the_terminal_ends_the_client_quietly(terminal, provider, workspace, reply, shown):
    provider.queue(reply)
    # As a shell does, this passes the hangup on.
    shell = '"$@" <&0 2>errors & trap "kill -HUP $!" HUP; wait; wait $!; echo $? >code; mv code done'
    chat = terminal("A story", under=["bash", "-c", shell, "-"])
    chat.see(shown)
    chat.process.ptyproc.fileobj.close()
    deadline = time.monotonic() + 60
    while not (workspace / "done").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert (workspace / "errors").read_text() == ""
    # The signal may come only as the client exits.
    assert int((workspace / "done").read_text()) in (130, 128 + signal.SIGHUP)


def test_a_background_job_isnt_suspended_and_a_terminal_without_unicode_isnt_garbled(terminal, provider):
    provider.queue(["Café " * 30, HANG, command("echo 漢")])
    job = terminal("Go", under=["bash", "-c", 'timeout 100 "$@"; exit $?', "-"], PYTHONIOENCODING="ascii")
    job.see("* Writing~ Ctrl-C stops")
    provider.release()
    assert job.exit_code() == 3
    assert job.text.count("Caf\\xe9") == 30
    assert "+ shell needs approval\n| command: echo \\u6f22\n" in job.text


def test_a_question_waits_until_typing_has_paused(monkeypatch):
    keys, tty = os.openpty()
    unread = [b"re", b"tr", b"y\r"]

    async def pause(seconds):
        if unread:
            os.write(keys, unread.pop(0))
            select.select([tty], [], [])

    async def ask(*arguments, **options):
        return unread, select.select([tty], [], [], 0)[0]

    with open(keys), open(tty) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(asyncio, "sleep", pause)
        monkeypatch.setattr("prompt_toolkit.PromptSession.prompt_async", ask)
        assert asyncio.run(Keyboard(Console(file=io.StringIO())).answer("Allow?")) == ([], [])


def test_trust_shows_the_settings_and_asks(terminal, workspace):
    (workspace / "agent-sdk.config.yaml").write_text("tools: {shell: {network: true}}")
    asking = terminal("trust")
    asking.see("tools.shell.network: true")
    assert not load_config().tools.shell.network
    asking.type("y\r", at="[y/N]")
    assert (asking.exit_code(), load_config().tools.shell.network) == (0, True)


def test_a_suite_shows_its_progress_and_then_its_report(terminal, provider, workspace):
    provider.queue("Paris", [HANG, "Lyon"])
    cases = [{"name": name, "prompt": "Capital?", "expect": {"contains": "Paris"}} for name in ("one", "two")]
    (workspace / "capitals.json").write_text(json.dumps({"concurrency": 1, "cases": cases}))
    run = terminal("eval", "capitals.json")
    run.see("1/2")
    provider.release()
    assert run.exit_code() == 1
    assert re.match(r"PASS one .*\nFAIL two .*\n +Expected: contains 'Paris'.\n +Answer: Lyon\n", run.text)
