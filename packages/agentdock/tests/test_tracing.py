"""OpenTelemetry spans, as the SDK exports them."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from opentelemetry.trace import SpanKind, StatusCode

from agentdock import AgentDock, ToolError, Usage, tool
from agentdock.tracing import Tracing
from agentdock_models import AgentDockModel
from support.agents import approve, call
from support.provider import HANG, Call, HttpError, Reply, Think

REFUND = call("refund", {"order_id": "A17", "amount": 25})


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("application").start_as_current_span

    def tracing(self, **options):
        return Tracing(self.provider, **options)

    def named(self, prefix=""):
        spans = [span for span in self.exporter.get_finished_spans() if span.name.startswith(prefix)]
        return sorted(spans, key=lambda span: span.start_time)

    def tree(self, parent=None):
        children = [span for span in self.named() if (span.parent and span.parent.span_id) == parent]
        return [(span.name, *self.tree(span.context.span_id)) for span in children]

    def errors(self):
        failed = [span for span in self.named() if span.status.status_code is StatusCode.ERROR]
        return {span.name: span.attributes[ERROR_TYPE] for span in failed}

    def dump(self):
        return "".join(span.to_json() for span in self.named())


@pytest.fixture
def traces():
    return Traces()


async def test_names_and_attributes_follow_the_conventions(dock, desk, provider, traces):
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 20,
        "prompt_tokens_details": {"cached_tokens": 64},
        "completion_tokens_details": {"reasoning_tokens": 8},
    }
    provider.queue(
        Reply(Call("lookup", {"order_id": "A17"}, id="call_1"), usage=usage), Reply("Hi.", usage=(7, 3))
    )
    tracing = traces.tracing(agent_name="desk", capture_content=True)
    agent = dock(provider.model("gpt-5.4-mini", wire="openai"), *desk.tools, tracing=tracing)

    result = await agent.run("Go.", session_id="s", session_namespace="acme", system_prompt="Be brief.")

    run, chat, lookup, _ = spans = traces.named()
    operations = gen_ai.GenAiOperationNameValues
    assert [(span.name, span.kind, span.attributes[gen_ai.GEN_AI_OPERATION_NAME]) for span in spans] == [
        ("invoke_agent desk", SpanKind.INTERNAL, operations.INVOKE_AGENT.value),
        ("chat gpt-5.4-mini", SpanKind.CLIENT, operations.CHAT.value),
        ("execute_tool lookup", SpanKind.INTERNAL, operations.EXECUTE_TOOL.value),
        ("chat gpt-5.4-mini", SpanKind.CLIENT, operations.CHAT.value),
    ]
    defined = {value for name, value in vars(gen_ai).items() if name.startswith("GEN_AI_")}
    assert {
        name for span in spans for name in span.attributes if not name.startswith("agentdock.")
    } <= defined
    assert run.attributes.items() >= {
        (gen_ai.GEN_AI_AGENT_NAME, "desk"),
        (gen_ai.GEN_AI_CONVERSATION_ID, "s"),
        (gen_ai.GEN_AI_USAGE_INPUT_TOKENS, 107),
        ("agentdock.run.id", result.run_id),
        ("agentdock.run.status", "completed"),
        ("agentdock.session.namespace", "acme"),
    }
    assert chat.attributes.items() >= {
        (gen_ai.GEN_AI_PROVIDER_NAME, gen_ai.GenAiProviderNameValues.OPENAI.value),
        (gen_ai.GEN_AI_REQUEST_MODEL, "gpt-5.4-mini"),
        (gen_ai.GEN_AI_RESPONSE_FINISH_REASONS, ("tool_calls",)),
        (gen_ai.GEN_AI_USAGE_INPUT_TOKENS, 100),
        (gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS, 20),
        (gen_ai.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS, 64),
        (gen_ai.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS, 8),
    }
    assert lookup.attributes.items() >= {
        (gen_ai.GEN_AI_TOOL_NAME, "lookup"),
        (gen_ai.GEN_AI_TOOL_CALL_ID, "call_1"),
        (gen_ai.GEN_AI_TOOL_TYPE, "function"),
    }
    assert traces.errors() == {}


async def test_a_fallback_is_one_span_that_names_the_model_that_answered(dock, provider, traces):
    provider.queue(HttpError(503), "Hello.")
    model = AgentDockModel.fallback(provider.model("first", max_retries=0), provider.model("second"))

    await dock(model, tracing=traces.tracing()).run("Go.", session_id="s")

    (chat,) = traces.named("chat")
    assert (chat.name, chat.attributes[gen_ai.GEN_AI_RESPONSE_MODEL]) == ("chat first", "second")
    assert traces.errors() == {}


async def test_spans_nest_under_the_caller_through_tools_and_child_agents(dock, desk, traces):
    @tool
    def in_thread() -> None:
        """Makes a span."""
        with traces.span("query"):
            pass

    @tool
    async def on_loop() -> None:
        """Makes a span."""
        with traces.span("fetch"):
            await asyncio.sleep(0)

    child = dock([call("on_loop"), "Found."], on_loop, tracing=traces.tracing(agent_name="child"))
    replies = [call("in_thread"), call("ask", {"task": "Find it."}), "Done."]
    agent = dock(replies, in_thread, child.as_tool(name="ask", description="Asks."), tracing=traces.tracing())

    with traces.span("request"):
        handle = await agent.stream("Go.", session_id="s")
    await handle.result()

    chat = ("chat scripted",)
    below = ("invoke_agent child", chat, ("execute_tool on_loop", ("fetch",)), chat)
    run = (
        "invoke_agent",
        chat,
        ("execute_tool in_thread", ("query",)),
        chat,
        ("execute_tool ask", below),
        chat,
    )
    assert traces.tree() == [("request", run)]


async def test_concurrent_runs_keep_their_own_traces(dock, traces):
    agent = dock(lambda _: "One two three.", tracing=traces.tracing())

    async def request(name):
        with traces.span(name):
            await agent.run("Go.", session_id=name)

    await asyncio.gather(request("a"), request("b"))

    assert traces.tree() == [(name, ("invoke_agent", ("chat scripted",))) for name in "ab"]
    for name in "ab":
        trace_id = traces.named(name)[0].context.trace_id
        inside = [span for span in traces.named("chat") if span.context.trace_id == trace_id]
        assert [span.attributes[gen_ai.GEN_AI_CONVERSATION_ID] for span in inside] == [name]


async def test_a_pause_ends_a_span_and_the_resume_opens_another(dock, desk, traces):
    replies = [
        [REFUND, Usage(input_tokens=100, output_tokens=10)],
        ["Done.", Usage(input_tokens=130, output_tokens=5)],
    ]
    agent = dock(replies, *desk.tools, tracing=traces.tracing())

    with traces.span("ask"):
        waiting = await agent.run("Go.", session_id="s")
    with traces.span("approve"):
        await agent.resume(waiting.run_id, approve(waiting), session_id="s")

    assert traces.tree() == [
        ("ask", ("invoke_agent", ("chat scripted",))),
        ("approve", ("invoke_agent", ("execute_tool refund",), ("chat scripted",))),
    ]
    names = ["agentdock.run.id", "agentdock.run.status", gen_ai.GEN_AI_USAGE_INPUT_TOKENS]
    assert [[span.attributes[name] for name in names] for span in traces.named("invoke_agent")] == [
        [waiting.run_id, "waiting_for_approval", 100],
        [waiting.run_id, "completed", 130],
    ]
    assert traces.errors() == {}


async def test_a_childs_pause_is_no_error(dock, desk, traces):
    child = dock([REFUND, "Refunded."], *desk.tools, tracing=traces.tracing(agent_name="child"))
    ask = child.as_tool(name="ask", description="Asks.")
    agent = dock([call("ask", {"task": "Refund."}), "Done."], ask, tracing=traces.tracing())

    waiting = await agent.run("Go.", session_id="s")
    await agent.resume(waiting.run_id, approve(waiting), session_id="s")

    chat = ("chat scripted",)
    assert traces.tree() == [
        ("invoke_agent", chat, ("execute_tool ask", ("invoke_agent child", chat))),
        ("invoke_agent", ("execute_tool ask", ("invoke_agent child", ("execute_tool refund",), chat)), chat),
    ]
    assert traces.errors() == {}


async def test_failures_carry_a_code_and_no_text(dock, provider, traces):
    @tool
    def crash() -> None:
        """Raises."""
        raise RuntimeError("private")

    @tool
    def refuse() -> None:
        """Raises for the model."""
        raise ToolError("private")

    @tool(timeout=0.01)
    async def hang() -> None:
        """Takes too long."""
        await asyncio.Event().wait()

    provider.queue([Call("crash"), Call("refuse"), Call("hang")], HttpError(401, "private"))

    await dock(provider.model(), crash, refuse, hang, tracing=traces.tracing()).run("Go.", session_id="s")

    assert traces.errors() == {
        "invoke_agent": "model_credentials",
        "chat test-model": "model_credentials",
        "execute_tool crash": "tool_execution_failed",
        "execute_tool refuse": "tool_execution_failed",
        "execute_tool hang": "tool_timeout",
    }
    assert "private" not in traces.dump()


@pytest.mark.parametrize("during", ["chat", "execute_tool"])
async def test_a_stop_ends_every_span_and_is_no_error(dock, desk, provider, traces, during):
    provider.queue(["Well", HANG] if during == "chat" else Call("slow"))
    agent = dock(provider.model(), *desk.tools, tracing=traces.tracing())
    handle = await agent.stream("Go.", session_id="s")
    await (provider.hanging() if during == "chat" else desk.entered.wait())

    await agent.stop(handle.run_id)
    await handle.result()

    (run,), (cut,) = traces.named("invoke_agent"), traces.named(during)
    assert (run.attributes["agentdock.run.status"], cut.attributes["agentdock.cancelled"]) == (
        "cancelled",
        True,
    )
    assert traces.errors() == {}


@pytest.mark.parametrize("capture", [False, True])
async def test_content_is_recorded_only_when_asked_for_and_secrets_never(
    dock, desk, provider, traces, capture
):
    provider.queue([Think("my-thought"), Call("lookup", {"order_id": "my-order"}, id="call_1")], "my-answer")
    tracing = traces.tracing(capture_content=True) if capture else traces.tracing()

    await dock(provider.model(), *desk.tools, tracing=tracing).run(
        "my-prompt", {"token": "my-context"}, session_id="s", system_prompt="my-rules"
    )

    content = ["my-thought", "my-order", "my-answer", "my-prompt", "my-rules"]
    found = [text for text in [*content, "my-context", provider.api_key] if text in traces.dump()]
    assert found == (content if capture else [])


async def test_captured_content_has_the_conventions_form(dock, desk, traces):
    replies = [call("lookup", {"order_id": "A17"}, id="c1"), "It is 40."]
    agent = dock(replies, *desk.tools, tracing=traces.tracing(capture_content=True))

    await agent.run("How much?", session_id="s", system_prompt="Be brief.")

    def recorded(prefix, name):
        return json.loads(traces.named(prefix)[-1].attributes[name])

    def text(content):
        return [{"type": "text", "content": content}]

    arguments, output = {"order_id": "A17"}, '{"order_id":"A17","total":40}'
    assert recorded("chat", gen_ai.GEN_AI_SYSTEM_INSTRUCTIONS) == text("Be brief.")
    assert recorded("chat", gen_ai.GEN_AI_INPUT_MESSAGES) == [
        {"role": "user", "parts": text("How much?")},
        {
            "role": "assistant",
            "parts": [{"type": "tool_call", "id": "c1", "name": "lookup", "arguments": arguments}],
        },
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": output}]},
    ]
    assert recorded("chat", gen_ai.GEN_AI_OUTPUT_MESSAGES) == [
        {"role": "assistant", "parts": text("It is 40."), "finish_reason": "stop"}
    ]
    assert recorded("execute_tool", gen_ai.GEN_AI_TOOL_CALL_ARGUMENTS) == arguments
    assert recorded("execute_tool", gen_ai.GEN_AI_TOOL_CALL_RESULT) == json.loads(output)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "agentdock.tracing")
    with pytest.raises(ImportError, match=r"\[otel\] extra"):
        import agentdock.tracing  # noqa: F401


UNDER_LANGSMITH = """
import asyncio
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.langchain import wait_for_all_tracers
from agentdock import AgentDock, ApprovalDecision, tool
from agentdock_models import ScriptedModel

