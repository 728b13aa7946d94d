"""Checks of expiry and purging."""

from ..documents import Content
from .trial import LONG, SHORT, Trial, expect


async def an_expired_document_is_wholly_gone(trial: Trial) -> None:
    lease = await trial.lease("a")
    await trial.store.append(lease, 0, [b"old"], content=Content(tags=("t",), ttl=SHORT))
    old = await trial.get("a")
    await trial.store.renew([lease], SHORT)
    await trial.wait_out_short()
    seen = await trial.find("a"), await trial.listed("t"), await trial.peer.read(old, 0, 1)
    expect(seen, (None, [], []), "the document, its index and its log")
    expect(await trial.store.renew([lease], LONG), [], "a renewal")
    expect(await trial.store.append(lease, 1, [b"late"]), False, "an append")
    expect(await trial.store.put(trial.collection, "a", Content(), expected=old.version), None, "an update")
    expect(await trial.store.delete(trial.collection, "a"), False, "a deletion")
    await trial.create("a")
    await trial.store.append(await trial.lease("a"), 0, [b"new"])
    expect((await trial.log("a"), await trial.listed("t")), ([b"new"], []), "the new log and the old index")


async def a_live_lease_holds_off_expiry(trial: Trial) -> None:
    lease = await trial.lease("a")
    await trial.store.append(lease, 0, [b"kept"], content=Content(tags=("t",), ttl=SHORT))
    await trial.wait_out_short()
    await trial.store.purge()
    expect((await trial.log("a"), await trial.listed("t")), ([b"kept"], ["a"]), "the log and the index")
    await trial.store.release(lease)
    expect(await trial.find("a"), None, "the document after its lease")


async def content_without_a_ttl_ends_expiry(trial: Trial) -> None:
    lease = await trial.lease("a")
    await trial.store.append(lease, 0, [b"0"], content=Content(ttl=SHORT))
    await trial.store.append(lease, 1, [b"1"], content=Content())
    await trial.store.renew([lease], SHORT)
    await trial.wait_out_short()
    expect(await trial.log("a"), [b"0", b"1"], "the log")


async def a_document_made_by_a_lease_goes_with_it(trial: Trial) -> None:
    await trial.store.release(await trial.lease("released"))
    await trial.lease("lapsed", SHORT)
    await trial.wait_out_short()
    expect(await trial.peer.get_many(trial.collection, ["released", "lapsed"]), {}, "the documents")


async def expired_documents_take_no_place_in_a_page(trial: Trial) -> None:
    for n in range(20):
        await trial.create(f"k{n:02}", Content(tags=("t",), ttl={7: None, 15: LONG, 19: None}.get(n, SHORT)))
    await trial.wait_out_short()
    expect(await trial.listed("t", limit=2), ["k07", "k15"], "the first page")
    await trial.store.purge()
    expect(await trial.listed("t"), ["k07", "k15", "k19"], "the index after a purge")
