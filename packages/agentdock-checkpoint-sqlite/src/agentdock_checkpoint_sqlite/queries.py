"""The SQL that pages through a selection or counts it.

In every statement ?1 is the time and ?2 the collection.
"""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any

from agentdock_checkpoint import Cursor, Selection

from .schema import LIVE, SIBLINGS

_FEW = 1000
"""Below this many documents, reading all that have a tag beats walking an order."""

_EXPIRED = f"""SELECT key FROM agentdock_documents INDEXED BY agentdock_expiry
    WHERE expires_at <= ?1 AND leased_until <= ?1 AND collection = ?2 AND (tags != '[]' OR orders NOTNULL)
    LIMIT {_FEW}"""
_MAY_HAVE_EXPIRED = f"key IN ({_EXPIRED}) OR (SELECT count(*) FROM ({_EXPIRED})) = {_FEW}"
_ITS_DOCUMENT = "d.collection = ?2 AND d.key = e.key"


class Query:
    """One statement about a selection, with the values that it binds."""

    def __init__(self, db: sqlite3.Connection, now: float, selection: Selection) -> None:
        self._db, self._selection = db, selection
        self._values: list[object] = [now, selection.collection]

    def count(self) -> int:
        sql = f"SELECT count(*) FROM ({self._entries(None, False)})"
        return int(self._db.execute(sql, self._values).fetchone()[0])

    def page(self, after: Cursor | None, offset: int, limit: int, descending: bool) -> list[Any]:
        way = "DESC" if descending else "ASC"
        sql = f"""SELECT e.key, body, e.sort, version, incarnation, length, leased_until > ?1 FROM (
                {self._entries(after, descending)}
                ORDER BY sort {way}, key {way} LIMIT {self._bind(limit)} OFFSET {self._bind(offset)}
            ) e CROSS JOIN agentdock_documents d ON {_ITS_DOCUMENT} ORDER BY e.sort {way}, e.key {way}"""
        return self._db.execute(sql, self._values).fetchall()

    def _entries(self, after: Cursor | None, descending: bool) -> str:
        """The sort key and key of each selected document."""
        tags, order = self._selection.tags, self._selection.order
        if len(tags) + (order is not None) == 1:
            entries = self._walk(tags[0] if tags else f"{order} ")
        else:
            is_rare, _, tag = max((*self._sparseness(tag), tag) for tag in tags)
            if order is None:
                entries = self._walk(tag)
            else:
                entries = self._look_up(tag, order) if is_rare else self._walk(f"{order} ")
        within = "".join(
            f" AND (sort, key) {sign} ({self._bind(sort)}, {self._bind(key)})"
            for sign, (sort, key) in self._selection.bounds(after, descending)
        )
        return f"SELECT sort, key FROM ({entries}) WHERE true {within}"

    def _walk(self, index: str) -> str:
        """An entry's document is looked up only if the entry lacks its tags, or if it may have expired."""
        others = [tag for tag in self._selection.tags if tag != index]
        return f"""SELECT sort, key FROM agentdock_tags e WHERE collection = ?2 AND tag = {self._bind(index)}
            AND CASE WHEN NOT (true {self._having("siblings", others)}) THEN false
            WHEN {_MAY_HAVE_EXPIRED} {"OR siblings ISNULL" if others else ""}
            THEN EXISTS (SELECT 1 FROM agentdock_documents d
                WHERE {_ITS_DOCUMENT} AND {LIVE} {self._having(SIBLINGS.format("d"), others)})
            ELSE true END"""

    def _look_up(self, tag: str, order: str) -> str:
        return f"""SELECT o.value AS sort, e.key FROM agentdock_tags e
            CROSS JOIN agentdock_documents d ON {_ITS_DOCUMENT} CROSS JOIN json_each(d.orders) o
            WHERE e.collection = ?2 AND tag = {self._bind(tag)} AND o.key = {self._bind(order)} AND {LIVE}
            {self._having(SIBLINGS.format("d"), self._selection.tags)}"""

    def _sparseness(self, tag: str) -> tuple[bool, tuple[str, ...]]:
        """Whether the tag has few documents, or else how far along the shared order its first few reach."""
        sql = f"""SELECT sort, key FROM agentdock_tags WHERE collection = ? AND tag = ?
            ORDER BY sort, key LIMIT 1 OFFSET {_FEW}"""
        reach = self._db.execute(sql, (self._selection.collection, tag)).fetchall()
        return not reach, reach[0] if reach else ()

    def _having(self, siblings: str, tags: Sequence[str]) -> str:
        return "".join(f" AND instr({siblings}, {self._bind(' ' + json.dumps(tag))})" for tag in tags)

    def _bind(self, value: object) -> str:
        self._values.append(value)
        return f"?{len(self._values)}"
