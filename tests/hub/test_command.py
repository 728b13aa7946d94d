"""The `agentdock-hub` command, and the demo."""

import io
import json
import re
import signal
import socket
import stat
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest

from agentdock_hub.cli import main
from support.hub import PASSWORD, HubServer, ReviewerClient, wait_for


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AGENTDOCK_HUB_DATABASE_URL", raising=False)

    def command(words, stdin=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        main(words.split())
        return capsys.readouterr().out

    return command


def test_keys_and_reviewers_are_managed_with_no_set_up(command):
    key, other = command("keys create shop"), command("keys create blog")
    id = re.fullmatch(r"adk_(\w{12})_\w{48}\n", key)[1]
    assert [line.split("\t")[::2] for line in command("keys list").splitlines()] == [
        [id, "shop"],
        [other[4:16], "blog"],
    ]
    command(f"keys revoke {id}")
    command(f"keys revoke {other}")
    assert command("keys list") == ""

    command("reviewers add reviewer --project shop --project blog", PASSWORD)
    assert command("reviewers list") == "reviewer\tblog,shop\n"
    command("reviewers projects reviewer --all-projects")
    command("reviewers password reviewer", f"{PASSWORD}!\n")
    assert command("reviewers list") == "reviewer\t*\n"
    with pytest.raises(SystemExit, match="already a reviewer"):
        command("reviewers add REVIEWER --all-projects", PASSWORD)
    command("reviewers remove reviewer")
    assert command("reviewers list") == ""
    assert stat.S_IMODE(Path(".agentdock/hub.sqlite").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("keys create a/b", "can't name a project"),
        ("keys revoke 123", "no such key"),
        ("keys list --database mysql://db", "must start with one of"),
        ("reviewers add reviewer --all-projects", "10 to 1,000 characters"),
        ("reviewers remove nobody", "no such reviewer"),
        ("serve --port {taken}", "Can't listen on 127.0.0.1"),
        ("serve --keep-days -1", "from 1 to 36,500 days"),
        ("serve --allow-host https://hub.test", "no scheme or port"),
        ("serve --allow-host a*b", "no scheme or port"),
        ("serve --port 70000", "Can't listen on 127.0.0.1"),
    ],
)
def test_a_mistake_gets_one_line(command, words, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match=cause):
        command(words.format(taken=taken.getsockname()[1]))


def test_serve_checks_the_host_and_answers_long_polls_when_it_stops():
    with (
        HubServer(None, "--allow-host", "hub.test") as hub,
        httpx.Client(trust_env=False, timeout=60) as http,
    ):
        hosts = {"localhost:3000": 200, "[::1]": 200, "hub.test": 200, "elsewhere.test": 400}
        assert {host: http.get(hub.url, headers={"host": host}).status_code for host in hosts} == hosts

        headers = {"authorization": f"Bearer {hub.key()}", "content-type": "application/json"}
        with closing(HTTPConnection("127.0.0.1", hub.port, timeout=60)) as waiting:
            waiting.request("POST", "/api/v1/stops", '{"sessionIds": ["s1"], "wait": 30}', headers)
            hub.reviewer()  # The hub answers a later request, so it has this one.
            hub.stop()
            assert json.load(waiting.getresponse()) == {"stopped": []}
        assert "Traceback" not in hub.log


def test_the_demo_has_live_sessions_that_go_on_when_approved():
    demo = [sys.executable, Path(__file__).parents[2] / "examples/hub_demo.py", "--no-browser"]
    with subprocess.Popen(demo, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            reviewer = ReviewerClient(re.search(r"(http\S+)/", process.stdout.readline())[1])
            changes = {change["tool"]: change for change in reviewer.pending(3)}
            assert changes.keys() == {"Edit", "Bash", "refund"}
            reviewer.decide(changes["refund"], approved=True).raise_for_status()
            wait_for(lambda: reviewer.session("ticket-4810")["status"] == "done")
            assert len({row["day"] for row in reviewer.usage()}) > 20
        finally:
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, "")