@tool(requires_approval=True)
def refund(order_id: str) -> str:
    "Refund an order."
    return "private"

async def application(_):
    model = ScriptedModel([ScriptedModel.call("refund", {"order_id": "private"}), "private"])
    async with AgentDock(model, tools=[refund]) as agent:
        waiting = await agent.run("private", {"token": "private"}, session_id="s")
        decision = ApprovalDecision(approval_id=waiting.approval_requests[0].approval_id, approved=True)
        print((await agent.resume(waiting.run_id, [decision], session_id="s")).status)

asyncio.run(application(None))
asyncio.run(RunnableLambda(application).ainvoke(None))
wait_for_all_tracers()
"""


def test_ambient_langsmith_tracing_sees_the_application_and_not_the_graph():
    uploads = []

    class LangSmith(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

        def do_POST(self):
            uploads.append(self.rfile.read(int(self.headers["content-length"])).decode())
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), LangSmith) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "PATH": os.environ["PATH"],
            "LANGSMITH_TRACING": "true",
            "LANGSMITH_API_KEY": "key",
            "LANGSMITH_DISABLE_RUN_COMPRESSION": "true",
            "LANGSMITH_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        }
        output = subprocess.check_output([sys.executable, "-c", UNDER_LANGSMITH], env=settings, text=True)
        server.shutdown()

    assert output.split() == ["completed"] * 2
    sent = "".join(uploads)
    runs = set(re.findall(r'name="post\.([\w-]+)"', sent))
    assert (len(runs), '"application"' in sent, "private" in sent) == (1, True, False)


@pytest.mark.parametrize(
    ("wire", "name"),
    [
        ("azure", "AZURE_AI_OPENAI"),
        ("gemini", "GCP_GEMINI"),
        ("bedrock", "AWS_BEDROCK"),
        ("anthropic", "ANTHROPIC"),
    ],
)
async def test_providers_have_the_names_of_the_conventions(provider, traces, wire, name):
    provider.queue("Hi")
    async with AgentDock(provider.model(wire=wire), tracing=traces.tracing()) as agent:
        await agent.run("Hello", session_id="s")
    names = {span.attributes[gen_ai.GEN_AI_PROVIDER_NAME] for span in traces.named()}
    assert names == {gen_ai.GenAiProviderNameValues[name].value}
