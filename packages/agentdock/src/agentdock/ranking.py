"""Ranks short texts by a query, with SQLite's BM25 and English stemming."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing

_MAX_WORDS = 64
_FILLER = frozenset(
    re.findall(r"\w+", "a an and are do does for how i in is it of on or the to we what when which who with")
)
# Chinese and Japanese have no spaces, so each character counts as a word.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")


def rank(query: str, rows: Sequence[Sequence[str]], *, weights: Sequence[float] = (1,)) -> list[int]:
    """The indexes of the rows that have a word of the query, best first. Each column has a weight."""
    words = list(dict.fromkeys(re.findall(r"[^\W_]+", _spaced(query).lower())))[:_MAX_WORDS]
    words = [word for word in words if word not in _FILLER] or words
    if not words:
        return []
    terms = " OR ".join(f'"{word}"*' if len(word) > 2 else f'"{word}"' for word in words)
    columns, slots = ", ".join(f"c{n}" for n in range(len(weights))), ", ".join("?" * len(weights))
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"CREATE VIRTUAL TABLE texts USING fts5({columns}, tokenize='porter unicode61')")
        db.executemany(f"INSERT INTO texts VALUES ({slots})", [[*map(_spaced, row)] for row in rows])
        search = f"SELECT rowid FROM texts WHERE texts MATCH ? ORDER BY bm25(texts, {slots}), rowid"
        return [number - 1 for (number,) in db.execute(search, [terms, *weights])]


def _spaced(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)
