"""`agentdock-agent`, the terminal client."""

from .arguments import main

__all__ = ["main"]
