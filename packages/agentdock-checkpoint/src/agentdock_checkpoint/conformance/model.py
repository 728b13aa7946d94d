"""A check against the memory adapter, for the orders of operations that no other check thought of."""

from random import Random

from ..adapter import CheckpointAdapter
from ..documents import Content, Cursor, Lease
from ..memory import MemoryCheckpoint
from .trial import LONG, Trial, expect


async def random_operations_agree_with_the_memory_adapter(trial: Trial) -> None:
    await trial.store.open()
    adapters = trial.adapter, MemoryCheckpoint()
    tokens: list[dict[str, str]] = [{}, {}]
    for step in range(500):
        actual, expected = [
            await _operate(adapter, trial.collection, step, held)
            for adapter, held in zip(adapters, tokens, strict=True)
        ]
        expect(actual, expected, f"step {step}")


async def _operate(adapter: CheckpointAdapter, collection: str, step: int, tokens: dict[str, str]) -> object:
    """One operation chosen by `step`, and then all that can be seen of its document."""
    pick = Random(step).choice
    key, unique = pick("abc"), f"{collection}-{step}"
    current = next(iter(await adapter.get(collection, [key])), None)
    version = pick([current.version if current else None] * 3 + [None, "stale"])
    position = (current.length if current else 0) + pick([0, 0, 0, 1])
    lease = Lease(collection=collection, key=key, token=tokens.get(pick([key, key, key, "a"]), "unknown"))
    tags = pick([(), ("t",), ("u",), ("t", "u")])
    content = Content(body=b"%d" % step, tags=tags, sort=pick("12"), ttl=pick([None, None, LONG, 0]))
    outcome: object
    match pick(["put", "put", "delete", "acquire", "acquire", "renew", "release", *["append"] * 5]):
        case "put":
            outcome = await adapter.put(collection, key, content, version=unique, expected=version)
        case "delete":
            outcome = await adapter.delete(collection, key, expected=version, token=pick([None, lease.token]))
        case "acquire":
            taken = await adapter.acquire(
                Lease(collection=collection, key=key, token=unique), pick([LONG, 0])
            )
            tokens.update({key: unique} if taken.granted else {})
            outcome = taken.granted, taken.document
        case "renew":
            outcome = await adapter.renew([lease], pick([LONG, 0]))
        case "release":
            await adapter.release(lease)
            outcome = None
        case _:
            records, release = [unique.encode()] * pick([1, 3]), pick([False, False, True])
            outcome = await adapter.append(
                lease, position, records, content=pick([None, content]), version=unique, release=release
            )
    after = pick([None, Cursor("1", "b"), Cursor("2", "a")])
    page = await adapter.query(collection, pick("tu"), after=after, limit=2, descending=pick([False, True]))
    found = await adapter.get(collection, [key])
    return outcome, page, found, [await adapter.read(one, 0, one.length) for one in found if one.length]
