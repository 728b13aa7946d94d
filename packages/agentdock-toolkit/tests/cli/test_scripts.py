"""The client with no terminal, as a script runs it."""

import io
import json
import logging
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from agentdock_contracts import parse_agent_event, reduce_agent_events
from agentdock_toolkit import load_config
from agentdock_toolkit.cli import main
from support.provider import HANG, Call, HttpError, Reply

TOUCH = Call("shell", {"command": "touch made", "outside_sandbox": True})
CLIENT = [sys.executable, "-m", "agentdock_toolkit.cli"]
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}


@pytest.fixture
def client(workspace, monkeypatch, capsys):
    """Runs the client in this process, which saves starting one for each case."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["agentdock-agent", *arguments])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        monkeypatch.setattr(logging.root, "handlers", [])
        with pytest.raises(SystemExit) as leaving:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=leaving.value.code, out=out, err=err)

    yield run
    logging.captureWarnings(False)


def test_standard_output_gets_the_answer_alone(client, provider):
    provider.queue(["Let me look.", Call("glob", {"pattern": "*.py"})], "There are **none**.\x1b[2J")
    done = client("Any", "Python?")
    assert (done.code, done.out) == (0, "There are **none**.\\x1b[2J\n")
    assert "✓ glob *.py" in done.err
    assert "20 tokens in, 10 out" in done.err
    assert "\x1b" not in done.err


@pytest.mark.parametrize(
    ("arguments", "stdin", "prompt"),
    [
        ([], b"\xef\xbb\xbfHello\n", "Hello"),
        (["Explain", "this:", "-"], b"caf\xe9", "Explain this:\n\ncaf\ufffd"),
        (["--", "eval", "this"], b"", "eval this"),
        (["Review this:"], b"+ a line\n", "Review this:\n\n+ a line"),
        (["Is", "-", "right?"], "é".encode("utf-16"), "Is\n\né\n\nright?"),
    ],
)
def test_a_prompt_comes_from_arguments_or_standard_input(client, provider, arguments, stdin, prompt):
    provider.queue("Yes.")
    assert client(*arguments, stdin=stdin).code == 0
    assert provider.requests[0]["messages"][-1]["content"] == prompt


def test_input_that_isnt_utf_8_is_reported(client, provider):
    provider.queue("Yes.")
    assert "isn't valid UTF-8" in client("Read:", stdin=b"caf\xe9").err
    assert client("Read:", stdin=b"\x89PNG\0").code == 2


def test_a_slow_pipe_is_waited_for_and_the_user_is_told(workspace, provider):
    provider.queue("Yes.")
    with subprocess.Popen([*CLIENT, "Review:"], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"Waiting for the end of standard input" in process.stderr.readline()
        process.communicate(b"late")
    assert provider.requests[0]["messages"][-1]["content"] == "Review:\n\nlate"


def test_json_prints_every_event_with_the_exact_text_and_no_raw_control(client, provider):
    text = "a\x1b[2J \x9b31m \u202e \u2028 é"
    provider.queue(text)
    done = client("--json", "Hi")
    state = reduce_agent_events([parse_agent_event(line) for line in done.out.splitlines()])
    assert (done.code, done.err, state.status, state.messages[-1].text) == (0, "", "completed", text)
    assert done.out.replace("\n", "").isprintable()


def test_an_answer_survives_an_output_that_isnt_unicode(client, provider, monkeypatch):
    provider.queue("Café")
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert client("Hi").code == 0
    assert output.buffer.getvalue() == b"Caf\\xe9\n"


def test_a_failed_run_exits_with_1_and_says_why_once(client, provider):
    provider.queue(HttpError(401, "Bad key"))
    done = client("Hi")
    assert (done.code, done.out, done.err.count("model_credentials")) == (1, "", 1)


def test_an_answer_that_is_cut_off_says_so(client, provider):
    provider.queue(Reply("It is", finish="length"))
    assert "cut off" in client("Hi").err


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_with_no_terminal_nothing_is_approved(client, provider, workspace, flags):
    provider.queue(TOUCH)
    for arguments in (["Make it"], ["--continue"], ["--continue", "Go on"]):
        done = client(*flags, *arguments, stdin=b"" if arguments == ["--continue"] else b"y\n")
        assert done.code == 3
        assert "agentdock-agent --continue" in done.err
        assert "touch made" in (done.out if flags else done.err)
    assert not (workspace / "made").exists()
    assert len(provider.requests) == 1


def test_continue_takes_the_last_conversation_of_that_name(client, provider):
    provider.script = lambda body: ",".join(
        each["content"] for each in body["messages"] if each["role"] == "user"
    )
    assert "no earlier conversation" in client("-c", "a").err
    outputs = [
        client(*each).out for each in (["-c", "b"], ["c"], ["--name", "other", "-c", "d"], ["-c", "e"])
    ]
    assert outputs == ["a,b\n", "c\n", "d\n", "c,e\n"]


def test_options_reach_the_agent(client, provider, workspace):
    (workspace / "inner").mkdir()
    (workspace / "inner/only.txt").touch()
    provider.queue(Call("glob", {"pattern": "*"}), "Hi.")
    done = client("-w", "inner", "-m", "a/b", "--instructions", "Speak Welsh.", "--max-steps", "1", "Hi")
    assert "  only.txt\n" in done.err
    assert "agent_step_limit" in done.err
    assert "Speak Welsh." in provider.requests[0]["messages"][0]["content"]
    client("--tier", "fast", "Hi")
    assert [body["model"] for body in provider.requests] == ["a/b", "google/gemini-3.1-flash-lite"]


def test_mistakes_exit_with_2_and_a_message(client, workspace, monkeypatch):
    def refusal(*arguments):
        done = client(*arguments)
        assert (done.code, done.out) == (2, "")
        assert "Traceback" not in done.err
        return done.err

    assert "Give a prompt" in refusal()
    assert "does not exist" in refusal("-w", "nowhere", "Hi")
    assert "no conversation to continue" in refusal("--continue")
    assert "Put eval before the options" in refusal("--json", "eval", "suite.yaml")
    assert "no such file" in refusal("eval", "nothing.yaml")
    for name in ("OPENAI_API_KEY", "OPENROUTER_API_KEY"):
        monkeypatch.delenv(name)
    assert "Set OPENROUTER_API_KEY or OPENAI_API_KEY" in refusal("Hi")
    (workspace / "agent-sdk.config.json").write_text("{")
    assert "agent-sdk.config.json: it isn't valid JSON" in refusal("Hi")


def test_an_untrusted_file_is_named_and_is_trusted_only_on_request(client, provider, workspace):
    assert "no configuration file" in client("trust").out
    (workspace / "agent-sdk.config.yaml").write_text("tools: {shell: {network: true}}")
    provider.queue("Hi.")
    assert client("Hi").err.count("agentdock-agent trust") == 1
    assert (client("trust", stdin=b"y\n").code, load_config().tools.shell.network) == (2, False)
    assert (client("trust", "--yes").code, load_config().tools.shell.network) == (0, True)


SUITE = """\
instructions: Answer in a word.
cases:
  - name: capital
    prompt: The capital of France?
    expect:
      - contains: Paris
      - judged: It names one city.
