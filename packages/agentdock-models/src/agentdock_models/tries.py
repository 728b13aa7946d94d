"""What passes from one try of a call to the next, on the same model or on another."""

from dataclasses import replace

from agentdock_contracts import Usage

from .exchange import ModelReply, ModelRequest


class Tries:
    """Counts each failed try once, since the provider bills for one that failed half way."""

    __slots__ = ("_on_retry", "_streamed", "failed")

    def __init__(self, request: ModelRequest) -> None:
        self.failed: Usage | None = None
        """The usage of the failed tries that the caller hasn't been told of."""
        self._on_retry = request.on_retry
        self._streamed = False

    @property
    def may_repeat(self) -> bool:
        """Whether another try is possible without the caller seeing the start of two replies as one."""
        return self._on_retry is not None or not self._streamed

    def fail(self, usage: Usage, *, streamed: bool) -> Usage:
        """Note a failed try, and return the usage that its error should have."""
        self._streamed |= streamed
        self.failed = self.failed + usage if self.failed else usage
        return self.failed

    async def withdraw(self) -> None:
        """Before another try, hand the last one over to a caller that can take it."""
        if self._on_retry and self.failed:
            usage, self.failed = self.failed, None
            await self._on_retry(usage)

    def succeed(self, reply: ModelReply) -> ModelReply:
        """The reply, with the usage of the failed tries that is still uncounted."""
        if self.failed is None:
            return reply
        size = reply.context_tokens or reply.usage.input_tokens
        return replace(reply, usage=self.failed + reply.usage, context_tokens=size)
