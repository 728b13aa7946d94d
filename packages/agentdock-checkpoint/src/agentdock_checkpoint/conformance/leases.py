"""Checks of leases and fencing."""

import asyncio
from dataclasses import replace

from ..documents import Content, Lease
from .trial import LONG, SHORT, Trial, expect


async def _expect_fenced_off(trial: Trial, lease: Lease) -> None:
    before, log = await trial.get(lease.key), await trial.log(lease.key)
    late = Content(body=b"late", tags=("late",))
    appended = await trial.store.append(lease, before.length, [b"late"], content=late, release=True)
    expect(appended, False, "an append under a lost lease")
    expect(await trial.store.renew([lease], LONG), [], "a renewal of a lost lease")
    expect(await trial.store.delete(trial.collection, lease.key, lease=lease), False, "a deletion under it")
    await trial.store.release(lease)
    after = await trial.get(lease.key), await trial.log(lease.key), await trial.listed("late")
    expect(after, (before, log, []), "the document after writes under a lost lease")


async def the_clock_counts_seconds(trial: Trial) -> None:
    before = await trial.store.now()
    await trial.wait_out_short()
    _, acquisition = await trial.store.acquire(trial.collection, "a", LONG)
    expect(
        before + SHORT <= acquisition.now <= await trial.store.now() < before + LONG, True, "times in order"
    )
    expect(1e9 < before < 1e10, True, f"{before} is in seconds since the epoch")


async def one_of_many_contenders_gets_the_lease(trial: Trial) -> None:
    await trial.create("present")
    for key in ("present", "absent"):
        tries = await asyncio.gather(*[store.acquire(trial.collection, key, LONG) for store in trial.stores])
        expect(sum(acquisition.granted for _, acquisition in tries), 1, "the number of holders")
        document = await trial.get(key)
        expect((document.leased, {seen.document for _, seen in tries}), (True, {document}), "what they saw")
        await _expect_fenced_off(trial, next(lease for lease, seen in tries if not seen.granted))


async def acquiring_again_with_the_same_token_succeeds(trial: Trial) -> None:
    lease = await trial.lease("a")
    acquisition = await trial.adapter.acquire(lease, LONG)
    expect((acquisition.granted, acquisition.document.incarnation), (True, lease.token), "the repeat")


async def a_lapsed_lease_works_until_it_is_taken_over(trial: Trial) -> None:
    await trial.create("a")
    old = await trial.lease("a", SHORT)
    await trial.wait_out_short()
    expect((await trial.get("a")).leased, False, "whether a lapsed lease is live")
    expect(await trial.store.append(old, 0, [b"old"]), True, "an append before the takeover")
    new, acquisition = await trial.peer.acquire(trial.collection, "a", LONG)
    expect((acquisition.granted, acquisition.document.length), (True, 1), "the takeover")
    await _expect_fenced_off(trial, old)
    expect(await trial.peer.append(new, 1, [b"new"]), True, "the new holder's append")
    expect(await trial.log("a"), [b"old", b"new"], "the log")


async def renewal_extends_a_lease(trial: Trial) -> None:
    await trial.create("a")
    lease, other = await trial.lease("a", SHORT), await trial.lease("b")
    await trial.wait_out_short()
    expect(await trial.store.renew([replace(other, token=lease.token), lease], LONG), [lease], "the renewal")
    expect((await trial.peer.acquire(trial.collection, "a", LONG))[1].granted, False, "a takeover")


async def a_released_lease_is_free_and_spent(trial: Trial) -> None:
    await trial.create("a")
    lease = await trial.lease("a")
    await trial.store.release(lease)
    await _expect_fenced_off(trial, lease)
    lease = await trial.lease("a")
    expect(await trial.store.append(lease, 0, [b"last"], release=True), True, "an append that releases")
    await _expect_fenced_off(trial, lease)
    await trial.lease("a")


async def a_lease_does_not_reach_a_later_incarnation(trial: Trial) -> None:
    old = await trial.lease("a")
    await trial.store.append(old, 0, [b"old"])
    first = await trial.get("a")
    expect(await trial.peer.delete(trial.collection, "a", lease=old), True, "the holder's deletion")
    expect(await trial.store.append(old, 1, [b"late"]), False, "an append after the deletion")
    expect(await trial.find("a"), None, "the deleted document")
    new = await trial.lease("a")
    await _expect_fenced_off(trial, old)
    expect(await trial.store.append(new, 0, [b"new"]), True, "the first append to the new incarnation")
    expect(await trial.log("a"), [b"new"], "the new log")
    expect(await trial.peer.read(first, 0, 1), [], "the old incarnation's log")
