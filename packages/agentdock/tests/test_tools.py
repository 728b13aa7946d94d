import asyncio
import dataclasses
import enum
import logging
import socket
import sys
import threading
from collections import OrderedDict
from contextvars import ContextVar
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from langchain_core.runnables.config import var_child_runnable_config
from pydantic import BaseModel, ConfigDict, Field

from agentdock import ImagePart, InvalidArgumentError, ToolContext, ToolError, ToolRegistry, define_tool, tool
from agentdock_models import ScriptedModel
from support.agents import call, codes, collect, told
from support.provider import Call


class Address(BaseModel):
    city: str


class Shipment(BaseModel):
    order_id: str
    count: int
    address: Address | None = None


SHIPMENT_SCHEMA = {
    "type": "object",
    "properties": {
        "order_id": {"type": "string"},
        "count": {"type": "integer"},
        "address": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "additionalProperties": False,
        },
    },
    "required": ["order_id", "count"],
}


def ship(order_id: str, count: int, address: Address | None = None) -> None:
    raise AssertionError


@pytest.mark.parametrize(
    "definition",
    [
        tool(ship, requires_approval=True),
        define_tool(name="ship", description="", input=Shipment, run=ship, requires_approval=True),
        define_tool(name="ship", description="", input=SHIPMENT_SCHEMA, run=ship, requires_approval=True),
    ],
    ids=["signature", "model", "schema"],
)
@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"order_id": "A"}, "count"),
        ({"order_id": "A", "count": "3"}, "count"),
        ({"order_id": "A", "count": True}, "count"),
        ({"order_id": "A", "count": 1.5}, "count"),
        ({"order_id": 7, "count": 1}, "order_id"),
        ({"order_id": "A", "count": 1, "express": True}, "express"),
        ({"order_id": "A", "count": 1, "address": {"city": "Oslo", "floor": 2}}, "floor"),
    ],
)
async def test_bad_arguments_name_the_field_and_ask_nobody(dock, provider, definition, arguments, field):
    provider.queue(Call("ship", arguments), "Sorry.")

    result = await dock(provider.model(), definition).run("Ship.", session_id="s")

    assert (result.status, codes(result)) == ("completed", ["tool_input_invalid"])
    assert field in told(provider.requests[-1])[0]


async def test_a_schema_that_asks_for_more_fields_gets_them(dock):
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")
        a: int

    schema = {"type": "object", "properties": {"a": {}}, "additionalProperties": True}
    tools = [
        define_tool(name=name, description="", input=kind, run=lambda input, ctx: input)
        for name, kind in [("model", Open), ("schema", schema), ("any", {"type": "object"})]
    ]
    replies = [[call(each.name, {"a": 1, "b": 2}) for each in tools], "Done."]
    result = await dock(replies, *tools).run("Go.", session_id="s")
    assert [each.output for each in result.tool_results] == [{"a": 1, "b": 2}] * 3


def taking(field, **root):
    schema = {"type": "object", "properties": {"a": field}, **root}
    return define_tool(name="t", description="", input=schema, run=lambda input, ctx: input)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Łódź", "A17"),
        (r"^(?!__)[^\p{Cc}\p{Zl}]{1,9}$", "名前 1", "a\tb"),
        (r"^(?<year>\d{4})$", "2031", "31"),
    ],
)
async def test_a_schemas_pattern_may_use_what_javascripts_have(dock, provider, pattern, good, bad):
    nested = {"anyOf": [{"type": "string", "pattern": pattern}, {"$ref": "#"}]}
    guarded = taking(nested, **{"$schema": "http://json-schema.org/draft-07/schema#"})
    provider.queue([Call("t", {"a": each}) for each in (good, {"a": good}, bad, {"a": bad})], "Done.")
    result = await dock(provider.model(), guarded).run("Go.", session_id="s")
    assert [each.output for each in result.tool_results] == [{"a": good}, {"a": {"a": good}}]
    assert codes(result) == ["tool_input_invalid"] * 2


