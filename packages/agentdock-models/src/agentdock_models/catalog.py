"""Prices and context windows."""

from .assembler import Tokens


def context_window(provider: str, name: str) -> int | None:
    return None


def cost(provider: str, name: str, tokens: Tokens) -> float | None:
    return None
