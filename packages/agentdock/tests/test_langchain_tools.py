import threading
from typing import Annotated

import pytest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
)
from langchain_core.tools import tool as langchain_tool
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.types import Command
from pydantic import BaseModel, Field, field_validator

from agentdock import InvalidArgumentError
from agentdock.graphs import from_langchain_tool
from support.agents import approve, call, codes

AMOUNT = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}


@pytest.fixture
def use(dock):
    async def use(tool, *inputs, context=None, **options):
        agent = dock(
            [[call(tool.name, each) for each in inputs], "Done."], from_langchain_tool(tool, **options)
        )
        return await agent.run("Go.", context, session_id="s")

    return use


def outputs(result):
    return [each.output for each in result.tool_results]


async def test_a_raw_schema_is_enforced_and_hides_the_functions_other_arguments(use):
    def pay(amount, admin=False):
        return f"{amount} {admin}"

    made = StructuredTool(name="pay", description="Pays.", args_schema=AMOUNT, func=pay)

    result = await use(made, {"amount": "all"}, {}, {"amount": 1, "admin": True}, {"amount": 1})

    assert (codes(result), outputs(result)) == (["tool_input_invalid"] * 3, ["1 False"])


async def test_injected_arguments_come_from_the_run(use):
    @langchain_tool
    async def pay(
        amount: int,
        tenant: Annotated[str, InjectedToolArg],
        call_id: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime[dict],
        config: RunnableConfig,
    ) -> str:
        """Pays."""
        keyed = bool(config["configurable"]["idempotency_key"])
        return f"{tenant} {runtime.context['tenant']} {call_id == runtime.tool_call_id} {keyed}"

    result = await use(pay, {"amount": 1, "tenant": "globex"}, {"amount": 1}, context={"tenant": "acme"})

    assert list(from_langchain_tool(pay).schema.parameters["properties"]) == ["amount"]
    assert (codes(result), outputs(result)) == (["tool_input_invalid"], ["acme acme True True"])


@pytest.mark.parametrize("context", [{"tenant": "acme"}, None])
async def test_an_open_schema_cannot_supply_an_injected_argument(use, context):
    def pay(amount, tenant: Annotated[str, InjectedToolArg] = "nobody"):
        return tenant

    schema = {"properties": {**AMOUNT["properties"], "tenant": {}}, "additionalProperties": True}
    made = StructuredTool(name="pay", description="Pays.", args_schema=schema, func=pay)

    result = await use(made, {"amount": 1, "tenant": "globex"}, context=context)

    assert "tenant" not in from_langchain_tool(made).schema.parameters["properties"]
    assert outputs(result) == ["acme" if context else "nobody"]


class Payment(BaseModel):
    cents: int = Field(default=7)

    @field_validator("cents")
    @classmethod
    def _from_dollars(cls, dollars):
        return dollars * 100


class TenantPayment(Payment):
    tenant: Annotated[str, InjectedToolArg]


@pytest.mark.parametrize("schema", [Payment, TenantPayment])
async def test_rules_judge_what_the_tool_gets(use, schema):
    judged = []
    made = StructuredTool(name="pay", description="Pays.", args_schema=schema, func=lambda cents, **_: cents)

    result = await use(
        made,
        {"cents": 2},
        context={"tenant": "acme"},
        authorize=lambda call, _: not judged.append(call.input),
    )

    assert (judged, outputs(result)) == ([{"cents": 200}], ["200"])


async def test_approval_comes_before_the_tool(dock):
    paid = []
    made = Tool(name="pay", description="Pays.", func=paid.append)
    agent = dock(
        [call("pay", {"tool_input": "5"}), "Done."], from_langchain_tool(made, requires_approval=True)
    )

    waiting = await agent.run("Go.", session_id="s")
    assert paid == []
    await agent.resume(waiting.run_id, approve(waiting), session_id="s")

    assert paid == ["5"]


async def test_a_sync_subclass_cannot_keep_the_process_alive(use):
    class Where(BaseTool):
        name: str = "where"
        description: str = "Says where it runs."

        def _run(self, text: str) -> str:
            return f"{text} {threading.current_thread().daemon}"

    assert outputs(await use(Where(), {"text": "daemon"})) == ["daemon True"]


async def test_media_reach_the_model_and_an_artifact_does_not(use):
    @langchain_tool(response_format="content_and_artifact")
    def chart() -> tuple:
        """Draws."""
        image = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
        return [{"type": "text", "text": "A chart."}, image], {"secret rows": object()}

    result = await use(chart, {})

    assert (outputs(result), result.tool_results[0].media[0].data) == (["A chart."], "AAAA")
    assert "secret rows" not in result.model_dump_json()


@pytest.mark.parametrize(
    ("outcome", "handle", "told"),
    [
        (ToolException("No stock."), False, "No stock."),
        (ToolException("No stock."), "Try later.", "Try later."),
        (KeyError("secret"), True, "The tool raised KeyError."),
        (Command(goto="x"), False, "The tool returned a Command"),
    ],
)
async def test_a_failure_is_a_failure(use, outcome, handle, told):
    def act() -> str:
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    result = await use(StructuredTool.from_function(act, description="Acts.", handle_tool_error=handle), {})

    assert (codes(result), result.tool_errors[0].message.startswith(told)) == (
        ["tool_execution_failed"],
        True,
    )


def test_what_needs_a_graph_is_refused_at_once():
    @langchain_tool
    def peek(state: Annotated[dict, InjectedState]) -> str:
        """Peeks."""

    for given, cause in ((peek, "InjectedState"), (print, "takes a LangChain tool")):
        with pytest.raises(InvalidArgumentError, match=cause):
            from_langchain_tool(given)
