"""A self-hosted Agent Protocol server, and HTTP for Agentdock agents."""

from .app import Extension, create_app
from .auth import User
from .encoding import Json
from .engine.queue import RunQueue
from .errors import ApiError
from .graph import AgentGraph, Chunk, FullGraph, GraphRun, Scope, Storage
from .server import Server
from .settings import Settings, Ttl

__all__ = [
    "AgentGraph",
    "ApiError",
    "Chunk",
    "Extension",
    "FullGraph",
    "GraphRun",
    "Json",
    "RunQueue",
    "Scope",
    "Server",
    "Settings",
    "Storage",
    "Ttl",
    "User",
    "create_app",
]
