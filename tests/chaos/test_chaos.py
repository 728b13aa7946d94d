"""The short form of `make chaos`."""

from .storm import storm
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
