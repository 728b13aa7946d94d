"""The example of an agent in a LangGraph workflow, run as processes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, Path(__file__).parents[2] / "examples" / "refund_workflow.py"]


@pytest.fixture
def workflow(tmp_path):
    def run(action):
        ended = subprocess.run(
            [*COMMAND, action, "T1", "--delay=0"], cwd=tmp_path, capture_output=True, text=True
        )
        assert (ended.returncode, ended.stderr) == (0, "")
        return ended.stdout

    assert run("open") == "Waiting for approval: refund {'order_id': 'A17', 'amount': 25}\n"
    return run


def test_an_approved_refund_closes_the_ticket(workflow):
    assert workflow("approve") == "Refunded 25 dollars on order A17.\nClosed: Your money is on its way.\n"


@pytest.mark.parametrize("afterwards", ["continue", "approve"])
def test_a_kill_in_the_agents_node_brings_no_second_refund(workflow, tmp_path, afterwards):
    command = [*COMMAND, "approve", "T1", "--delay=600"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Refunded")
        finally:
            process.send_signal(signal.SIGKILL)

    assert workflow(afterwards) == "Closed: The refund may have gone through. A colleague will check.\n"
    assert (tmp_path / "data/refunds.txt").read_text() == "A17 25\n"
