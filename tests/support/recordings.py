"""What each release stored, in `tests/stored/VERSION/`, and the `stored` fixture that brings it back.

A recording is a copy of one database with its `facts`: ids, secrets, and what the release's own API showed.
It is JSON, which `xzcat` prints. Never change one; `python -m stored` adds those of a new release.
"""

import json
import lzma
import zlib
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python

from agentdock_checkpoint import MemoryCheckpoint

from . import dumps
from .databases import DURABLE

FOLDER = Path(__file__).parents[1] / "stored"
RELEASES = sorted(path.name for path in FOLDER.glob("[0-9]*"))


def write(path, copy, facts, local):
    """Each value of `local`, such as a folder or a port, is written as its key in angle brackets."""
    recording = {"facts": plain(facts), "copy": copy}
    text = json.dumps(recording, indent=1, default=lambda data: {"$bytes": data.decode("latin-1")})
    for name, value in local.items():
        text = text.replace(value, f"<{name}>")
    path.parent.mkdir(exist_ok=True)
    with lzma.open(path, "xt") as file:
        file.write(text)


def read(path, local):
    """The recording, with the values of `local` in the places that `write` marked."""

    def revive(value):
        if "$bytes" not in value:
            return value
        data = value["$bytes"].encode("latin-1")
        return _sealed(data) if any(each.encode() in data for each in local.values()) else data

    text = lzma.decompress(path.read_bytes()).decode()
    for name, value in local.items():
        text = text.replace(f"<{name}>", json.dumps(value)[1:-1])
    return json.loads(text, object_hook=revive)


def _sealed(data):
    """The runtime's bodies in format 1 have a checksum, which must cover a value that was put in."""
    if not data.startswith(b"\1\0"):
        return data
    return data[:2] + zlib.crc32(data[6:]).to_bytes(4, "big") + data[6:]


def plain(value):
    return to_jsonable_python(value, by_alias=False)


def assert_whole(shown, recorded):
    """All that the release showed is shown again, in the same order. An object may have gained fields."""
    assert _without_new_fields(plain(shown), recorded) == recorded


def _without_new_fields(shown, recorded):
    if isinstance(shown, dict) and isinstance(recorded, dict):
        return {name: _without_new_fields(shown[name], recorded[name]) for name in recorded if name in shown}
    if isinstance(shown, list) and isinstance(recorded, list) and len(shown) == len(recorded):
        return list(map(_without_new_fields, shown, recorded))
    return shown


class Stored:
    """One release's recordings on one kind of adapter. `database` is `None` for the one in memory."""

    def __init__(self, release, kind, database):
        self.release, self.kind, self.database = release, kind, database
        self._memory = MemoryCheckpoint()

    def open(self):
        return self.database.open() if self.database else self._memory

    async def restore(self, name, **local):
        """Put the recording in the database, with these values for what was local, and give its facts."""
        source = self.kind if self.database else "sqlite"
        recording = read(FOLDER / self.release / f"{name}.{source}.json.xz", local)
        if self.database:
            await dumps.restore(self.kind, self.database, recording["copy"])
        else:
            await dumps.load(self._memory, recording["copy"])
        return recording["facts"]


@pytest.fixture(params=[(each, kind) for each in RELEASES for kind in ["memory", *DURABLE]], ids="-".join)
def stored(request):
    """Each release on each adapter. List it before fixtures that use the database, so that they end first."""
    release, kind = request.param
    return Stored(release, kind, None if kind == "memory" else request.getfixturevalue(kind))
