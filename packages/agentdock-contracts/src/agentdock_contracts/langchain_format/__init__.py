"""Messages and approvals as the JSON that LangChain's and LangGraph's clients know. It imports neither."""

from .approvals import Answer, check_answerer, decide, interrupt_of, read_answer, warning_of
from .messages import chat_message, last_chunk, parts_of, result_of, text_chunk, tool_message, transcript

__all__ = [
    "Answer",
    "chat_message",
    "check_answerer",
    "decide",
    "interrupt_of",
    "last_chunk",
    "parts_of",
    "read_answer",
    "result_of",
    "text_chunk",
    "tool_message",
    "transcript",
    "warning_of",
]
