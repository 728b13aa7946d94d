"""A self-hosted Agent Protocol server, and HTTP for Agentdock agents."""

from agentdock_checkpoint.coordination import RunQueue

from .app import Extension, create_app
from .auth import User
from .encoding import Json
from .errors import ApiError
from .failures import public_error, public_failure
from .formats import format_of, with_format
from .graph import AgentGraph, Chunk, FullGraph, GraphRun, Scope, Storage
from .guards import Guards
from .memory.items import ItemStore
from .memory.vectors import SemanticIndex
from .server import Server
from .settings import ConfigurableHeaders, Settings, Ttl
from .webhooks.policy import Webhooks

__all__ = [
    "AgentGraph",
    "ApiError",
    "Chunk",
    "ConfigurableHeaders",
    "Extension",
    "FullGraph",
    "GraphRun",
    "Guards",
    "ItemStore",
    "Json",
    "RunQueue",
    "Scope",
    "SemanticIndex",
    "Server",
    "Settings",
    "Storage",
    "Ttl",
    "User",
    "Webhooks",
    "create_app",
    "format_of",
    "public_error",
    "public_failure",
    "with_format",
]
