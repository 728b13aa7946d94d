"""The tables and functions, and how a schema is brought up to date with them."""

import asyncpg

from agentdock_checkpoint import check_schema_version

NOW = "statement_timestamp()"
LIVE = f"(expires_at IS NULL OR greatest(expires_at, leased_until) > {NOW})"

# A row's tags between tabs. Its orders come after them, and start with the item that has the first space.
_TAGS = "regexp_replace(chr(9) || array_to_string({}.tags, chr(9)) || chr(9), '[!-~]* .*', '')"
# A label's index and its sort key there.
_ENTRY = """CASE strpos(label, ' ') WHEN 0 THEN label ELSE split_part(label, ' ', 1) || ' ' END,
    CASE strpos(label, ' ') WHEN 0 THEN {}.sort ELSE split_part(label, ' ', 2) END"""

# In each, {schema} stands for the quoted name of the schema. Nothing relies on a session's search_path.
_MIGRATIONS = [
    f"""
    CREATE TABLE {{schema}}.agentdock_schema (version integer PRIMARY KEY);

    CREATE TABLE {{schema}}.agentdock_documents (
        id bigint GENERATED ALWAYS AS IDENTITY,
        collection text COLLATE "C",
        key text COLLATE "C",
        incarnation text NOT NULL,
        version text NOT NULL,
        length integer NOT NULL DEFAULT 0,
        token text,
        leased_until timestamptz NOT NULL DEFAULT '-infinity',
        expires_at timestamptz,
        tags text[] NOT NULL DEFAULT array[]::text[],
        sort text COLLATE "C" NOT NULL DEFAULT '',
        body bytea NOT NULL DEFAULT '',
        PRIMARY KEY (collection, key)
    ) WITH (fillfactor = 85);
    CREATE INDEX ON {{schema}}.agentdock_documents (expires_at) WHERE expires_at IS NOT NULL;

    CREATE TABLE {{schema}}.agentdock_tags (
        collection text COLLATE "C", tag text COLLATE "C", sort text COLLATE "C", key text COLLATE "C",
        PRIMARY KEY (collection, tag, sort, key)
    );

    CREATE TABLE {{schema}}.agentdock_records (
        document bigint, position integer, body bytea NOT NULL, PRIMARY KEY (document, position)
    );

    -- A trigger's statements see what was committed while its row was awaited. One statement would not.
    CREATE FUNCTION {{schema}}.agentdock_follow() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        old_tag text;
    BEGIN
        IF TG_OP <> 'INSERT' THEN
            FOREACH old_tag IN ARRAY OLD.tags LOOP
                DELETE FROM {{schema}}.agentdock_tags
                WHERE (collection, tag, sort, key) = (OLD.collection, old_tag, OLD.sort, OLD.key);
            END LOOP;
        END IF;
        IF TG_OP = 'DELETE' THEN
            DELETE FROM {{schema}}.agentdock_records WHERE document = OLD.id;
        ELSE
            INSERT INTO {{schema}}.agentdock_tags
            SELECT DISTINCT NEW.collection, tag, NEW.sort, NEW.key FROM unnest(NEW.tags) tag;
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER inserted_or_deleted AFTER INSERT OR DELETE ON {{schema}}.agentdock_documents
        FOR EACH ROW EXECUTE FUNCTION {{schema}}.agentdock_follow();
    CREATE TRIGGER updated AFTER UPDATE OF tags, sort ON {{schema}}.agentdock_documents
        FOR EACH ROW WHEN (NEW.tags <> OLD.tags OR NEW.sort <> OLD.sort)
        EXECUTE FUNCTION {{schema}}.agentdock_follow();

    CREATE FUNCTION {{schema}}.agentdock_create(text, text, text, bytea, text[], text, float8) RETURNS boolean
    LANGUAGE plpgsql AS $$
    BEGIN
        DELETE FROM {{schema}}.agentdock_documents WHERE collection = $1 AND key = $2 AND NOT {LIVE};
        INSERT INTO {{schema}}.agentdock_documents
            (collection, key, incarnation, version, body, tags, sort, expires_at)
        VALUES ($1, $2, $3, $3, $4, $5, $6, {NOW} + make_interval(secs => $7)) ON CONFLICT DO NOTHING;
        RETURN FOUND;
    END $$;

    CREATE FUNCTION {{schema}}.agentdock_acquire(text, text, text, float8)
    RETURNS SETOF {{schema}}.agentdock_documents LANGUAGE plpgsql AS $$
    BEGIN
        DELETE FROM {{schema}}.agentdock_documents WHERE collection = $1 AND key = $2 AND NOT {LIVE};
        INSERT INTO {{schema}}.agentdock_documents AS d
            (collection, key, incarnation, version, token, leased_until, expires_at)
        VALUES ($1, $2, $3, $3, $3, {NOW} + make_interval(secs => $4), {NOW})
        ON CONFLICT (collection, key) DO UPDATE SET token = $3, leased_until = excluded.leased_until
        WHERE d.leased_until <= {NOW} OR d.token = $3;
        -- The insert has locked the row, whether or not it changed it.
        RETURN QUERY SELECT * FROM {{schema}}.agentdock_documents WHERE collection = $1 AND key = $2;
    END $$;
    """,
    # From here on, the column `tags` has `Content.labels`, where only an order has a space.
    f"""
    -- An entry repeats its document's tags if they are short, so a query filters without lookups.
    ALTER TABLE {{schema}}.agentdock_tags ADD COLUMN siblings text COLLATE "C";

    -- An order's entries are under its name and a space, which no tag has.
    CREATE OR REPLACE FUNCTION {{schema}}.agentdock_follow() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        label text;
        new_tags text := {_TAGS.format("NEW")};
        -- While the tags and the sort key stay, only the orders that move need new entries.
        steady boolean := TG_OP = 'UPDATE' AND NEW.sort = OLD.sort AND new_tags = {_TAGS.format("OLD")};
    BEGIN
        IF TG_OP <> 'INSERT' THEN
            FOREACH label IN ARRAY OLD.tags LOOP
                CONTINUE WHEN steady AND label = ANY (NEW.tags);
                DELETE FROM {{schema}}.agentdock_tags
                WHERE (collection, tag, sort, key) = (OLD.collection, {_ENTRY.format("OLD")}, OLD.key);
            END LOOP;
        END IF;
        IF TG_OP = 'DELETE' THEN
            DELETE FROM {{schema}}.agentdock_records WHERE document = OLD.id;
        ELSIF cardinality(NEW.tags) > 0 THEN
            INSERT INTO {{schema}}.agentdock_tags
            SELECT NEW.collection, {_ENTRY.format("NEW").replace("label", "item")}, NEW.key,
                CASE WHEN length(new_tags) <= 800 THEN new_tags END
            FROM unnest(NEW.tags) item WHERE NOT (steady AND item = ANY (OLD.tags)) ON CONFLICT DO NOTHING;
        END IF;
        RETURN NULL;
    END $$;

    -- It is seldom called. At a subquery's cost, the server would compile each query to machine code first.
    CREATE FUNCTION {{schema}}.agentdock_has(text, text, text[]) RETURNS boolean
    LANGUAGE plpgsql STABLE COST 1 AS $$
    BEGIN
        RETURN EXISTS (SELECT FROM {{schema}}.agentdock_documents
            WHERE collection = $1 AND key = $2 AND tags @> $3 AND {LIVE});
    END $$;
    """,
]


async def migrate(connection: "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]", schema: str) -> None:
    """Create or update the schema. One that is up to date needs no right to create anything."""
    # Looking first spares the lock, which a process that stalled in here would keep from all the others.
    if await _version(connection, schema) == len(_MIGRATIONS):
        return
    async with connection.transaction(isolation="read_committed"):
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext('agentdock ' || $1))", schema)
        if not await connection.fetchval("SELECT true FROM pg_namespace WHERE nspname = $1", schema):
            await connection.execute(f'CREATE SCHEMA "{schema}"')
        found = await _version(connection, schema)
        for version, script in enumerate(_MIGRATIONS[found:], found + 1):
            await connection.execute(script.format(schema=f'"{schema}"'))
            await connection.execute(f'INSERT INTO "{schema}".agentdock_schema VALUES ($1)', version)


async def _version(connection: "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]", schema: str) -> int:
    sql = "SELECT true FROM pg_tables WHERE schemaname = $1 AND tablename = 'agentdock_schema'"
    if not await connection.fetchval(sql, schema):
        return 0
    found: int = await connection.fetchval(f'SELECT max(version) FROM "{schema}".agentdock_schema')
    check_schema_version(found, supported=len(_MIGRATIONS))
    return found
