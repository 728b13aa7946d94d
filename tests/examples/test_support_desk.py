"""The example of `make demo`, run as a process."""

import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from agentdock import AgentDock, open_checkpoint
from agentdock_models import ScriptedModel
from support.provider import Call, HttpError

COMMAND = [sys.executable, Path(__file__).parents[2] / "examples" / "support_desk.py"]
QUESTION = 'Approve refund {"order_id": "A17", "amount": 25}? [y/N] '
REFUNDED = 'result  {"order_id": "A17", "refunded": 25.0}'


@pytest.fixture(autouse=True)
def _no_model_and_no_data(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "OPENROUTER_", "OLLAMA_"))]:
        monkeypatch.delenv(name)


def demo(status=0, **settings):
    ended = subprocess.run(COMMAND, env=os.environ | settings, input=b"", capture_output=True)
    assert (ended.returncode, ended.stderr.decode()) == (status, "")
    return ended.stdout.decode()


@contextmanager
def terminal():
    """The demo on a pseudo-terminal, stopped at its question."""
    ours, theirs = pty.openpty()
    with subprocess.Popen(COMMAND, stdin=theirs, stdout=theirs, stderr=theirs) as process:

        def read_until(text):
            seen = b""
            while text.encode() not in seen:
                assert select.select([ours], [], [], 60)[0], seen.decode()
                seen += os.read(ours, 4096)
            return seen.decode()

        def interrupt():
            # Python misses a signal that comes just as it starts to read, so press again as a person would.
            process.send_signal(signal.SIGINT)
            if not select.select([ours], [], [], 10)[0]:
                process.send_signal(signal.SIGINT)

        process.interrupt = interrupt
        process.read_until, process.type = read_until, lambda keys: os.write(ours, keys.encode())
        try:
            process.opening = read_until(QUESTION)
            yield process
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.fixture
async def stored(_no_model_and_no_data):
    """Reads the demo's runs, oldest first."""

    async def stored():
        checkpoint = open_checkpoint("sqlite:///data/support_desk.sqlite")
        async with AgentDock(ScriptedModel([]), checkpoint=checkpoint) as agent:
            return [run.status for run in reversed((await agent.list_runs()).items)]

    return stored


async def test_with_no_model_or_terminal_it_says_so_and_runs_twice(stored):
    for output in (demo(), demo()):
        assert output.startswith("No real model is in use")
        assert 'result  {"order_id": "A17", "item": "desk lamp", "paid": 40.0}' in output
        assert f"{QUESTION}\nThere is no terminal to ask at, so the demo approves it.\n  {REFUNDED}" in output
    assert await stored() == ["completed"] * 4


@pytest.mark.parametrize(("keys", "approved"), [("y\n", True), ("n\n", False), ("\n", False)])
def test_the_terminal_decides(keys, approved):
    with terminal() as process:
        process.type(keys)
        output = process.read_until("is stored in")
        assert process.wait() == 0

    assert REFUNDED not in process.opening
    assert (REFUNDED in output, "tool_rejected" in output) == (approved, not approved)
    assert "no terminal" not in output


async def test_an_interrupted_question_is_asked_again_by_the_next_run(stored):
    for interrupt in (lambda: process.interrupt(), lambda: process.type("\x04")):
        with terminal() as process:
            interrupt()
            assert "Traceback" not in process.read_until("Stopped.")
            assert process.wait() == 130
        assert await stored() == ["completed", "waiting_for_approval"]

    output = demo()

    assert "An earlier run still waits" in output
    assert output.count(REFUNDED) == 1
    assert await stored() == ["completed", "completed"]


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("openai", ["OPENAI_API_KEY", "OPENAI_BASE_URL"]),
        ("openrouter", ["OPENROUTER_API_KEY", "OPENROUTER_BASE_URL"]),
        ("ollama", ["OLLAMA_HOST"]),
    ],
)
def test_it_uses_the_provider_that_the_environment_names(provider, name, variables):
    look_up, refund = (
        Call("lookup_order", {"order_id": "A17"}),
        Call("refund", {"order_id": "A17", "amount": 25}),
    )
    provider.queue(look_up, "It is a lamp.", refund, "The money is on its way.")

    output = demo(
        **{variable: provider.env[variable] for variable in variables}, **{f"{name.upper()}_MODEL": "mine"}
    )

    assert output.startswith(f"Model: mine ({name})\n")
    assert f"{REFUNDED}\nAgent: The money is on its way.\n" in output
    assert [request["model"] for request in provider.requests] == ["mine"] * 4


def test_a_failure_is_reported_and_no_text_can_control_the_terminal(provider):
    tricks = "a\x1b[2Jb\x9b2Jc\rd\x08e\x07f\u202eg"
    provider.queue(
        [tricks, Call("lookup_order", {"order_id": "A17", tricks: tricks}), Call(tricks)],
        HttpError(400, tricks),
    )

    output = demo(status=1, OLLAMA_HOST=provider.url)

    assert "Agent: a?[2Jb?2Jc?d?e?f?g\n" in output
    assert "Failed (model_request_invalid)" in output
    assert output.replace("\n", "").isprintable()
