"""Every private name of langgraph-sdk that the server uses. pyproject.toml caps its version for them."""

from collections.abc import Callable, Sequence
from typing import Any

from langgraph_sdk import Auth


def authenticate_handler(auth: Auth) -> Callable[..., Any] | None:
    return auth._authenticate_handler


def handlers_for(auth: Auth, resource: str, action: str) -> Sequence[Callable[..., Any]]:
    keys = ((resource, action), (resource, "*"), ("*", action))
    return next(filter(None, map(auth._handlers.get, keys)), auth._global_handlers)
