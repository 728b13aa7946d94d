"""What depends on ancestors: a delta channel's history, and removing or copying checkpoints."""

from collections.abc import AsyncIterator, Callable, Collection, Iterable
from dataclasses import replace

from ..errors import CheckpointError
from .entries import Address, Entry, Head, History, Step, Task, Value, Write
from .shelf import Shelf, Stored, batches, chunk_key, scope


async def history(shelf: Shelf, address: Address, channels: Collection[str]) -> dict[str, History]:
    """Each channel's seed and writes along the parents of a checkpoint. An empty id means the latest."""
    seeds: dict[str, Value | None] = {}
    newest_first: dict[str, list[Write]] = {channel: [] for channel in channels}
    last: Head | None = None
    async for step in _ancestry(shelf, address):
        if last is not None:  # The checkpoint's own writes belong to its next step.
            for write in reversed(step.writes()):
                if write.channel in newest_first and write.channel not in seeds:
                    newest_first[write.channel].append(write)
            seeds = {name: value for name, value in step.head.values.items() if name in channels} | seeds
        last = step.head
        if last.inherited is not None:
            for channel in newest_first.keys() - seeds.keys():
                seeds[channel], writes = last.inherited.get(channel, History(None, []))
                newest_first[channel] += reversed(writes)
        if len(seeds) == len(newest_first):
            break
    else:
        if last and last.parent and (lost := (newest_first.keys() - seeds.keys()) & last.versions.keys()):
            raise CheckpointError(
                f"Checkpoint {last.parent} of thread {address.thread!r} is missing, "
                f"so {sorted(lost)} can't be rebuilt."
            )
    return {channel: History(seeds.get(channel), writes[::-1]) for channel, writes in newest_first.items()}


async def keep_latest(shelf: Shelf, thread: str) -> None:
    """Remove all but each namespace's latest checkpoint, and the tasks of the step after it."""
    stored = [item async for item in shelf.entries(scope(thread))]
    heads = [item.entry.address for item in reversed(stored) if isinstance(item.entry, Head)]
    latest = {address.namespace: address.id for address in heads}

    def keep(entry: Entry) -> Entry | None:
        return entry if entry.address.id >= latest.get(entry.address.namespace, "") else None

    await _cut(shelf, thread, stored, keep)


async def drop_runs(shelf: Shelf, thread: str, runs: set[str]) -> None:
    """Remove the runs' checkpoints, and what the runs wrote after another run's checkpoint."""
    stored = [item async for item in shelf.entries(scope(thread))]
    dropped = {
        item.entry.address for item in stored if isinstance(item.entry, Head) and item.entry.run in runs
    }

    def keep(entry: Entry) -> Entry | None:
        if entry.address in dropped:
            return None
        if isinstance(entry, Head) or runs.isdisjoint(entry.runs):
            return entry
        writes = [write for write in entry.writes if write.run not in runs]
        return replace(entry, writes=writes) if writes else None

    await _cut(shelf, thread, stored, keep)


async def copy(shelf: Shelf, source: str, target: str) -> None:
    """Oldest first, so that a crash leaves the target as the source once was."""
    async for _ in shelf.steps(scope(target), page=4):
        raise ValueError(f"Thread {target!r} already has checkpoints. Delete it first, or copy to another.")
    entries = [item.entry async for item in shelf.entries(scope(source))]
    for batch in batches(_chunks(entries)):
        await shelf.write_chunks(target, await shelf.read_chunks(source, batch))
    # The copy belongs to no run: rolling one back changes only the thread that it ran on.
    for entry in reversed(entries):
        address = entry.address._replace(thread=target)
        if isinstance(entry, Head):
            await shelf.write(replace(entry, address=address, run=None), expected=None)
        else:
            writes = [write._replace(run=None) for write in entry.writes]
            await shelf.write(replace(entry, address=address, writes=writes), expected=None)


async def _ancestry(shelf: Shelf, address: Address) -> AsyncIterator[Step]:
    """A checkpoint and its parents. They are usually neighbours in the index; after a fork it seeks again."""
    tag = scope(address.thread, address.namespace)
    wanted, seen = address.id, set[str]()
    while True:
        sought = len(seen)
        async for step in shelf.steps(tag, start=wanted):
            if wanted and step.head.address.id != wanted:
                break
            yield step
            seen.add(step.head.address.id)
            if step.head.parent is None or step.head.parent in seen:
                return
            wanted = step.head.parent
        if len(seen) == sought:
            return


async def _cut(
    shelf: Shelf, thread: str, stored: list[Stored], keep: Callable[[Entry], Entry | None]
) -> None:
    """Make each entry what `keep` says. What built on a changed one first takes over what it needs."""
    kept = {item.entry.key: keep(item.entry) for item in stored}
    changed = {item.entry.address for item in stored if kept[item.entry.key] is not item.entry}
    gone = [item for item in stored if kept[item.entry.key] is None]
    parents = {item.entry.address: item.entry.parent for item in gone if isinstance(item.entry, Head)}

    for key, head in kept.items():
        if isinstance(head, Head) and head.parent and head.address._replace(id=head.parent) in changed:
            parent: str | None = head.parent
            while parent and (address := head.address._replace(id=parent)) in parents:
                parent = parents[address]
            inherited = await history(shelf, head.address, _rebuilt_channels(head))
            kept[key] = replace(head, parent=parent, inherited=inherited)

    rewritten = [(new, item) for item in stored if (new := kept[item.entry.key]) and new is not item.entry]
    for entry, item in sorted(rewritten, key=lambda pair: isinstance(pair[0], Task)):
        if not await shelf.write(entry, expected=item.version):
            raise CheckpointError(f"Thread {thread!r} changed while checkpoints were removed. Try again.")

    unused = _chunks(item.entry for item in stored) - _chunks(filter(None, kept.values()))
    unused.update(chunk for item in gone + [item for _, item in rewritten] for chunk in item.overflow)
    await shelf.remove(
        checkpoints=[item.entry.key for item in gone if isinstance(item.entry, Head)],
        others=[item.entry.key for item in gone if isinstance(item.entry, Task)],
    )
    await shelf.remove(checkpoints=[], others=[chunk_key(thread, chunk) for chunk in unused])


def _rebuilt_channels(head: Head) -> set[str]:
    """A saver isn't told which channels are deltas: any that was written and has no value may be one."""
    empty = head.versions.keys() - head.values.keys()
    return {channel for channel in empty if channel != "__start__" and not channel.startswith("branch:to:")}


def _chunks(entries: Iterable[Entry]) -> set[str]:
    return {chunk for entry in entries for value in entry.held() for chunk in value.chunks}
