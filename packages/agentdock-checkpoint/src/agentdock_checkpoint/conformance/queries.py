"""Checks of selections, counts, watching and reindexing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from random import Random

from ..documents import Content, Cursor, Document
from ..orders import MARK
from .trial import LONG, SHORT, Trial, expect

_TAGS = ["t", "t!", 'x"t', "$t", "u", ""]
_SORTS = ["", "!", "a", "a!", "b", '"t"', "$b", "|", "~"]
_ORDERS = ["t", "a.b", "$", ""]


async def selections_agree_with_filtering_and_sorting_by_hand(trial: Trial) -> None:
    random = Random(1)
    contents: dict[str, Content] = {}
    for key in [*_SORTS, *map(str, range(30))] * 2:
        orders = {order: random.choice(_SORTS) for order in random.sample(_ORDERS, random.randrange(5))}
        tags, sort = tuple(random.sample(_TAGS, random.randrange(7))), random.choice(_SORTS)
        if key in contents and random.random() < 0.5:
            tags, sort = contents[key].tags, contents[key].sort
        ttl = random.choice([None, None, None, LONG, 0])
        contents[key] = Content(body=key.encode(), tags=tags, sort=sort, orders=orders, ttl=ttl)
        old = await trial.find(key)
        await trial.store.put(trial.collection, key, contents[key], expected=old.version if old else None)
    for _ in range(150):
        await _compare_a_selection(trial, contents, random)


async def _compare_a_selection(trial: Trial, contents: dict[str, Content], random: Random) -> None:
    order = random.choice([None, None, None, *_ORDERS])
    tags = random.sample(_TAGS, random.randrange(order is None, 4))
    start, stop = (random.choice([None, None, random.choice(_SORTS)]) for _ in range(2))
    places = sorted(
        Cursor(sort, key)
        for key, content in contents.items()
        if (sort := content.sort if order is None else content.orders.get(order)) is not None
        if content.ttl != 0 and {*tags} <= {*content.tags}
        if (start is None or sort >= start) and (stop is None or sort < stop)
    )
    what = f"tags {tags} in order {order!r} from {start!r} to {stop!r}"
    count = await trial.peer.count(trial.collection, tags, order=order, start=start, stop=stop)
    expect(count, len(places), f"the count of {what}")
    after = random.choice([None, Cursor(random.choice(_SORTS), random.choice(list(contents)))])
    offset, descending = random.choice([0, 0, 1, 4]), random.choice([False, True])
    page = await trial.peer.query(
        trial.collection,
        tags,
        order=order,
        start=start,
        stop=stop,
        after=after,
        offset=offset,
        limit=3,
        descending=descending,
    )
    wanted = [place for place in sorted(places, reverse=descending) if place.follows(after, descending)]
    expect(
        [(each.cursor, each.body) for each in page],
        [(place, place.key.encode()) for place in wanted[offset : offset + 3]],
        f"the page of {what}, {offset} after {after}, with descending={descending}",
    )


async def long_indexes_are_selected_like_short_ones(trial: Trial) -> None:
    """An adapter may choose its way by the lengths of the indexes, or of a document's tags."""

    def content(n: int, expired: int | None = None) -> Content:
        tags = ["all", *["most"] * (n % 50 > 0), *["few"] * (n % 50 < 2)]
        tags += [letter * 250 for letter in "abcd" if n % 7 == 0]
        ttl = 0 if n == expired else None
        return Content(tags=tuple(tags), sort=f"{n:04}", orders={"back": f"{9999 - n}"}, ttl=ttl)

    await asyncio.gather(*[trial.create(str(n), content(n)) for n in range(1100)])
    for expired in (None, 2):
        await trial.store.put(
            trial.collection, "2", content(2, expired), expected=(await trial.get("2")).version
        )
        live = [n for n in range(1100) if n != expired]
        for tags, order in [(["all", "most"], None), (["all", "most"], "back"), (["most", "few"], "back")]:
            keys = [str(n) for n in live if {*tags} <= {*content(n).tags}][:: -1 if order else 1]
            expect(await trial.peer.count(trial.collection, tags, order=order), len(keys), "the count")
            page = await trial.peer.query(trial.collection, tags, order=order, offset=5, limit=10)
            expect([each.key for each in page], keys[5:15], f"the page of {tags} in order {order!r}")


