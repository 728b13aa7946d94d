"""Wrapped clients, which `AgentDockHub.wrap_anthropic` makes."""

import copy
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anthropic

from .events import secrets_of
from .middleware import Reporter
from .scopes import AsyncSession, Session, in_thread
from .sessions import SessionStatus

S = TypeVar("S", Session, AsyncSession)


class _Wrapped(Generic[S]):
    _session_class: type[S]
    _plain_class: type
    _reporter: Reporter

    def with_session(
        self, *, agent_type: str | None = None, name: str | None = None, model: str | None = None
    ) -> S:
        """Start a session. It waits for nothing."""
        return self._session_class(self._reporter.scope, agentType=agent_type, name=name, model=model)

    if not TYPE_CHECKING:  # Type checkers keep Anthropic's signature.

        def copy(self, **options):
            # Anthropic's `copy` passes credentials on only for its own classes.
            plain = copy.copy(self)
            plain.__class__ = self._plain_class
            return _wrapped_copy(plain, self._reporter, options)

        with_options = copy


class _Sync(_Wrapped[Session]):
    _session_class = Session

    def end_session(self, *, status: SessionStatus = "terminated", error: str | None = None) -> None:
        """End the current session, and wait up to three seconds for the hub to have it."""
        self._reporter.scope.end(None, status, error)()


class _Async(_Wrapped[AsyncSession]):
    _session_class = AsyncSession

    async def end_session(self, *, status: SessionStatus = "terminated", error: str | None = None) -> None:
        """End the current session, and wait up to three seconds for the hub to have it."""
        await in_thread(self._reporter.scope.end(None, status, error))


class WrappedAnthropic(_Sync, anthropic.Anthropic):
    """An `Anthropic` client that reports to the hub."""


class WrappedAsyncAnthropic(_Async, anthropic.AsyncAnthropic):
    """An `AsyncAnthropic` client that reports to the hub."""


class WrappedAnthropicBedrock(_Sync, anthropic.AnthropicBedrock):
    """An `AnthropicBedrock` client that reports to the hub."""


class WrappedAsyncAnthropicBedrock(_Async, anthropic.AsyncAnthropicBedrock):
    """An `AsyncAnthropicBedrock` client that reports to the hub."""


class WrappedAnthropicBedrockMantle(_Sync, anthropic.AnthropicBedrockMantle):
    """An `AnthropicBedrockMantle` client that reports to the hub."""


class WrappedAsyncAnthropicBedrockMantle(_Async, anthropic.AsyncAnthropicBedrockMantle):
    """An `AsyncAnthropicBedrockMantle` client that reports to the hub."""


class WrappedAnthropicVertex(_Sync, anthropic.AnthropicVertex):
    """An `AnthropicVertex` client that reports to the hub."""


class WrappedAsyncAnthropicVertex(_Async, anthropic.AsyncAnthropicVertex):
    """An `AsyncAnthropicVertex` client that reports to the hub."""


_WRAPPED: dict[type, type] = {
    anthropic.Anthropic: WrappedAnthropic,
    anthropic.AsyncAnthropic: WrappedAsyncAnthropic,
    anthropic.AnthropicBedrock: WrappedAnthropicBedrock,
    anthropic.AsyncAnthropicBedrock: WrappedAsyncAnthropicBedrock,
    anthropic.AnthropicBedrockMantle: WrappedAnthropicBedrockMantle,
    anthropic.AsyncAnthropicBedrockMantle: WrappedAsyncAnthropicBedrockMantle,
    anthropic.AnthropicVertex: WrappedAnthropicVertex,
    anthropic.AsyncAnthropicVertex: WrappedAsyncAnthropicVertex,
}


def wrap(client: object, reporter: Reporter) -> Any:
    if isinstance(client, _Wrapped):
        raise TypeError("The client is wrapped already. Wrap the original one.")
    if not isinstance(client, tuple(_WRAPPED)):
        raise TypeError(f"Expected an Anthropic or AsyncAnthropic client, not {type(client).__name__}.")
    return _wrapped_copy(client, reporter, {})


def _wrapped_copy(client: Any, reporter: Reporter, options: Mapping[str, Any]) -> Any:
    """A copy of the client with a reporter of its own first, whatever middleware the options ask for."""
    wanted = options.get("middleware", anthropic.not_given)
    others = client.middleware if isinstance(wanted, anthropic.NotGiven) else wanted or ()
    own = Reporter(reporter.policy, reporter.scope)
    middleware = [own, *(other for other in others if getattr(other, "scope", None) is not own.scope)]
    wrapped = client.copy(**{**options, "middleware": middleware})
    wrapped.__class__ = _wrapped_class(wrapped.__class__)
    wrapped._reporter, own.secrets = own, secrets_of(wrapped, own.policy.key)
    return wrapped


@cache
def _wrapped_class(plain: type) -> type:
    """A subclass that keeps the client's own behaviour, and its name, which goes into the User-Agent."""
    base = next(_WRAPPED[kind] for kind in plain.__mro__ if kind in _WRAPPED)
    return type(plain.__name__, (base, plain), {"_plain_class": plain})
