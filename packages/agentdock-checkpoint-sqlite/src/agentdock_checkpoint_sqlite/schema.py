"""The tables, and how a file is brought up to date with them."""

import sqlite3

from agentdock_checkpoint import check_schema_version

LOG_SPAN = 2**28
"""A record's row id is its document's id times this, plus its position, so logs need no index."""

_INDEX = """
    INSERT INTO agentdock_tags
    SELECT DISTINCT new.collection, value, new.sort, new.key FROM json_each(new.tags)
"""
_UNINDEX = """
    DELETE FROM agentdock_tags WHERE collection = old.collection AND sort = old.sort AND key = old.key
    AND tag IN (SELECT value FROM json_each(old.tags))
"""

LIVE = "(expires_at IS NULL OR max(expires_at, leased_until) > ?1)"
"""Whether a document exists at the time ?1."""

SIBLINGS = "' ' || substr({}.tags, 2)"
"""A document's tags as JSON text in which each follows a space, so that searching the text finds one."""

# An entry repeats its document's tags if they are short, so that a query filters entries without lookups.
_SIBLINGS = f"CASE WHEN length(new.tags) <= 800 THEN {SIBLINGS.format('new')} END"
_INDEX_TAGS = f"""
    INSERT INTO agentdock_tags
    SELECT DISTINCT new.collection, value, new.sort, new.key, {_SIBLINGS} FROM json_each(new.tags)
"""
# An order's entries are under its name and a space, which no tag has.
_INDEX_ORDERS = f"""
    INSERT INTO agentdock_tags
    SELECT new.collection, o.key || ' ', value, new.key, {_SIBLINGS} FROM json_each(new.orders) o
"""
_UNINDEX_ORDERS = """
    DELETE FROM agentdock_tags WHERE (collection, tag, sort, key) IN
    (SELECT old.collection, o.key || ' ', value, old.key FROM json_each(old.orders) o)
"""

_MIGRATIONS = [
    [
        f"""CREATE TABLE agentdock_documents (
            id INTEGER PRIMARY KEY,
            collection TEXT NOT NULL,
            key TEXT NOT NULL,
            incarnation TEXT NOT NULL,
            version TEXT NOT NULL,
            length INTEGER NOT NULL DEFAULT 0 CHECK (length <= {LOG_SPAN}),
            token TEXT,
            leased_until REAL NOT NULL DEFAULT 0,
            expires_at REAL,
            tags TEXT NOT NULL DEFAULT '[]',
            sort TEXT NOT NULL DEFAULT '',
            body BLOB NOT NULL DEFAULT x'',
            UNIQUE (collection, key)
        )""",
        "CREATE INDEX agentdock_expiry ON agentdock_documents (expires_at) WHERE expires_at IS NOT NULL",
        """CREATE TABLE agentdock_tags (
            collection TEXT, tag TEXT, sort TEXT, key TEXT, PRIMARY KEY (collection, tag, sort, key)
        ) WITHOUT ROWID""",
        "CREATE TABLE agentdock_records (id INTEGER PRIMARY KEY, body BLOB NOT NULL)",
        f"CREATE TRIGGER agentdock_inserted AFTER INSERT ON agentdock_documents BEGIN {_INDEX}; END",
        f"""CREATE TRIGGER agentdock_updated AFTER UPDATE OF tags, sort ON agentdock_documents
            WHEN new.tags != old.tags OR new.sort != old.sort BEGIN {_UNINDEX}; {_INDEX}; END""",
        f"""CREATE TRIGGER agentdock_deleted AFTER DELETE ON agentdock_documents BEGIN
            {_UNINDEX};
            DELETE FROM agentdock_records WHERE id >= old.id * {LOG_SPAN} AND id < (old.id + 1) * {LOG_SPAN};
        END""",
    ],
    [
        "ALTER TABLE agentdock_documents ADD COLUMN orders TEXT",
        "ALTER TABLE agentdock_tags ADD COLUMN siblings TEXT",
        "DROP TRIGGER agentdock_inserted",
        "DROP TRIGGER agentdock_updated",
        f"""CREATE TRIGGER agentdock_inserted AFTER INSERT ON agentdock_documents
            WHEN new.tags != '[]' BEGIN {_INDEX_TAGS}; END""",
        f"""CREATE TRIGGER agentdock_updated AFTER UPDATE OF tags, sort ON agentdock_documents
            WHEN new.tags != old.tags OR new.sort != old.sort BEGIN {_UNINDEX}; {_INDEX_TAGS}; END""",
        f"""CREATE TRIGGER agentdock_orders_inserted AFTER INSERT ON agentdock_documents
            WHEN new.orders NOTNULL BEGIN {_INDEX_ORDERS}; END""",
        f"""CREATE TRIGGER agentdock_orders_updated AFTER UPDATE OF tags, orders ON agentdock_documents
            WHEN new.orders IS NOT old.orders OR (new.orders NOTNULL AND new.tags != old.tags)
            BEGIN {_UNINDEX_ORDERS}; {_INDEX_ORDERS}; END""",
        f"""CREATE TRIGGER agentdock_orders_deleted AFTER DELETE ON agentdock_documents
            WHEN old.orders NOTNULL BEGIN {_UNINDEX_ORDERS}; END""",
    ],
]


def migrate(db: sqlite3.Connection) -> None:
    """Create or update the tables. The write lock is taken only if there is something to do."""
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("CREATE TABLE IF NOT EXISTS agentdock_schema (version INTEGER PRIMARY KEY)")
    if _version(db) == len(_MIGRATIONS):
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        for version in range(_version(db), len(_MIGRATIONS)):
            for statement in _MIGRATIONS[version]:
                db.execute(statement)
            db.execute("INSERT INTO agentdock_schema VALUES (?)", [version + 1])


def _version(db: sqlite3.Connection) -> int:
    version: int = db.execute("SELECT coalesce(max(version), 0) FROM agentdock_schema").fetchone()[0]
    check_schema_version(version, supported=len(_MIGRATIONS))
    return version
