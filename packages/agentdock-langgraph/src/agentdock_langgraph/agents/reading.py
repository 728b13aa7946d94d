"""Reads a run's input and its command, and refuses what an agent can't take."""

from typing import Any, NamedTuple

from langchain_core.messages import HumanMessage, convert_to_messages
from pydantic import ValidationError

from agentdock_contracts import InvalidResumeError, Prompt
from agentdock_contracts.langchain_format import Answer, parts_of, read_answer
from agentdock_server import ApiError


class Asked(NamedTuple):
    """A run's input."""

    prompt: Prompt
    message_id: str | None


def read_input(given: Any) -> Asked:
    """The one new message of the user, or 422."""
    if not isinstance(given, dict) or given.keys() != {"messages"}:
        raise ApiError(422, 'input: An agent takes {"messages": [one message of the user]} and nothing else.')
    listed = given["messages"] if isinstance(given["messages"], list) else [given["messages"]]
    if len(listed) != 1:
        raise ApiError(422, "input.messages: Send only the new message. The agent keeps the earlier ones.")
    try:
        (message,) = convert_to_messages(listed)
        blocks = message.content_blocks
    except (ValueError, TypeError, KeyError, AttributeError, NotImplementedError):
        raise ApiError(422, "input.messages: A message needs a role or type, and content.") from None
    if not isinstance(message, HumanMessage):
        raise ApiError(422, "input.messages: It must be a message of the user.")
    if len(message.id or "") > 200:
        raise ApiError(422, "input.messages: An id may have at most 200 characters.")
    try:
        prompt = parts_of(blocks)
    except ValidationError:
        raise ApiError(422, "input.messages: Content is text, or media with a URL or typed data.") from None
    if all(part.type == "text" and not part.text.strip() for part in prompt):
        raise ApiError(422, "input.messages: The message is empty.")
    return Asked(prompt, message.id)


def read_resume(resume: Any) -> tuple[str | None, Answer]:
    """The id of the interrupt, if it is named, and the answer. Otherwise 422."""
    interrupt_id = None
    if isinstance(resume, dict) and [len(key) for key in resume] == [32]:
        ((interrupt_id, resume),) = resume.items()
    try:
        return interrupt_id, read_answer(resume)
    except InvalidResumeError as error:
        raise ApiError(422, f"command.resume: {error}") from None
