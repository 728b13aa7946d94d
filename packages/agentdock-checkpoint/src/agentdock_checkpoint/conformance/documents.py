"""Checks of compare-and-set, names and indexes."""

import asyncio

from ..documents import MAX_BYTES, MAX_NAME, Content, Cursor, Document
from .trial import LONG, Trial, expect

_AWKWARD = ["a", "A", "a!", "a:b", "a:log", "a/b", "a%", "a_", "a*", "[a]", "$ne", "$$NOW", "a.b", "'", '"']
_AWKWARD += ["\\", "(", "+", "-", "0", "00", "1e1", "NULL", "a,b", "#", "~", "", "z" * MAX_NAME]


async def a_document_is_read_as_it_was_written(trial: Trial) -> None:
    expect(await trial.find("a"), None, "a document that was never written")
    for key, body in {"a": b"", "b": bytes(range(256)), "c": b"\xff\x00" * (MAX_BYTES // 2)}.items():
        version = await trial.create(key, Content(body=body, sort="s"))
        written = Document(
            collection=trial.collection,
            key=key,
            body=body,
            sort="s",
            version=version,
            incarnation=version,
            length=0,
            leased=False,
        )
        expect(await trial.get(key), written, "the document")


async def put_and_delete_compare_the_version(trial: Trial) -> None:
    store, collection = trial.store, trial.collection
    expect(await store.put(collection, "a", Content(), expected="other"), None, "an update of nothing")
    first = await trial.create("a", Content(body=b"1"))
    expect(await store.put(collection, "a", Content(), expected=None), None, "a second creation")
    second = await store.put(collection, "a", Content(body=b"2"), expected=first)
    expect(await store.put(collection, "a", Content(), expected=first), None, "a stale update")
    expect(await store.delete(collection, "a", expected=first), False, "a stale deletion")
    document = await trial.get("a")
    expect((document.body, document.version, document.incarnation), (b"2", second, first), "the document")
    expect(await store.delete(collection, "a", expected=second), True, "a current deletion")
    expect(await store.delete(collection, "a"), False, "a deletion of nothing")
    expect(await trial.find("a"), None, "a deleted document")


async def one_of_many_racing_puts_wins(trial: Trial) -> None:
    current = None
    for _ in range(3):
        versions = await asyncio.gather(
            *[
                store.put(trial.collection, "a", Content(tags=(f"t{n}",)), expected=current)
                for n, store in enumerate(trial.stores)
            ]
        )
        current = (await trial.get("a")).version
        expect([version for version in versions if version], [current], "the winners")
        for n, version in enumerate(versions):
            expect(await trial.listed(f"t{n}"), ["a"] if version else [], "a contender's index")


async def names_that_differ_are_kept_apart(trial: Trial) -> None:
    for name in _AWKWARD:
        await trial.create(name, Content(body=name.encode(), tags=(name,), sort=name))
    other = f"{trial.collection}:a"
    await trial.store.put(other, "b", Content(tags=("b", "a")), expected=None)
    expect(await trial.peer.get(other, "a"), None, "another collection's document")
    for name in _AWKWARD:
        expect(await trial.listed(name), [name], "the index")
        expect((await trial.get(name)).body, name.encode(), "the body")
        expect(await trial.store.delete(trial.collection, name), True, f"the deletion of {name!r}")


async def pages_follow_the_bytes_of_sort_key_and_key(trial: Trial) -> None:
    places = [Cursor(name, f"k{n}") for n, name in enumerate(_AWKWARD)]
    places += [Cursor("a", name) for name in _AWKWARD]
    for sort, key in places:
        await trial.create(key, Content(tags=("t", "t"), sort=sort))
    for descending in (False, True):
        ordered = sorted(places, reverse=descending)
        for start, after in enumerate([None, *ordered]):
            page = await trial.listed("t", after=after, limit=3, descending=descending)
            expect(page, [key for _, key in ordered[start : start + 3]], f"the page after {after}")


async def an_index_follows_every_change(trial: Trial) -> None:
    await trial.create("b", Content(tags=("kept",), sort="2"))
    version = await trial.create("a", Content(tags=("kept", "old"), sort="1"))
    await trial.store.put(trial.collection, "a", Content(tags=("kept", "new"), sort="3"), expected=version)
    found = [await trial.listed(tag) for tag in ("old", "kept", "new")]
    expect(found, [[], ["b", "a"], ["a"]], "the indexes after an update")
    await trial.store.delete(trial.collection, "a")
    await trial.create("a", Content(sort="3"))
    expect([await trial.listed(tag) for tag in ("kept", "new")], [["b"], []], "the indexes after a deletion")


async def a_document_stays_listed_while_it_changes(trial: Trial) -> None:
    async def change(version: str | None) -> None:
        for n in range(30):
            content = Content(tags=("kept", f"t{n}"), sort=f"{n // 2:02}")
            version = await trial.store.put(trial.collection, "a", content, expected=version)

    changing = asyncio.create_task(change(await trial.create("a", Content(tags=("kept",)))))
    try:
        while not changing.done():
            expect(await trial.listed("kept"), ["a"], "the index during changes")
            await asyncio.sleep(0)
    finally:
        await changing
    expect(await trial.listed("t29"), ["a"], "the last change's index")


async def a_thousand_keys_are_read_and_renewed_at_once(trial: Trial) -> None:
    keys = [f"k{n}" for n in range(1000)]
    leases = await asyncio.gather(*map(trial.lease, keys))
    await trial.store.release(leases[0])
    found = await trial.peer.get_many(trial.collection, keys)
    expect(sorted(found), sorted(keys[1:]), "the keys found")
    renewed = await trial.store.renew(leases, LONG)
    expect(sorted(lease.key for lease in renewed), sorted(keys[1:]), "the leases renewed")
