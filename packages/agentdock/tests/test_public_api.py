import ast
import inspect
import subprocess
import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import pytest

import agentdock
from agentdock.options import Settings
from agentdock_contracts import RunOptions

TYPED_PROGRAM = """
from typing import assert_type

from agentdock import AgentDock, BlockingAgentDock, RunResult, ToolContext, tool
from agentdock_contracts import Agent, Part
from agentdock_models import ScriptedModel


@tool(requires_approval=True)
def refund(amount: float, ctx: ToolContext[dict[str, int]]) -> str:
    assert_type(ctx.context["limit"], int)
    return "done"


async def main() -> None:
    agent = AgentDock(ScriptedModel([]), tools=[refund], defaults={"max_steps": 3})
    hosted: Agent = agent
    assert_type(refund(1, ToolContext(context={})), str)
    assert_type(BlockingAgentDock(agent).run("Hi.", session_id="s", max_steps=3), RunResult)
    async for event in await agent.stream("Hi.", session_id="s"):
        if event.type == "message.part.delta":
            assert_type(event.part, Part)
    await agent.run("Hi.", session_id="s", max_step=3)  # type: ignore[call-arg]
    BlockingAgentDock(agent).run("Hi.", session_id=7)  # type: ignore[arg-type]
"""


def test_the_exports_are_these():
    assert set(agentdock.__all__) == {
        *("AgentDock", "BlockingAgentDock", "BlockingRunHandle", "RunHandle", "RunOptions", "RunResult"),
        *(
            "Authorization",
            "Tool",
            "ToolCall",
            "ToolContext",
            "ToolError",
            "ToolRegistry",
            "define_tool",
            "tool",
        ),
        *("AgentEvent", "AgentEventType", "ApprovalDecision", "ApprovalRequest", "Usage", "UsageLimits"),
        "close_on_signal",
        *("Message", "AudioPart", "FilePart", "ImagePart", "TextPart", "VideoPart"),
        *("CallModel", "CallRun", "CallTool", "Middleware", "ModelCall", "ModelReply", "RunContext"),
        *(
            "SessionNotFoundError",
            "QueueFullError",
            "SessionExistsError",
            "client_tool",
            "ContextManagement",
            "MemoryCheckpoint",
            "open_checkpoint",
        ),
        *(
            "AgentClosedError",
            "AgentDockError",
            "ApprovalPendingError",
            "InvalidArgumentError",
            "StorageError",
        ),
        *(
            "InvalidResumeError",
            "RefusedError",
            "RunConflictError",
            "RunNotFoundError",
            "RunOrphanedError",
            "Screen",
            "SessionBusyError",
        ),
    }


def described_values(package):
    """Names that are assigned with a docstring after them, as a type alias or a constant is."""
    files = Path(import_module(package).__file__).parent.rglob("*.py")
    return {
        (first.target if isinstance(first, ast.AnnAssign) else first.targets[0]).id
        for file in files
        for first, second in pairwise(ast.parse(file.read_text()).body)
        if isinstance(first, ast.Assign | ast.AnnAssign) and isinstance(second, ast.Expr)
    }


@pytest.mark.parametrize(
    "name",
    [
        *("agentdock", "agentdock.mcp", "agentdock.tracing", "agentdock_contracts", "agentdock_models"),
        *("agentdock_checkpoint", "agentdock_checkpoint.conformance", "agentdock_checkpoint.saver"),
        *[f"agentdock_checkpoint_{kind}" for kind in ("sqlite", "postgres", "mongodb", "redis")],
    ],
)
def test_every_export_and_its_methods_have_docstrings(name):
    module = import_module(name)
    described = described_values(name.partition(".")[0]) | described_values("agentdock_contracts")
    missing = []
    for export in set(module.__all__) - described:
        value = getattr(module, export)
        if not (getattr(value, "__module__", "").startswith("agentdock") and value.__doc__):
            missing.append(export)
        for member, defined in vars(value).items() if inspect.isclass(value) else ():
            public = not member.startswith("_") and (
                inspect.isroutine(defined) or isinstance(defined, property)
            )
            if public and not inspect.getdoc(getattr(value, member)):
                missing.append(f"{export}.{member}")
    assert missing == []


def test_every_declared_option_is_checked():
    assert set(Settings.model_fields) == RunOptions.__optional_keys__


def test_an_editor_infers_the_right_types():
    check = subprocess.run(
        [sys.executable, "-m", "mypy", "-c", TYPED_PROGRAM, "--strict", "--config-file="],
        capture_output=True,
        text=True,
    )
    assert check.returncode == 0, check.stdout + check.stderr
