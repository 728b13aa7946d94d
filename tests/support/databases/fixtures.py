"""Fixtures that give each test an empty database. A test may leave its server stopped."""

import os
from contextlib import asynccontextmanager

import pytest

from agentdock_checkpoint import MemoryCheckpoint

from .provision import DURABLE, Places
from .servers import MissingServerError


@pytest.fixture(scope="session")
def places():
    with Places() as places:
        yield places


@asynccontextmanager
async def _empty(places, kind):
    try:
        place = places.create(kind)
    except MissingServerError as error:
        give_up = pytest.fail if os.environ.get("AGENTDOCK_REQUIRE_SERVERS") == "1" else pytest.skip
        give_up(f"{error} Or name a server in AGENTDOCK_TEST_{kind.upper()}_URL.")
    yield place
    if place.server:
        place.server.start()
    for adapter in place.adapters:
        await adapter.close()
    place.drop()


@pytest.fixture(params=DURABLE)
async def database(request, places):
    """Each durable database. `parametrize("database", kinds, indirect=True)` picks others."""
    async with _empty(places, request.param) as place:
        yield place


@pytest.fixture(params=["memory", *DURABLE])
async def checkpoint(request, places):
    """Each adapter."""
    if request.param == "memory":
        yield MemoryCheckpoint()
    else:
        async with _empty(places, request.param) as place:
            yield place.open()


def _single(kind):
    @pytest.fixture(name=kind)
    async def fixture(places):
        async with _empty(places, kind) as place:
            yield place

    return fixture


sqlite = _single("sqlite")
postgres = _single("postgres")
pgbouncer = _single("pgbouncer")
mongodb = _single("mongodb")
redis = _single("redis")