@pytest.mark.parametrize(
    ("field", "root", "complaint"),
    [
        ({"$ref": "#/$defs/Order"}, {}, r"tool 't'.*'#/\$defs/Order' leads nowhere"),
        ({"items": {"anyOf": [{"$ref": "#order"}]}}, {}, "'#order' leads nowhere"),
        ({"$ref": "#/required/first"}, {"required": ["a"]}, "leads nowhere"),
        ({"$ref": "#/parts/a"}, {"parts": {"a": {"$ref": "#/parts/b"}}}, "'#/parts/b' leads nowhere"),
        ({"$ref": "#/type"}, {}, "'object' is not of type"),
        ({"pattern": "(a"}, {}, r"pattern '\(a' can't be read"),
        ({"patternProperties": {r"\p{L}": {}}}, {}, "pattern .* can't be read"),
    ],
)
def test_a_schema_that_would_fail_on_some_input_is_refused_when_it_is_defined(field, root, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        taking(field, **root)


@pytest.mark.parametrize(
    ("field", "root"),
    [
        ({"$ref": "#n"}, {"$defs": {"n": {"$anchor": "n", "type": "integer"}}}),
        ({"$ref": "#/parts/a~1b"}, {"parts": {"a/b": {"type": "integer"}}}),
        ({"$id": "urn:a", "$ref": "#/$defs/n", "$defs": {"n": {"type": "integer"}}}, {}),
        ({"$ref": "http://json-schema.org/draft-07/schema#/definitions/nonNegativeInteger"}, {}),
        ({"type": "integer", "examples": [{"$ref": "#/only/data"}], "not": False}, {}),
        (
            {"type": "integer", "items": [True], "additionalProperties": False},
            {"$schema": "http://json-schema.org/draft-07/schema#"},
        ),
        (
            {"type": "integer", "additionalProperties": False},
            {"$schema": "http://json-schema.org/draft-04/schema#"},
        ),
    ],
)
async def test_every_kind_of_reference_that_leads_somewhere_is_followed(dock, field, root):
    agent = dock([[call("t", {"a": 1}), call("t", {"a": "1"})], "Done."], taking(field, **root))
    result = await agent.run("Go.", session_id="s")
    assert ([each.output for each in result.tool_results], codes(result)) == (
        [{"a": 1}],
        ["tool_input_invalid"],
    )


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(InvalidArgumentError, match="never fetched"):
            taking({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema"})
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_schema_comes_from_the_signature_and_docstring():
    @tool
    def book(
        day: date,
        ctx: ToolContext[dict],
        seats: Annotated[int, Field(ge=1)] = 2,
        row: Literal["a", "b"] = Field("a"),
    ) -> str:
        """Book a table.

        Args:
            day: When to come.
        """
        return f"{day} for {seats}"

    assert (book.name, book.description) == ("book", "Book a table.")
    assert book.schema.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["day"],
        "properties": {
            "day": {"type": "string", "format": "date", "description": "When to come."},
            "seats": {"type": "integer", "minimum": 1, "default": 2},
            "row": {"type": "string", "enum": ["a", "b"], "default": "a"},
        },
    }
    assert book(date(2030, 1, 2), ToolContext(context={})) == "2030-01-02 for 2"


async def test_parameters_with_awkward_names_arrive_like_any_other(dock):
    @tool
    def echo(
        config: str,
        self: str,
        state: str,
        runtime: str,
        model_name: str,
        model_config: str,
        function: str,
        _id: str,
        ctx: str,
    ) -> list[str]:
        return [config, self, state, runtime, model_name, model_config, function, _id, ctx]

    names = ["config", "self", "state", "runtime", "model_name", "model_config", "function", "_id", "ctx"]
    agent = dock([call("echo", {name: name for name in names}), "Done."], echo)
    assert (await agent.run("Go.", session_id="s")).tool_results[0].output == names


async def test_context_keys_named_like_options_change_nothing(dock):
    seen = []

    @tool
    async def peek(ctx: ToolContext) -> None:
        seen.append((ctx.context, ctx.session_id, ctx.run_id, ctx.tool_call_id))

    context = {"max_steps": 1, "thread_id": "other", "session_id": "other", "recursion_limit": 1}
    result = await dock([call("peek", id="c1"), "Done."], peek).run(
        "Go.", context, session_id="s", run_id="r"
    )
    assert result.status == "completed"
    assert seen == [(context, "s", "r", "c1")]


async def test_tools_see_the_callers_context_variables_and_not_the_graphs(dock):
    tenant = ContextVar("tenant")
    tenant.set("acme")
    read = tool(lambda: [tenant.get(), var_child_runnable_config.get()], name="read")

    result = await dock([call("read"), "Done."], read).run("Go.", session_id="s")
    assert result.tool_results[0].output == ["acme", None]


def untyped(order_id): ...
def starred(*ids: str): ...
def unknown_type(connection: socket.socket): ...
def yields():
    yield


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: tool(untyped), "order_id.*has no type"),
        (lambda: tool(starred), "can't be passed by name"),
        (lambda: tool(unknown_type), "no JSON form"),
        (lambda: tool(yields), "yields"),
        (lambda: tool("ship"), "name="),
        (lambda: tool(ship, name="ship it"), "Providers refuse"),
        (lambda: tool(ship, require_approval=True), "Did you mean 'requires_approval'"),
        (lambda: tool(ship, requires_approval="no"), r"function of \(call, context\)"),
        (lambda: tool(ship, authorize=lambda context: True), r"function of \(call, context\)"),
        (lambda: tool(ship, idempotent="no"), "True or False"),
        (lambda: tool(ship, timeout=-1), "timeout"),
        (lambda: define_tool(name="t", description="", input={"type": "string"}, run=ship), "root"),
        (lambda: define_tool(name="t", description="", input={"type": "objekt"}, run=ship), "JSON Schema"),
        (lambda: ToolRegistry([ship]), "@tool"),
        (lambda: ToolRegistry([tool(ship), tool(ship)]), "already registered"),
    ],
)
def test_a_wrong_definition_says_what_to_do(define, message):
    with pytest.raises(InvalidArgumentError, match=message):
        define()


