"""The short form of `make chaos`."""

from .careless import Careless
from .storm import storm
from .unattended import unattended_storm
from .unfenced import Unfenced


async def test_a_short_storm_breaks_no_guarantee(database):
    report = await storm(database, runs=80, every=20, seed=1)

    assert report.found == {}
    assert report.counts["runs"] == 80
    for name in ("SIGKILL", "SIGSTOP", "double clicks", "refunds", "runs completed"):
        assert report.counts[name], name


async def test_the_audit_fails_when_fencing_is_removed(sqlite):
    # A freeze does harm only if it lands in a run that is then taken over, so a calm storm gets a sequel.
    for seed in range(5):
        sqlite.drop()
        report = await storm(sqlite, runs=40, every=20, seed=seed, faults=["freeze"], mixin=Unfenced)
        if report.found:
            break

    assert report.found.keys() & {"repeated effects", "lost acknowledged turns", "stuck sessions"}


async def test_a_short_storm_with_no_callers_loses_no_work(database):
    report = await unattended_storm(database, runs=40, every=10, seed=1)

    assert report.found == {}
    assert report.counts["runs"] == 40
    for name in (
        "SIGKILL",
        "SIGSTOP",
        "SIGTERM",
        "signals early",
        "signals repeated",
        "signals late",
        "steps",
    ):
        assert report.counts[name], name


async def test_the_audit_of_unattended_work_fails_on_a_careless_database(sqlite):
    report = await unattended_storm(sqlite, runs=40, seed=1, faults=[], mixin=Careless)

    assert report.found.keys() >= {"lost runs", "sessions out of order", "wrong results"}