async def orders_follow_appends_and_deletions_and_leave_the_body_alone(trial: Trial) -> None:
    async def listed() -> list[tuple[str, bytes]]:
        return [(each.sort, each.body) async for each in trial.peer.scan(trial.collection, (), order="o")]

    lease = await trial.lease("a")
    for position, body in enumerate([b"1\n", MARK + b"\n2"]):
        content = Content(body=body, sort="s", orders={"o": str(position)})
        await trial.store.append(lease, position, [b"x"], content=content)
        expect(await listed(), [(str(position), body)], "the order")
        seen = await trial.get("a"), (await trial.peer.acquire(trial.collection, "a", LONG))[1].document
        expect({(each.sort, each.body) for each in seen}, {("s", body)}, "the document")
    await trial.store.append(lease, 2, [b"x"], content=Content(body=MARK))
    expect((await listed(), (await trial.get("a")).body), ([], MARK), "the order after it was dropped")
    await trial.store.append(lease, 3, [b"x"], content=Content(orders={"o": "3"}))
    await trial.store.delete(trial.collection, "a")
    await trial.create("a")
    expect(await listed(), [], "the order after a deletion")


async def a_document_is_never_selected_by_tags_that_it_had_in_turn(trial: Trial) -> None:
    async def change(version: str | None) -> None:
        for n in range(30):
            content = Content(tags=("tu"[n % 2],))
            version = await trial.store.put(trial.collection, "a", content, expected=version)

    changing = asyncio.create_task(change(await trial.create("a")))
    try:
        while not changing.done():
            expect(await trial.peer.query(trial.collection, ["t", "u"], limit=1), [], "the page")
            expect(await trial.peer.count(trial.collection, ["t", "u"]), 0, "the count")
            await asyncio.sleep(0)
    finally:
        await changing


async def reindexing_changes_only_the_indexes(trial: Trial) -> None:
    async def index(document: Document) -> Content:
        ttl = SHORT if document.key == "brief" else None
        return Content(tags=("all", "new"), sort="s", orders={"body": document.body.decode()}, ttl=ttl)

    lease, _ = await trial.lease("a"), await trial.lease("empty")
    await trial.store.append(lease, 0, [b"0"], content=Content(body=b"2", tags=("all", "old")))
    brief = await trial.lease("brief")
    await trial.store.append(brief, 0, [b"0"], content=Content(body=b"3", tags=("all",), ttl=SHORT))
    await trial.create("", Content(body=b"1", tags=("all", "old")))
    before = await trial.get("a")
    await asyncio.gather(
        *[store.reindex(trial.collection, index, version=2, listed_under=["all"]) for store in trial.stores]
    )
    ordered = await trial.peer.query(trial.collection, "new", order="body", limit=5)
    expect(
        ([each.key for each in ordered], await trial.listed("old")), (["", "a", "brief"], []), "the indexes"
    )
    expect(await trial.get("a"), replace(before, sort="s"), "the document")
    expect(await trial.store.append(lease, 1, [b"1"]), True, "an append under the earlier lease")
    expect(await trial.log("a"), [b"0", b"1"], "the log")
    await trial.store.release(brief)
    await trial.wait_out_short()
    expect(await trial.find("brief"), None, "a document that expires")


async def a_write_wakes_the_watchers_of_its_store(trial: Trial) -> None:
    lease = await trial.lease("a")
    writes: dict[str, Callable[[], Awaitable[object]]] = {
        "a put": lambda: trial.store.put(trial.collection, "a", Content(), expected=lease.token),
        "an append": lambda: trial.store.append(lease, 0, [b"0"]),
        "a release": lambda: trial.store.release(lease),
        "a deletion": lambda: trial.store.delete(trial.collection, "a"),
    }
    for name, write in writes.items():
        one, any_ = asyncio.Event(), asyncio.Event()
        with (
            trial.store.watch(trial.collection, "a", one.set),
            trial.store.watch(trial.collection, None, any_.set),
        ):
            await write()
            await asyncio.sleep(0)
            expect((one.is_set(), any_.is_set()), (True, True), f"whether {name} woke them")
