"""Every adapter keeps the contract, and the suite notices one that doesn't."""

import asyncio
from dataclasses import replace

import pytest

from agentdock_checkpoint import MemoryCheckpoint
from agentdock_checkpoint.conformance import ConformanceError, run_conformance
from support.databases import ALL_KINDS


async def test_the_memory_adapter_conforms():
    await run_conformance(MemoryCheckpoint())


@pytest.mark.parametrize("database", ALL_KINDS, indirect=True)
async def test_each_database_conforms(database):
    await run_conformance(database.open(), peer=database.open())


class Unfenced(MemoryCheckpoint):
    def _held(self, lease):
        return self._find(lease.collection, lease.key)


class AppendsAnywhere(MemoryCheckpoint):
    async def append(self, lease, position, records, **options):
        row = self._held(lease)
        return await super().append(lease, len(row.records) if row else 0, records, **options)


class AppendsInTwoSteps(MemoryCheckpoint):
    async def append(self, lease, position, records, *, content, version, release):
        written = await super().append(lease, position, records, content=None, version="", release=release)
        await asyncio.sleep(0)
        self._write(lease.collection, lease.key, self._held(lease), content, version)
        return written


class ComparesThenSets(MemoryCheckpoint):
    async def put(self, collection, key, content, *, version, expected):
        row = self._find(collection, key)
        if (row and row.version) != expected:
            return False
        await asyncio.sleep(0)
        row = self._find(collection, key)
        return await super().put(collection, key, content, version=version, expected=row and row.version)


class GrantsEveryLease(MemoryCheckpoint):
    async def acquire(self, lease, ttl):
        if row := self._find(lease.collection, lease.key):
            row.token = lease.token
        return await super().acquire(lease, ttl)


class IgnoresIncarnations(MemoryCheckpoint):
    async def read(self, document, start, stop):
        return self._rows[document.collection, document.key].records[start:stop]


class IgnoresCase(MemoryCheckpoint):
    def _find(self, collection, key):
        return super()._find(collection, key) or super()._find(collection, key.lower())


class NeverExpires(MemoryCheckpoint):
    def _write(self, collection, key, row, content, version):
        super()._write(collection, key, row, replace(content, ttl=None), version)


class PurgesLeasedDocuments(MemoryCheckpoint):
    async def purge(self):
        for row in self._rows.values():
            row.leased_until = 0
        async for _ in super().purge():
            yield


class KeepsOldIndexEntries(MemoryCheckpoint):
    def _unindex(self, collection, key, content):
        pass


class IgnoresTiesInPages(MemoryCheckpoint):
    async def query(self, collection, tag, *, after, **options):
        return await super().query(collection, tag, after=after and after._replace(key="~"), **options)


class CountsByOneTag(MemoryCheckpoint):
    async def count_selected(self, selection):
        return await super().count_selected(replace(selection, tags=selection.tags[:1]))


class IgnoresOffsets(MemoryCheckpoint):
    async def select_page(self, selection, *, offset, **options):
        return await super().select_page(selection, offset=0, **options)


class ReindexesAsANewVersion(MemoryCheckpoint):
    async def replace_index(self, document, content):
        return await self.put(
            document.collection, document.key, content, version="new", expected=document.version
        )


class ReadsOneBatch(MemoryCheckpoint):
    async def read(self, document, start, stop):
        return (await super().read(document, start, stop))[:1000]


@pytest.mark.parametrize(
    ("broken", "check"),
    [
        (Unfenced, "a_lapsed_lease_works_until_it_is_taken_over"),
        (Unfenced, "random_operations_agree_with_the_memory_adapter"),
        (AppendsAnywhere, "one_of_many_racing_appends_wins"),
        (AppendsInTwoSteps, "records_and_content_are_written_together"),
        (ComparesThenSets, "one_of_many_racing_puts_wins"),
        (GrantsEveryLease, "one_of_many_contenders_gets_the_lease"),
        (IgnoresIncarnations, "a_lease_does_not_reach_a_later_incarnation"),
        (IgnoresCase, "names_that_differ_are_kept_apart"),
        (NeverExpires, "an_expired_document_is_wholly_gone"),
        (PurgesLeasedDocuments, "a_live_lease_holds_off_expiry"),
        (KeepsOldIndexEntries, "an_index_follows_every_change"),
        (IgnoresTiesInPages, "pages_follow_the_bytes_of_sort_key_and_key"),
        (CountsByOneTag, "selections_agree_with_filtering_and_sorting_by_hand"),
        (IgnoresOffsets, "long_indexes_are_selected_like_short_ones"),
        (ReindexesAsANewVersion, "reindexing_changes_only_the_indexes"),
        (ReadsOneBatch, "a_log_is_read_in_order_by_range"),
    ],
)
async def test_a_broken_adapter_fails(broken, check):
    with pytest.raises(ConformanceError) as raised:
        await run_conformance(broken(), check)
    assert isinstance(raised.value.failures[check], AssertionError)
