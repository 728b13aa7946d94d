"""The official filesystem and "everything" servers, at the versions in package.json."""

import base64
import json
import random
import shutil
from pathlib import Path

import pytest

from agentdock import ImagePart
from agentdock.mcp import McpServer
from support.agents import approve, call, codes, collect
from support.browser import give_up
from support.provider import Call

INSTALLED = Path(__file__).parents[2] / ".tools/mcp/node_modules/@modelcontextprotocol"


def official(name, *args):
    program = INSTALLED / f"server-{name}/dist/index.js"
    if not (shutil.which("node") and program.exists()):
        give_up(f"The MCP server {name}", "install-mcp-servers")
    return McpServer.stdio("node", program, *args)


@pytest.fixture
async def everything():
    async with official("everything", "stdio") as server:
        yield server


async def test_the_model_gets_a_files_text_and_an_image_once(dock, provider, tmp_path, caplog):
    image = b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(75_000)
    (tmp_path / "scan.png").write_bytes(image)
    (tmp_path / "notes.txt").write_text("The gate code is 4711.")
    reads = [("read_text_file", "notes.txt"), ("read_media_file", "scan.png"), ("read_text_file", "gone.txt")]
    provider.queue([Call(name, {"path": str(tmp_path / file)}) for name, file in reads], "Done.")

    async with official("filesystem", tmp_path) as server:
        result = await dock(provider.model(), *await server.tools()).run("Read.", session_id="s")

    sent = json.dumps(provider.requests[-1]["messages"])
    assert (sent.count("4711"), sent.count(base64.b64encode(image[:300]).decode())) == (1, 1)
    assert codes(result) == ["tool_execution_failed"]
    assert "left out" not in caplog.text


async def test_a_file_is_written_only_once_that_is_approved(dock, tmp_path):
    async with official("filesystem", tmp_path) as server:
        tools = await server.tools(policies={"write_file": {"requires_approval": True}})
        agent = dock([call("write_file", {"path": str(tmp_path / "a.txt"), "content": "A"}), "Done."], *tools)
        waiting = await agent.run("Write.", session_id="s")
        assert not (tmp_path / "a.txt").exists()
        await agent.resume(waiting.run_id, approve(waiting), session_id="s")

    assert (tmp_path / "a.txt").read_text() == "A"


async def test_every_kind_of_result_and_progress_arrives(dock, everything, caplog):
    calls = [
        call("get-sum", {"a": 1, "b": 2}),
        call("get-structured-content", {"location": "Chicago"}),
        call("get-tiny-image"),
        call("get-resource-links", {"count": 1}),
        call("get-resource-reference", {"resourceType": "Blob"}),
        call("trigger-long-running-operation", {"duration": 0.2, "steps": 2}),
    ]
    handle = await dock([calls, "Done."], *await everything.tools()).stream("Go.", session_id="s")
    events, result = await collect(handle), await handle.result()

    total, weather, image, links, blob, _ = result.tool_results
    assert "is 3" in total.output
    assert set(weather.output) == {"temperature", "conditions", "humidity"}
    assert ([type(part) for part in image.media], len(blob.media)) == ([ImagePart], 1)
    assert "demo://" in links.output
    assert "1/2" in [event.content[0].text for event in events if event.type == "tool.progress"]
    assert "left out" not in caplog.text


@pytest.mark.parametrize(("approved", "said"), [(True, "Name: Ann"), (False, "User declined")])
async def test_the_servers_form_is_a_question_for_the_user(dock, everything, approved, said):
    agent = dock([call("trigger-elicitation-request"), "Done."], *await everything.tools())
    waiting = await agent.run("Go.", session_id="s")
    assert "email" in waiting.approval_requests[0].output_schema["properties"]

    decisions = approve(waiting, approved, output={"name": "Ann"} if approved else None)
    result = await agent.resume(waiting.run_id, decisions, session_id="s")

    assert said in result.tool_results[0].output
