"""Hooks, durations, guardrails and reflection. Each also serves a plain `AgentDock`."""

from .durations import format_duration, parse_duration
from .guardrails import Guardrails
from .guards import Guard, content_guard, custom_guard, length_guard, topic_guard
from .hook_registry import HookNotWaitingError, HookRegistry, get_hook_registry
from .hooks import Hook, HookRejectedError, HookTimeoutError, PendingHook, define_hook
from .reflection import Reflection, reflecting
from .screening import GuardrailError

__all__ = [
    "Guard",
    "GuardrailError",
    "Guardrails",
    "Hook",
    "HookNotWaitingError",
    "HookRegistry",
    "HookRejectedError",
    "HookTimeoutError",
    "PendingHook",
    "Reflection",
    "content_guard",
    "custom_guard",
    "define_hook",
    "format_duration",
    "get_hook_registry",
    "length_guard",
    "parse_duration",
    "reflecting",
    "topic_guard",
]