async def test_tools_can_be_registered_on_the_agent_or_its_registry(dock, desk):
    lookup, refund, slow = desk.tools
    registry, model = ToolRegistry([lookup]), ScriptedModel(["Hi."])
    agent = dock(model, registry=registry)
    agent.register_tool(refund)
    with pytest.raises(InvalidArgumentError):
        agent.register_tools([slow, lookup])

    await agent.run("Hi.", session_id="s")
    assert agent.get_tools() == registry.get_tools() == [lookup, refund]
    assert (agent.get_tool("refund"), agent.get_tool("slow")) == (refund, None)
    assert model.requests[0].tools == list(agent.get_tool_schemas())


async def test_tools_that_raise_hang_or_block_fail_alone(dock, desk, provider, caplog):
    unblock, signals = threading.Event(), []

    @tool
    def raises() -> None:
        raise ValueError("postgres://user:hunter2@db")

    @tool
    async def explains() -> None:
        raise ToolError("The order is already refunded.")

    @tool
    async def cancels_itself() -> None:
        raise asyncio.CancelledError

    @tool(timeout=0.1)
    async def hangs() -> None:
        while not unblock.is_set():
            await asyncio.gather(asyncio.sleep(0.2), return_exceptions=True)

    @tool
    def blocks(ctx: ToolContext) -> None:
        signals.append(ctx.signal)
        unblock.wait()

    failing = [raises, explains, cancels_itself, tool(lambda: sys.exit(1), name="exits"), hangs, blocks]
    provider.queue([*(Call(each.name) for each in failing), Call("lookup", {"order_id": "A"})], "Done.")
    agent = dock(provider.model(), *failing, *desk.tools)

    result = await agent.run("Go.", session_id="s", tool_timeout=1)
    events = await collect(agent.events(result.run_id, session_id="s"))
    await agent.close()
    unblock.set()

    assert codes(result) == ["tool_execution_failed"] * 4 + ["tool_timeout"] * 2
    assert [each.name for each in result.tool_results] == ["lookup"]
    assert told(provider.requests[-1])[:2] == [
        "The tool raised ValueError. The call had started, so it may have taken effect. "
        "Check before you repeat it.",
        "The order is already refunded.",
    ]
    assert signals[0].is_set()
    assert "hunter2" not in repr([result, events, provider.requests])
    assert any(
        "hunter2" in str(record.exc_info[1]) for record in caplog.records if record.levelno == logging.ERROR
    )


