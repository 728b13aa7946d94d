"""The plain LangGraph project, served by the `agentdock-server` command."""

import subprocess
import sys
from pathlib import Path

from langgraph_sdk import get_sync_client

from support.launching import AgentdockServer

PROJECT = Path(__file__).parents[2] / "examples" / "langgraph_project"


def test_it_is_served_unchanged_and_an_interrupt_outlives_the_server():
    with (
        AgentdockServer(PROJECT, "dev", "--no-reload") as server,
        get_sync_client(url=server.url, api_key=None) as client,
    ):
        claim = subprocess.run(
            [sys.executable, PROJECT / "claim.py", server.url], capture_output=True, text=True
        )
        assert claim.stdout.splitlines() == [
            "Pay 250? Yes.",
            "{'ask_manager': {'approved': True}}",
            "{'settle': {'outcome': 'Paid 250.'}}",
        ], claim.stderr
        assert client.runs.wait(None, "expenses", input={"amount": 40})["outcome"] == "Paid 40."

        thread_id = client.threads.create()["thread_id"]
        client.runs.wait(thread_id, "expenses", input={"amount": 900})
        server.restart()
        assert client.runs.wait(thread_id, "expenses", command={"resume": False})["outcome"] == "Declined."
