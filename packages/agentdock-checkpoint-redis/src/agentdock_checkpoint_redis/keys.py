"""Where a document is kept, and what a script's view of it means."""

from collections.abc import Sequence
from typing import Any

from agentdock_checkpoint import Document

from .server import Command


class Keys:
    """The names of the keys under one prefix."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def index(self, collection: str, name: str) -> str:
        return f"{self._prefix}:index {collection} {name}"

    def hash(self, collection: str, key: str) -> str:
        return f"{self._prefix}:{{{collection} {key}}}"

    def script(self, script: str, collection: str, key: str, *values: object, stamp: str = "") -> Command:
        # EVAL, unlike EVALSHA, needs nothing loaded again after a restart or a failover.
        name = self.hash(collection, key)
        keys = (name, f"{name}:log", f"{name}:intent:{stamp}") if stamp else (name, f"{name}:log")
        return ("EVAL", script, len(keys), *keys, *values)


def to_document(collection: str, key: str, view: Sequence[Any]) -> Document:
    body, sort, version, incarnation, length, leased, _ = view
    return Document(
        collection=collection,
        key=key,
        body=body,
        sort=sort.decode(),
        version=version.decode(),
        incarnation=incarnation.decode(),
        length=int(length),
        leased=bool(leased),
    )
