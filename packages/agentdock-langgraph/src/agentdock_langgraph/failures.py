"""Where LangGraph gives only an exception's text, keeps from clients what the server would."""

import logging
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler

from agentdock_server import public_error

logger = logging.getLogger("agentdock.server")


def error_text(error: BaseException | str) -> str:
    """A task's error, which reads the same before a checkpoint has made a `repr` of it as after."""
    return public_error(repr(error) if isinstance(error, BaseException) else error)["message"]


class ToolErrors(BaseCallbackHandler):
    """Sees the exceptions of one run's tools, whose classes the mode `tools` leaves out."""

    run_inline = True
    ignore_chain = ignore_chat_model = ignore_custom_event = ignore_llm = ignore_retriever = True

    def __init__(self) -> None:
        self._plain: set[str] = set()

    def on_tool_error(self, error: BaseException, **_: Any) -> None:
        if public_error(error)["message"] == str(error):
            self._plain.add(str(error))
        elif isinstance(error, Exception):
            # The graph may go on, and then nothing else would log it.
            logger.warning("A tool failed.", exc_info=error)

    def public(self, text: str) -> str:
        """What a client is told of the exception that had this text."""
        return text if text in self._plain else public_error(Exception())["message"]