"""


@pytest.mark.parametrize(("answer", "code"), [("Paris", 0), ("Lyon", 1)])
def test_a_suites_exit_code_follows_its_result(client, provider, workspace, answer, code):
    (workspace / "suite.yaml").write_text(SUITE)
    provider.queue(answer, '{"reason": "One city.", "passed": true}')
    done = client("eval", "suite.yaml", "--json", "-m", "a/b")
    assert (done.code, json.loads(done.out)["passed"]) == (code, code == 0)
    asked, judging = provider.requests
    assert "Answer in a word." in asked["messages"][0]["content"]
    assert asked["model"] == "a/b" != judging["model"]


def test_each_case_has_its_own_copy_of_the_memory_and_leaves_nothing(client, provider, workspace, home):
    def files():
        return {
            file: file.read_bytes()
            for file in home.rglob("*")
            if file.is_file() and file.parent.name != "locks"
        }

    (home / "preferences.md").write_text("- Tea is green.\n")
    (workspace / "skills/bad").mkdir(parents=True)
    (workspace / "skills/bad/SKILL.md").write_text("---\n[\n---\n")
    cases = [
        {"name": name, "prompt": "Go", "approve": ["remember"], "expect": {"equals": "Done."}}
        for name in "ab"
    ]
    (workspace / "suite.json").write_text(json.dumps({"concurrency": 1, "cases": cases}))
    writes = [
        Call("remember", {"text": "Tea is hot.", "is_preference": True, "is_decision": True}),
        Call("update_context", {"summary": "Tea is served."}),
        Call("plan", {"action": "create", "title": "Tea", "steps": ["Boil"]}),
    ]
    provider.queue(writes, "Done.", Call("recall", {"query": "tea"}), "Done.")
    before, done = files(), client("eval", "suite.json")
    assert (done.code, done.err.count("SKILL.md"), files()) == (0, 1, before)
    assert "It is in preferences.md" in json.dumps(provider.requests[1])
    assert "green" in provider.requests[3]["messages"][-1]["content"]
    assert "Tea is hot" not in json.dumps(provider.requests[3])


def test_a_python_suite_brings_its_own_agent(client, workspace, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENROUTER_API_KEY"):
        monkeypatch.delenv(name)
    (workspace / "suite.py").write_text(
        "from agentdock import AgentDock\n"
        "from agentdock_models import ScriptedModel\n"
        "from agentdock_toolkit.evals import Case, Suite, equals\n"
        "agent = AgentDock(ScriptedModel(lambda request: print('Asked.') or 'a'))\n"
        "suite = Suite(name='s', cases=[Case(name=n, prompt='?', expect=[equals(n)]) for n in 'ab'])\n"
    )
    assert json.loads(client("eval", "suite.py", "--json").out)["passed"] is False
    assert "1 of 1 passed" in client("eval", "suite.py", "--only", "a").out
    assert client("eval", "suite.py", "--only", "z").code == 2
    assert "would do nothing" in client("eval", "suite.py", "-m", "a/b").err


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_events_with_a_cancellation(workspace, provider, ending):
    provider.queue(["Once ", HANG])
    with subprocess.Popen([*CLIENT, "--json", "A story"], **PIPES) as process:
        assert any(b"Once" in line for line in process.stdout)
        process.send_signal(ending)
        assert json.loads(process.stdout.readlines()[-1])["type"] == "run.cancelled"
    assert process.returncode == 130


def test_a_run_under_nohup_outlasts_a_hangup(workspace, provider):
    provider.queue(["Once ", HANG, "more."])
    with subprocess.Popen(["nohup", *CLIENT, "--json", "A story"], **PIPES) as process:
        assert any(b"Once" in line for line in process.stdout)
        process.send_signal(signal.SIGHUP)
        provider.release()
        process.stdout.read()
    assert process.returncode == 0


def test_a_reader_that_leaves_stops_the_client(workspace, provider):
    provider.queue("Hello.")
    with subprocess.Popen([*CLIENT, "Hi"], stderr=subprocess.STDOUT, **PIPES) as process:
        process.stdout.close()
    assert process.returncode == 130


def test_help_imports_no_runtime():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *CLIENT[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert (done.returncode, "--continue" in done.stdout, "typer" in imported) == (0, True, True)
    assert not imported & {"langgraph", "langchain_core", "agentdock", "agentdock_models", "prompt_toolkit"}
