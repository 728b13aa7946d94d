"""What a node gives its graph: messages for the state, and tokens and progress for the streams."""

from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langgraph.config import get_stream_writer
from langgraph.graph.message import push_message

from agentdock_contracts import RunResult, text_of
from agentdock_contracts.langchain_format import (
    chat_message,
    last_chunk,
    result_of,
    text_chunk,
    tool_message,
    transcript,
)

from ..runs.handle import RunHandle

_CLASSES: dict[str, type[BaseMessage]] = {
    "ai": AIMessage,
    "AIMessageChunk": AIMessageChunk,
    "tool": ToolMessage,
}


def messages_of(result: RunResult) -> list[BaseMessage]:
    """The run's replies and its tools' results, each marked with where it came from."""
    origin = {"agentdock_session_id": result.session_id, "agentdock_run_id": result.run_id}
    made = [each for each in transcript(result.messages, {}) if each["type"] in _CLASSES]
    for message in made:
        message["response_metadata"] |= origin
    made[-1]["response_metadata"]["finish_reason"] = result.finish_reason
    return [_message(each) for each in made]


async def relay(handle: RunHandle, reply_id: str) -> None:
    """Pass a run's events on as they come. `reply_id` is the reply whose calls a resume goes on with."""
    async for event in handle:
        match event.type:
            case "message.part.delta" if event.part.type == "text" or event.part.type == "reasoning":
                _push(text_chunk(event.message_id, **{event.part.type: event.part.text}))
            case "message.completed" if event.status != "discarded" and event.role == "assistant":
                reply_id = event.message_id
                _push(last_chunk(chat_message(reply_id, event.role, event.content, event.status)))
            case "tool.completed":
                _push(tool_message(event.result, reply_id))
            case "tool.failed":
                _push(tool_message(result_of(event.error), reply_id))
            case "tool.progress":
                get_stream_writer()({"tool_call_id": event.tool_call_id, "progress": text_of(event.content)})


def _push(fields: dict[str, Any]) -> None:
    push_message(_message(fields), state_key=None)


def _message(fields: dict[str, Any]) -> BaseMessage:
    return _CLASSES[fields["type"]](**fields)