async def test_blocked_threads_dont_starve_other_sessions(dock):
    unblock, entered = threading.Event(), threading.Semaphore(0)
    blocks = tool(lambda: entered.release() or unblock.wait(), name="blocks")

    def script(request):
        last = request.messages[-1]
        return "Done." if last.role == "tool" else [call(last.text)] * (50 if last.text == "blocks" else 1)

    agent = dock(script, blocks, tool(lambda: 1, name="quick"))
    blocked = await agent.stream("blocks", session_id="a")
    await asyncio.to_thread(lambda: [entered.acquire() for _ in range(50)])

    assert (await agent.run("quick", session_id="b")).tool_results[0].output == 1
    unblock.set()
    assert len((await blocked.result()).tool_results) == 50


@dataclasses.dataclass
class Receipt:
    paid: Decimal
    note: str


class Colour(enum.StrEnum):
    RED = "red"


def nested(depth):
    return [nested(depth - 1)] if depth else 1


cycle = []
cycle.append(cycle)
KEPT = [
    ("a\0b", "a\0b"),
    ({"k\ud800": "a\udfffb \U0001f600"}, {"k\ufffd": "a\ufffdb \U0001f600"}),
    (2**70, 2**70),
    ([float("nan"), float("inf"), 1.5], [None, None, 1.5]),
    (datetime(2030, 1, 2, 3, 4, tzinfo=UTC), "2030-01-02T03:04:00Z"),
    (Receipt(Decimal("1.10"), "\ud800"), {"paid": "1.10", "note": "\ufffd"}),
    (Address.model_construct(city="\ud800"), {"city": "\ufffd"}),
    (OrderedDict({1: (Colour.RED, None)}), {"1": ["red", None]}),
    ({"$ne": {"a.b": None}}, {"$ne": {"a.b": None}}),
    (nested(60), nested(60)),
    (None, None),
]
REFUSED = [socket.socket, b"bytes", iter([1]), cycle, nested(65), 10**5000, {1: "a", "1": "b"}]


async def test_results_are_normalized_by_one_rule_on_every_adapter(dock, provider, checkpoint):
    with socket.socket() as connection:
        values = [*(value for value, _ in KEPT), *REFUSED, connection]

        @tool
        def give(index: int) -> object:
            return values[index]

        provider.queue([Call("give", {"index": index}) for index in range(len(values))], "Done.", "Again.")
        result = await dock(provider.model(), give, checkpoint=checkpoint).run("Go.", session_id="s")

    assert [each.output for each in result.tool_results] == [expected for _, expected in KEPT]
    assert codes(result) == ["tool_output_invalid"] * (len(REFUSED) + 1)
    other = dock(provider.model(), give, checkpoint=checkpoint)
    assert (await other.get_session("s")).messages == result.messages
    assert (await other.run("And \ud800 now?", session_id="s")).messages[0].text == "And \ufffd now?"
    assert told(provider.requests[-1]) == told(provider.requests[-2])


