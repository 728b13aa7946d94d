"""A call of a server's tool, with each of the server's questions put to the user.

A question pauses the run, and the tool is then entered again from the top. So what the server asked is stored
as a step, and so is each reply to it. No request that has been sent is sent again by a later entry.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from mcp import types

from agentdock_contracts import InvalidArgumentError, Json

from ..tools.context import ToolContext, ToolError, WaitTimeoutError
from .requests import Answers, Asked, CallRequest, HeldRequests
from .results import output_of

logger = logging.getLogger("agentdock")

_MAX_ROUNDS = 100
_LOST = (
    "The MCP server can no longer take the answer to its question. The call had begun and wasn't made again, "
    "so the outcome is unknown."
)


class McpCall:
    """One entry of the tool."""

    def __init__(
        self, send: Callable[..., CallRequest], held: HeldRequests, ctx: ToolContext, *, repeatable: bool
    ) -> None:
        self._send = send
        self._held = held
        self._ctx = ctx
        self._repeatable = repeatable
        self._rounds: list[tuple[Asked, Answers]] = []
        self._result: types.CallToolResult | None = None

    async def run(self) -> object:
        # The first request isn't a step, so a call with no question stores nothing more than any tool's.
        first = None if self._ctx.all_decisions else await self._outcome(self._send())
        if isinstance(first, types.CallToolResult):
            return output_of(first)
        stored = await self._ctx.step("mcp:0", partial(self._store, first))
        while stored is not None:
            asked = Asked.model_validate(stored)
            self._rounds.append((asked, await self._ask_user(asked)))
            stored = await self._ctx.step(f"mcp:{len(self._rounds)}", self._reply)
        if self._result is None:
            raise ToolError("The call ended, but its result was lost.", outcome_unknown=True)
        return output_of(self._result)

    async def _store(self, outcome: types.CallToolResult | Asked | None) -> Json:
        """A result isn't stored in the step, since it may be larger than a step allows."""
        if isinstance(outcome, Asked):
            return outcome.model_dump(mode="json", by_alias=True, exclude_none=True)
        self._result = outcome
        return None

    async def _reply(self) -> Json:
        outcome = await self._continue(*self._rounds[-1])
        if outcome is None and self._repeatable:
            outcome = await self._start_again()
        if outcome is None:
            raise ToolError(_LOST, outcome_unknown=True)
        return await self._store(outcome)

    async def _continue(self, asked: Asked, answers: Answers) -> types.CallToolResult | Asked | None:
        """`None` if the server no longer waits for these answers, or not on a connection of ours."""
        if asked.held is None:
            try:
                return await self._outcome(self._send(input_responses=answers, request_state=asked.state))
            except ToolError as error:
                if error.outcome_unknown:
                    raise
                logger.warning("An answer to an MCP server's question wasn't taken. %s", error)
                return None
        if (request := self._held.take(asked.held)) is None:
            return None
        request.ctx = self._ctx
        request.give(answers)
        return await self._outcome(request)

    async def _start_again(self) -> types.CallToolResult | Asked | None:
        """An earlier answer is used only for the very same question."""
        outcome: types.CallToolResult | Asked | None = await self._outcome(self._send())
        for asked, answers in self._rounds:
            if isinstance(outcome, Asked) and _wording(outcome) == _wording(asked):
                outcome = await self._continue(outcome, answers)
        return outcome

    async def _outcome(self, request: CallRequest) -> types.CallToolResult | Asked:
        outcome = await request.outcome()
        if isinstance(outcome, Asked) and outcome.held:
            self._held.hold(request)
        return outcome

    async def _ask_user(self, asked: Asked) -> Answers:
        try:
            if len(self._rounds) >= _MAX_ROUNDS:
                raise InvalidArgumentError(f"It has asked {_MAX_ROUNDS} times in one call.")
            return {key: await _answer(self._ctx, question) for key, question in asked.questions.items()}
        except (InvalidArgumentError, ValueError) as error:
            self._held.drop(asked.held)
            message = f"The MCP server's question can't be put to the user. {error}"
            raise ToolError(message, outcome_unknown=True) from error


async def _answer(ctx: ToolContext, question: types.ElicitRequestParams) -> types.ElicitResult:
    prompt = question.message.strip() or "The tool needs more information."
    try:
        if isinstance(question, types.ElicitRequestFormParams):
            content = await ctx.ask(prompt, answer=question.requested_schema)
            return types.ElicitResult(action="accept", content=content)
        await ctx.ask(f"{prompt}\n{question.url}", answer={})
        return types.ElicitResult(action="accept")
    except ToolError as error:
        return types.ElicitResult(action="cancel" if isinstance(error, WaitTimeoutError) else "decline")


def _wording(asked: Asked) -> dict[str, Any]:
    shown = {"message", "requested_schema", "url"}
    return {key: question.model_dump(include=shown) for key, question in asked.questions.items()}
