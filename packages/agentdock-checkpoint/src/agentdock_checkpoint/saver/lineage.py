"""What depends on ancestors: a delta channel's history, and removing or copying checkpoints."""

from collections.abc import AsyncIterator, Callable, Collection, Iterable
from dataclasses import replace

from ..errors import CheckpointError
from .entries import Address, Entry, History, Snapshot, Step, Task, Value, Write
from .layout import EntryStore, Stored, batches, chunk_key, tag_of


async def channel_history(
    store: EntryStore, address: Address, channels: Collection[str]
) -> dict[str, History]:
    """Each channel's seed and writes along the parents of a checkpoint. An empty id means the latest."""
    seeds: dict[str, Value | None] = {}
    newest_first: dict[str, list[Write]] = {channel: [] for channel in channels}
    last: Snapshot | None = None
    async for step in _ancestry(store, address):
        if last is not None:  # The checkpoint's own writes belong to its next step.
            for write in reversed(step.writes()):
                if write.channel in newest_first and write.channel not in seeds:
                    newest_first[write.channel].append(write)
            seeds = {name: value for name, value in step.snapshot.values.items() if name in channels} | seeds
        last = step.snapshot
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


async def keep_latest(store: EntryStore, thread: str) -> None:
    """Remove all but each namespace's latest checkpoint, and the tasks of the step after it."""
    stored = [item async for item in store.scan(tag_of(thread))]
    snapshots = [item.entry.address for item in reversed(stored) if isinstance(item.entry, Snapshot)]
    latest = {address.namespace: address.id for address in snapshots}

    def keep(entry: Entry) -> Entry | None:
        return entry if entry.address.id >= latest.get(entry.address.namespace, "") else None

    await _rewrite(store, thread, stored, keep)


async def drop_runs(store: EntryStore, thread: str, runs: set[str]) -> None:
    """Remove the runs' checkpoints, and what the runs wrote after another run's checkpoint."""
    stored = [item async for item in store.scan(tag_of(thread))]
    dropped = {
        item.entry.address for item in stored if isinstance(item.entry, Snapshot) and item.entry.run in runs
    }

    def keep(entry: Entry) -> Entry | None:
        if entry.address in dropped:
            return None
        if isinstance(entry, Snapshot) or runs.isdisjoint(entry.runs):
            return entry
        writes = [write for write in entry.writes if write.run not in runs]
        return replace(entry, writes=writes) if writes else None

    await _rewrite(store, thread, stored, keep)


async def copy_thread(store: EntryStore, source: str, target: str) -> None:
    """Oldest first, so that a crash leaves the target as the source once was."""
    async for _ in store.steps(tag_of(target), page=4):
        raise ValueError(f"Thread {target!r} already has checkpoints. Delete it first, or copy to another.")
    entries = [item.entry async for item in store.scan(tag_of(source))]
    for batch in batches(_chunks(entries)):
        await store.write_chunks(target, await store.read_chunks(source, batch))
    # The copy belongs to no run: rolling one back changes only the thread that it ran on.
    for entry in reversed(entries):
        address = entry.address._replace(thread=target)
        if isinstance(entry, Snapshot):
            await store.write(replace(entry, address=address, run=None), expected=None)
        else:
            writes = [write._replace(run=None) for write in entry.writes]
            await store.write(replace(entry, address=address, writes=writes), expected=None)


async def _ancestry(store: EntryStore, address: Address) -> AsyncIterator[Step]:
    """A checkpoint and its parents. They are usually neighbours in the index; after a fork it seeks again."""
    tag = tag_of(address.thread, address.namespace)
    wanted, seen = address.id, set[str]()
    while True:
        sought = len(seen)
        async for step in store.steps(tag, start=wanted):
            if wanted and step.snapshot.address.id != wanted:
                break
            yield step
            seen.add(step.snapshot.address.id)
            if step.snapshot.parent is None or step.snapshot.parent in seen:
                return
            wanted = step.snapshot.parent
        if len(seen) == sought:
            return


async def _rewrite(
    store: EntryStore, thread: str, stored: list[Stored], keep: Callable[[Entry], Entry | None]
) -> None:
    """Make each entry what `keep` says. What built on a changed one first takes over what it needs."""
    kept = {item.entry.key: keep(item.entry) for item in stored}
    changed = {item.entry.address for item in stored if kept[item.entry.key] is not item.entry}
    gone = [item for item in stored if kept[item.entry.key] is None]
    parents = {item.entry.address: item.entry.parent for item in gone if isinstance(item.entry, Snapshot)}

    for key, snapshot in kept.items():
        if (
            isinstance(snapshot, Snapshot)
            and snapshot.parent
            and snapshot.address._replace(id=snapshot.parent) in changed
        ):
            parent: str | None = snapshot.parent
            while parent and (address := snapshot.address._replace(id=parent)) in parents:
                parent = parents[address]
            inherited = await channel_history(store, snapshot.address, _rebuilt_channels(snapshot))
            kept[key] = replace(snapshot, parent=parent, inherited=inherited)

    rewritten = [(new, item) for item in stored if (new := kept[item.entry.key]) and new is not item.entry]
    for entry, item in sorted(rewritten, key=lambda pair: isinstance(pair[0], Task)):
        if not await store.write(entry, expected=item.version):
            raise CheckpointError(f"Thread {thread!r} changed while checkpoints were removed. Try again.")

    unused = _chunks(item.entry for item in stored) - _chunks(filter(None, kept.values()))
    unused.update(chunk for item in gone + [item for _, item in rewritten] for chunk in item.overflow)
    await store.remove(
        checkpoints=[item.entry.key for item in gone if isinstance(item.entry, Snapshot)],
        others=[item.entry.key for item in gone if isinstance(item.entry, Task)],
    )
    await store.remove(checkpoints=[], others=[chunk_key(thread, chunk) for chunk in unused])


def _rebuilt_channels(snapshot: Snapshot) -> set[str]:
    """A saver isn't told which channels are deltas: any that was written and has no value may be one."""
    empty = snapshot.versions.keys() - snapshot.values.keys()
    return {channel for channel in empty if channel != "__start__" and not channel.startswith("branch:to:")}


def _chunks(entries: Iterable[Entry]) -> set[str]:
    return {chunk for entry in entries for value in entry.all_values() for chunk in value.chunks}
