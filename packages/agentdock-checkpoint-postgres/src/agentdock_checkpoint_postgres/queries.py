"""The SQL that pages through a selection or counts it. In every statement $1 is the collection.

None joins two indexes. Statistics don't tell one tag from another, so the planner would join them badly.
"""

from agentdock_checkpoint import Cursor, Selection

from .schema import LIVE, NOW

_FEW = 1000
"""Below this many documents, reading all that have a tag beats walking an order."""


def sparsest_tag(tables: str) -> str:
    """Of the tags $2, one that has few documents, or else the one whose first few reach furthest."""
    return f"""SELECT wanted, reach.key IS NULL FROM unnest($2::text[]) wanted LEFT JOIN LATERAL (
            SELECT sort, key FROM {tables}_tags WHERE collection = $1 AND tag = wanted
            ORDER BY sort, key LIMIT 1 OFFSET (SELECT {_FEW})
        ) reach ON true ORDER BY sort DESC NULLS FIRST, key DESC LIMIT 1"""


class Query:
    """One statement about a selection, with the `values` that it binds. `tag` is its sparsest, if any."""

    def __init__(self, tables: str, selection: Selection, tag: str | None, is_rare: bool) -> None:
        self._tables, self._selection, self._tag, self._is_rare = tables, selection, tag, is_rare
        self.values: list[object] = [selection.collection]
        # The limit keeps this a lookup by key, whatever the planner believes of the table.
        self._its_document = f"""LATERAL (
            SELECT * FROM {tables}_documents WHERE collection = $1 AND key = e.key LIMIT 1) d"""

    def count(self) -> str:
        return f"SELECT count(*) FROM ({self._entries(None, False)}) counted"

    def page(self, after: Cursor | None, offset: int, limit: int, descending: bool) -> str:
        way = "DESC" if descending else "ASC"
        return f"""SELECT e.key, body, e.sort, version, incarnation, length, leased_until > {NOW} AS leased
            FROM (
                {self._entries(after, descending)}
                ORDER BY sort {way}, key {way} LIMIT {self._bind(limit)} OFFSET {self._bind(offset)}
            ) e, {self._its_document} ORDER BY e.sort {way}, e.key {way}"""

    def _entries(self, after: Cursor | None, descending: bool) -> str:
        """The sort key and key of each selected document."""
        if (order := self._selection.order) is None:
            entries = self._walk(self._tag or "")
        else:
            entries = self._look_up(order) if self._is_rare else self._walk(f"{order} ")
        within = "".join(
            f" AND (sort, key) {sign} ({self._bind(sort)}, {self._bind(key)})"
            for sign, (sort, key) in self._selection.bounds(after, descending)
        )
        return f"SELECT sort, key FROM ({entries}) entries WHERE true {within}"

    def _walk(self, index: str) -> str:
        """An entry's document is looked up only if the entry lacks its tags, or if it may have expired."""
        others = [tag for tag in self._selection.tags if tag != index]
        needles = [self._bind(f"\t{tag}\t") for tag in others]
        lacking = "".join(f" OR strpos(siblings, {needle}) = 0" for needle in needles)
        # The concatenation keeps the planner on the index of expiry, and off the whole collection.
        expired = f"""SELECT key FROM {self._tables}_documents
            WHERE expires_at <= {NOW} AND leased_until <= {NOW} AND collection || '' = $1
            AND cardinality(tags) > 0 ORDER BY expires_at LIMIT {_FEW}"""
        return f"""SELECT sort, key FROM {self._tables}_tags
            WHERE collection = $1 AND tag = {self._bind(index)}
            AND CASE WHEN false {lacking} THEN false
            WHEN key IN ({expired}) OR (SELECT count(*) FROM ({expired}) few) = {_FEW}
            {"OR siblings IS NULL" if others else ""}
            THEN {self._tables}_has($1, key, {self._bind(others)}) ELSE true END"""

    def _look_up(self, order: str) -> str:
        return f"""SELECT split_part(label, ' ', 2) COLLATE "C" AS sort, e.key
            FROM {self._tables}_tags e, {self._its_document}, unnest(d.tags) label
            WHERE e.collection = $1 AND tag = {self._bind(self._tag)} AND {LIVE}
            AND d.tags @> {self._bind(self._selection.tags)}
            AND starts_with(label, {self._bind(f"{order} ")})"""

    def _bind(self, value: object) -> str:
        self.values.append(value)
        return f"${len(self.values)}"
