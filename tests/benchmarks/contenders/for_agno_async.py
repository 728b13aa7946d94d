"""agno on `AsyncSqliteDb`, which takes more CPU than `SqliteDb` but delays other sessions less."""

from contextlib import asynccontextmanager

from agno.db.sqlite import AsyncSqliteDb

from .for_agno import open_on


@asynccontextmanager
async def open_agent(setup):
    database = AsyncSqliteDb(db_file=setup.database)
    async with open_on(database, setup) as stream:
        yield stream
    await database.close()
