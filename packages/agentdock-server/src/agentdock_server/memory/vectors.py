"""The vectors of semantic search."""

import math
import struct
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Protocol

from ..encoding import Json


class SemanticIndex(Protocol):
    """Turns items and queries into vectors. `agentdock_langgraph.semantic_index` makes one."""

    async def embed_item(self, value: Json, fields: Sequence[str] | None) -> Sequence[Sequence[float]]:
        """A vector for each text at those paths, or at the index's own."""

    async def embed_query(self, query: str) -> Sequence[float]:
        """The vector that items are ranked against."""


def unit(vector: Sequence[float]) -> tuple[float, ...]:
    """The vector's direction, which is empty if it has none."""
    length = math.hypot(*vector)
    return tuple(each / length for each in vector) if 0 < length < math.inf else ()


def pack(vector: Sequence[float]) -> str:
    direction = unit(vector)
    return b64encode(struct.pack(f"<{len(direction)}f", *direction)).decode()


def best_score(query: tuple[float, ...], packed: Sequence[str]) -> float | None:
    """The highest cosine. Vectors of another size came from another model, and don't count."""
    layout = struct.Struct(f"<{len(query)}f")
    vectors = [layout.unpack(raw) for raw in map(b64decode, packed) if raw and len(raw) == layout.size]
    # Between unit vectors the distance gives the cosine, and `dist` is a loop in C.
    return max((1 - math.dist(query, vector) ** 2 / 2 for vector in vectors), default=None)
