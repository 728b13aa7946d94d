"""Checks of appending and reading."""

import asyncio

from ..documents import MAX_BYTES, Content
from .trial import Trial, expect


async def a_log_is_read_in_order_by_range(trial: Trial) -> None:
    records = [b"", b"\x00\xff", *[b"%d" % n for n in range(3000)]]
    lease = await trial.lease("a")
    for start in range(0, len(records), 70):
        expect(await trial.store.append(lease, start, records[start : start + 70]), True, "an append")
    document = await trial.get("a")
    for start, stop in [(0, len(records)), (0, 1), (69, 71), (9, 1200), (3001, 3002)]:
        expect(await trial.peer.read(document, start, stop), records[start:stop], f"records {start}:{stop}")


async def an_append_may_hold_many_of_the_largest_records(trial: Trial) -> None:
    records = [bytes([n]) * MAX_BYTES for n in range(5)]
    expect(await trial.store.append(await trial.lease("a"), 0, records), True, "the append")
    expect(await trial.log("a") == records, True, "the records come back whole")


async def an_append_at_the_wrong_position_changes_nothing(trial: Trial) -> None:
    lease = await trial.lease("a")
    await trial.store.append(lease, 0, [b"0", b"1"])
    before = await trial.get("a")
    for position in (0, 1, 3):
        appended = await trial.store.append(lease, position, [b"x"] * 3, content=Content(), release=True)
        expect(appended, False, f"an append at {position} to a log of 2")
    expect(await trial.get("a"), before, "the document")
    await trial.store.append(lease, 2, [b"2", b"3"])
    expect(await trial.log("a"), [b"0", b"1", b"2", b"3"], "the log")


async def one_of_many_racing_appends_wins(trial: Trial) -> None:
    lease = await trial.lease("a")
    log: list[bytes] = []
    for _ in range(3):
        batches = [[b"%d" % n] * (n + 1) for n in range(len(trial.stores))]
        written = await asyncio.gather(
            *[
                store.append(lease, len(log), batch)
                for store, batch in zip(trial.stores, batches, strict=True)
            ]
        )
        expect(sum(written), 1, "the number of winners")
        log += batches[written.index(True)]
        expect(await trial.log("a"), log, "the log")


async def records_and_content_are_written_together(trial: Trial) -> None:
    async def write() -> None:
        for n in range(30):
            await trial.store.append(lease, 2 * n, [b"x", b"y"], content=Content(body=b"xy" * (n + 1)))

    lease = await trial.lease("a")
    writing = asyncio.create_task(write())
    try:
        while not writing.done():
            document = await trial.get("a")
            log = await trial.peer.read(document, 0, document.length)
            expect(b"".join(log), document.body, "the log that goes with the body")
            await asyncio.sleep(0)
    finally:
        await writing
    expect((await trial.get("a")).length, 60, "the length")


async def a_put_keeps_the_log_and_the_lease(trial: Trial) -> None:
    lease = await trial.lease("a")
    await trial.store.append(lease, 0, [b"0"], content=Content(body=b"first"))
    version = await trial.peer.put(trial.collection, "a", Content(), expected=(await trial.get("a")).version)
    expect(await trial.store.append(lease, 1, [b"1"]), True, "an append after the put")
    document = await trial.get("a")
    expect((document.version, document.body, document.leased), (version, b"", True), "the document")
    expect(await trial.log("a"), [b"0", b"1"], "the log")


async def a_cancelled_append_is_whole_or_absent(trial: Trial) -> None:
    await trial.create("a")
    for n in range(12):
        lease, position = await trial.lease("a"), (await trial.get("a")).length
        appending = asyncio.create_task(trial.store.append(lease, position, [b"%d" % n] * 3))
        await asyncio.sleep(n * n / 20_000)
        appending.cancel()
        await asyncio.wait([appending])
        replaced = await trial.store.append(lease, position, [b"other"])
        await trial.store.release(lease)
        expect(
            (await trial.log("a"))[position:], [b"other"] if replaced else [b"%d" % n] * 3, "the log's end"
        )
