"""OpenTelemetry spans for runs, model calls and tools, by the GenAI semantic conventions."""

from asyncio import CancelledError
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_core import to_json

try:
    from opentelemetry import trace
except ImportError as error:
    raise ImportError(
        "Tracing needs opentelemetry-api. Install agentdock with its [otel] extra, from the same path, wheel "
        "folder or git URL as before."
    ) from error

from agentdock_contracts import Json, Message, Part, ToolCall, Usage
from agentdock_models import Model, ModelError, ModelReply

from .middleware import CallModel, CallRun, CallTool, Middleware, ModelCall, RunContext
from .tools.context import ToolError
from .values import MEDIA, as_text

__all__ = ["Tracing"]

# Where the conventions have another name for a provider than LangChain has.
_PROVIDERS = {
    "amazon_bedrock": "aws.bedrock",
    "anthropic-bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "ibm": "ibm.watsonx.ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class Tracing(Middleware):
    """Pass it as `AgentDock(tracing=...)`. With no `tracer_provider`, it uses the global one.

    Spans hold prompts, answers, arguments and results only with `capture_content=True`.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        *,
        agent_name: str | None = None,
        capture_content: bool = False,
    ) -> None:
        self._tracer = trace.get_tracer("agentdock", tracer_provider=tracer_provider)
        self._agent_name = agent_name
        self._capture = capture_content

    async def wrap_run(self, run: RunContext, call_next: CallRun) -> None:
        attributes = {
            **_about_model(run, run.model),
            "gen_ai.agent.name": self._agent_name,
            "agentdock.run.id": run.run_id,
            "agentdock.session.namespace": run.session_namespace,
        }
        earlier = _about_usage(run.usage)
        with self._span("invoke_agent", self._agent_name, attributes) as span:
            result = await call_next()
            # A run's usage goes on across pauses, and a sum over its spans must count each token once.
            total = _known(_about_usage(result.usage))
            _set(span, {name: figure - (earlier[name] or 0) for name, figure in total.items()})
            span.set_attribute("agentdock.run.status", result.status)
            _fail(span, result.error_code)

    async def wrap_tool(self, call: ToolCall, run: RunContext, call_next: CallTool) -> Any:
        attributes = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.tool_call_id,
            "gen_ai.tool.type": "function",
        }
        with self._span("execute_tool", call.name, attributes) as span:
            if not (self._capture and span.is_recording()):
                return await call_next()
            span.set_attribute("gen_ai.tool.call.arguments", as_text(call.input))
            try:
                result = await call_next()
            except ToolError as error:
                span.set_attribute("gen_ai.tool.call.result", str(error))
                raise
            span.set_attribute("gen_ai.tool.call.result", _about_result(result))
            return result

    async def wrap_model(self, request: ModelCall, run: RunContext, call_next: CallModel) -> ModelReply:
        model = request.model
        with self._span("chat", model.name, _about_model(run, model), trace.SpanKind.CLIENT) as span:
            capture = self._capture and span.is_recording()
            if capture:
                _set(span, _about_input(request))
            try:
                reply = await call_next(request)
            except ModelError as error:
                _set(span, _about_usage(error.usage))
                raise
            response = {
                "gen_ai.response.model": reply.model or model.name,
                "gen_ai.response.finish_reasons": [reply.finish_reason],
            }
            _set(span, response | _about_usage(reply.usage))
            if capture:
                message = _message(Message(role="assistant", content=reply.content))
                span.set_attribute(
                    "gen_ai.output.messages", as_text([message | {"finish_reason": reply.finish_reason}])
                )
            return reply

    @contextmanager
    def _span(
        self,
        operation: str,
        subject: str | None,
        attributes: dict[str, Any],
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> Iterator[trace.Span]:
        # An exception's text may hold content, so only its code or class is recorded.
        with self._tracer.start_as_current_span(
            f"{operation} {subject}" if subject else operation,
            kind=kind,
            attributes=_known({"gen_ai.operation.name": operation, **attributes}),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except CancelledError:
                span.set_attribute("agentdock.cancelled", True)
                raise
            except ToolError as error:
                _fail(span, error.error_code)
                raise
            except Exception as error:
                _fail(span, getattr(error, "code", type(error).__name__))
                raise


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _set(span: trace.Span, attributes: dict[str, Any]) -> None:
    span.set_attributes(_known(attributes))


def _fail(span: trace.Span, code: str | None) -> None:
    if code:
        span.set_attribute("error.type", code)
        span.set_status(trace.StatusCode.ERROR)


def _about_model(run: RunContext, model: Model | None) -> dict[str, Any]:
    return {
        "gen_ai.provider.name": model and _PROVIDERS.get(model.provider, model.provider),
        "gen_ai.request.model": model and model.name,
        "gen_ai.conversation.id": run.session_id,
    }


def _about_usage(usage: Usage) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "agentdock.usage.cost": usage.cost,
    }


def _about_input(request: ModelCall) -> dict[str, Any]:
    prompt = request.system_prompt
    return {
        "gen_ai.system_instructions": prompt and as_text([{"type": "text", "content": prompt}]),
        "gen_ai.input.messages": as_text([_message(message) for message in request.messages]),
    }


def _about_result(result: object) -> str:
    if (
        isinstance(result, list)
        and (plain := [each for each in result if not isinstance(each, MEDIA)]) != result
    ):
        result = plain[0] if len(plain) == 1 else plain
    return result if isinstance(result, str) else to_json(result, serialize_unknown=True).decode()


def _message(message: Message) -> dict[str, Json]:
    return {"role": message.role, "parts": [_part(part) for part in message.content]}


def _part(part: Part) -> dict[str, Json]:
    match part.type:
        case "text" | "reasoning":
            return {"type": part.type, "content": part.text}
        case "tool-call":
            return {"type": "tool_call", "id": part.tool_call_id, "name": part.name, "arguments": part.input}
        case "tool-result":
            return {"type": "tool_call_response", "id": part.tool_call_id, "response": part.output}
    return {"type": part.type}