@pytest.mark.parametrize("max_steps", [1, 3, 100])
async def test_a_model_that_never_stops_calling_ends_at_max_steps(dock, desk, provider, max_steps):
    provider.script = lambda body: Call("lookup", {"order_id": "A"})
    agent = dock(provider.model(), *desk.tools)

    result = await agent.run("Go.", session_id="s", max_steps=max_steps)

    assert (result.status, result.error_code) == ("failed", "agent_step_limit")
    assert len(provider.requests) == result.steps_completed == max_steps
    provider.queue("Hello.")
    assert (await agent.run("Hi.", session_id="s")).text == "Hello."


async def test_progress_is_streamed_from_threads_and_ends_with_the_call(dock):
    contexts = []

    @tool
    def export(ctx: ToolContext) -> None:
        contexts.append(ctx)
        ctx.progress("half")
        ctx.progress("all \ud800")

    def script(request):
        if contexts:
            contexts[0].progress("too late")
        return "Done." if contexts else call("export")

    events = await collect(await dock(script, export).stream("Go.", session_id="s"))
    assert [event.content[0].text for event in events if event.type == "tool.progress"] == [
        "half",
        "all \ufffd",
    ]


async def test_the_model_sees_a_capped_result_and_the_session_keeps_all_of_it(dock, provider, sqlite):
    dump = tool(lambda: "x" * 5000, name="dump")
    provider.queue(Call("dump"), "Done.", "Again.")
    await dock(provider.model(), dump, checkpoint=sqlite.open()).run(
        "Go.", session_id="s", max_tool_result_chars=100
    )

    restarted = dock(provider.model(), dump, checkpoint=sqlite.open())
    await restarted.run("More.", session_id="s")

    cut = "x" * 100 + "\n[Cut here: 100 of 5,000 characters are shown.]"
    assert told(provider.requests[1]) == told(provider.requests[2]) == [cut]
    assert (await restarted.get_session("s")).messages[2].content[0].output == "x" * 5000


@pytest.mark.parametrize(("cap", "peak"), [(None, 6), (2, 2), (1, 1)])
async def test_calls_run_concurrently_up_to_the_cap(dock, cap, peak):
    running, sizes, finished = set(), [], []

    @tool
    async def work(n: int) -> int:
        running.add(n)
        sizes.append(len(running))
        await asyncio.sleep(0.06 - n / 100)
        running.remove(n)
        finished.append(n)
        return n

    agent = dock([[call("work", {"n": n}) for n in range(6)], "Done."], work)
    result = await agent.run("Go.", session_id="s", max_concurrent_tools=cap)

    assert max(sizes) == peak
    assert [each.output for each in result.tool_results] == list(range(6))
    assert cap != 1 or finished == list(range(6))


async def test_media_in_a_result_reaches_the_model(dock):
    image = ImagePart(data=b"\x89PNG", media_type="image/png")
    model = ScriptedModel([call("shoot"), "A cat."])

    result = await dock(model, tool(lambda: ["The screen.", image], name="shoot")).run(
        "Look.", session_id="s"
    )

    assert (result.tool_results[0].output, result.tool_results[0].media) == ("The screen.", [image])
    assert model.requests[1].messages[-1].content[0].media == [image]


async def test_a_tool_with_no_timeout_outlasts_the_runs(dock):
    patient = tool(lambda: asyncio.sleep(0.1, "done"), name="patient", timeout=None)
    result = await dock([call("patient"), "Done."], patient).run("Go.", session_id="s", tool_timeout=0.01)
    assert result.tool_results[0].output == "done"


class Folder(BaseModel):
    name: str
    folders: list["Folder"] = []


async def test_an_input_model_may_refer_to_itself(dock, provider):
    make = define_tool(
        name="make", description="", input=Folder, run=lambda input, ctx: input.folders[0].name
    )
    provider.queue(Call("make", {"name": "a", "folders": [{"name": "b"}]}), "Done.")
    assert (await dock(provider.model(), make).run("Go.", session_id="s")).tool_results[0].output == "b"
