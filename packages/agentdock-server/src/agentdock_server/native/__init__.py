"""HTTP for an Agentdock agent, to mount in a Starlette or FastAPI application."""

from .app import agent_api
from .callers import Caller, ContextFor, Identify

__all__ = ["Caller", "ContextFor", "Identify", "agent_api"]
