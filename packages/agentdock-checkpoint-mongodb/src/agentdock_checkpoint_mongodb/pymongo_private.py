"""Every use of PyMongo's private names. The package's requirements cap its version for them."""

from typing import Any

from pymongo import AsyncMongoClient


def copy_client(client: Any) -> AsyncMongoClient[dict[str, Any]]:
    """A new client with the settings of PyMongo's or Motor's `client`, and no connections kept ready."""
    settings = (client if isinstance(client, AsyncMongoClient) else client.delegate)._init_kwargs
    return AsyncMongoClient(**{**settings, "minPoolSize": 0})
