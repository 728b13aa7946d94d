"""The example of a custom storage adapter."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

from agentdock import AgentDock, tool
from agentdock_checkpoint.conformance import CHECKS
from agentdock_models import ScriptedModel

EXAMPLE = Path(__file__).parents[2] / "examples" / "folder_adapter.py"


def test_it_passes_the_conformance_suite():
    # A folder in memory spares thousands of flushes. Where there is none, Python picks another.
    environment = os.environ | {"TMPDIR": "/dev/shm"}
    ended = subprocess.run([sys.executable, EXAMPLE], env=environment, capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == (f"All {len(CHECKS)} checks passed.\n", "")


def test_it_implements_only_the_methods_that_release_0_5_0_had():
    """So its conformance shows that an adapter written for that release works unchanged."""
    adapter = runpy.run_path(str(EXAMPLE))["FolderCheckpoint"]
    released = "bound_to_loop connect disconnect is_transient now get query put delete acquire renew release"
    released += " append read purge"
    assert {name for name in vars(adapter) if not name.startswith("_")} == set(released.split())


async def test_a_run_that_waits_in_the_folder_is_resumed_by_another_agent(tmp_path):
    adapter = runpy.run_path(str(EXAMPLE))["FolderCheckpoint"]

    @tool(requires_approval=True)
    def refund() -> str:
        """Refund the order."""
        return "Refunded."

    def agent(reply):
        return AgentDock(
            ScriptedModel([reply]), tools=[refund], checkpoint=adapter(tmp_path / "new" / "data")
        )

    async with agent(ScriptedModel.call("refund", {})) as first:
        await first.run("Refund it.", session_id="../s1")
    async with agent("Done.") as second:
        (run,) = (await second.list_runs(status="waiting_for_approval")).items
        decision = {"approval_id": run.approval_requests[0].approval_id, "approved": True}
        result = await second.resume(run.run_id, [decision], session_id="../s1")

    assert (result.text, result.tool_results[0].output) == ("Done.", "Refunded.")


async def test_users_of_every_namespace_find_what_was_stored_before_sessions_had_owners(tmp_path):
    adapter = runpy.run_path(str(EXAMPLE))["FolderCheckpoint"]
    tenants = ("acme", "globex", None)
    async with AgentDock(ScriptedModel(lambda request: "Noted."), checkpoint=adapter(tmp_path)) as agent:
        for tenant in tenants:
            await agent.run("Hi.", session_id="s1", session_namespace=tenant, principal="ann")
    # Release 0.5.0 had no tags that name a principal.
    for path in tmp_path.glob("*/*/row"):
        row = json.loads(path.read_text())
        path.write_text(json.dumps(row | {"tags": [tag for tag in row["tags"] if not tag.endswith("/ann")]}))

    async with AgentDock(ScriptedModel([]), checkpoint=adapter(tmp_path)) as agent:
        for tenant in tenants:
            for listing in (agent.list_sessions, agent.list_runs):
                assert len((await listing(principal="ann", session_namespace=tenant)).items) == 1
