"""The storage contract on MongoDB, without transactions.

An append reserves a new epoch on the document's head, writes its records under that epoch, and then raises
the head's length, only if the epoch is still the newest. So any attempt with a higher epoch began after it
and further on in the log, and below the length the record with the highest epoch is the committed one.
"""

import inspect
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, timedelta
from typing import Any, NamedTuple

from bson import CodecOptions
from pymongo import AsyncMongoClient, MongoClient, ReadPreference, ReturnDocument, WriteConcern, errors
from pymongo.read_concern import ReadConcern

from agentdock_checkpoint import (
    Acquisition,
    CheckpointAdapter,
    Content,
    Cursor,
    Document,
    Lease,
    Selection,
    Watched,
    take_url_option,
)

from . import change_streams, schema
from .pymongo_private import copy_client
from .schema import LEASED, LIVE, NEXT_EPOCH, NOW, RELEASED, VIEW, Fields, held, literal, log_of, named

# A shutdown, an election or an unreachable member, when they are reported by a server and not by the socket.
_TRANSIENT_CODES = {6, 7, 43, 64, 89, 91, 112, 175, 189, 262, 9001, 10107, 11600, 11602, 13435, 13436}
_BATCH = 1000
_MAX_RESERVATIONS = 10_000


class _Reservation(NamedTuple):
    """The right to make one attempt at an append."""

    log: str
    position: int
    epoch: int


class MongoDBCheckpoint(CheckpointAdapter):
    """Storage in one database of a standalone server or a replica set.

    Give either a `url` or a `client`, which stays open: PyMongo's `AsyncMongoClient` or Motor's client.
    Without `database`, it is the URL's option of that name, or the URL's path, or "agentdock".
    """

    keeps_orders = True

    def __init__(
        self,
        url: str | None = None,
        *,
        database: str | None = None,
        client: Any = None,
        outage_timeout: float | timedelta = 30,
    ) -> None:
        super().__init__(outage_timeout=outage_timeout)
        if (url is None) == (client is None):
            raise ValueError("MongoDBCheckpoint takes either a url or a client.")
        if isinstance(client, MongoClient):
            raise ValueError("client must be asynchronous: an AsyncMongoClient or Motor's client.")
        in_url = None
        if url is not None:
            url, in_url = take_url_option(url, "database", schemes=("mongodb", "mongodb+srv"))
        self._url = url
        self.shares_connections = url is None
        self._name = in_url if database is None else database
        self._client: AsyncMongoClient[Fields] = client
        # Acquiring and appending each reserve the next append's epoch, which saves it a round trip.
        self._reservations: dict[Lease, _Reservation] = {}

    async def connect(self) -> None:
        if self._url is not None:
            # The store does the waiting, and it needs to hear why a server can't be reached.
            given = "serverselectiontimeoutms=" in self._url.lower()
            options: Fields = {} if given else {"serverSelectionTimeoutMS": 2000}
            self._client = AsyncMongoClient(self._url, **options)
        try:
            # A standalone server that is asked for a majority answers before its journal is flushed.
            hello = await self._client.admin.command("hello")
            replicated = "setName" in hello or hello.get("msg") == "isdbgrid"
            self._database = self._client.get_database(
                self._client.get_default_database("agentdock").name if self._name is None else self._name,
                codec_options=CodecOptions(tz_aware=True, tzinfo=UTC),
                read_preference=ReadPreference.PRIMARY,
                read_concern=ReadConcern("majority" if replicated else "local"),
                write_concern=WriteConcern("majority" if replicated else 1, j=True),
            )
            self._replicated = replicated
            self._heads = self._database.agentdock_documents
            self._records = self._database.agentdock_records
            await schema.migrate(self._database)
        except BaseException:
            await self.disconnect()
            raise

    async def disconnect(self) -> None:
        if self._url is not None:
            await self._client.close()

    @asynccontextmanager
    async def connect_separately(self) -> AsyncIterator["MongoDBCheckpoint"]:
        async with (
            copy_client(self._client) as client,
            MongoDBCheckpoint(client=client, database=self._database.name) as adapter,
        ):
            yield adapter

    def is_transient(self, error: Exception) -> bool:
        if isinstance(error, errors.BulkWriteError):
            failures = [*error.details["writeErrors"], *error.details["writeConcernErrors"]]
            return all(failure["code"] in _TRANSIENT_CODES for failure in failures)
        if isinstance(error, errors.OperationFailure):
            # While it reconnects, PyMongo can send a standalone server a write meant for a replica set.
            if error.code == 20 and "Transaction numbers" in str(error):
                return True
            # Two upserts of one new key can collide, and the second try finds the document.
            return error.code in _TRANSIENT_CODES or isinstance(error, errors.DuplicateKeyError)
        return isinstance(error, errors.ConnectionFailure)

    async def now(self) -> float:
        return float((await self._database.command("hello"))["localTime"].timestamp())

    async def get(self, collection: str, keys: Sequence[str]) -> list[Document]:
        wanted = {"_id": {"$in": [f"{collection} {key}" for key in keys]}, "$expr": LIVE}
        heads = await self._heads.find(wanted, VIEW, batch_size=len(keys) + 1).to_list(None)
        return [schema.to_document(collection, head) for head in heads]

    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        selection = Selection(collection=collection, tags=(tag,))
        return await self.select_page(selection, after=after, offset=0, limit=limit, descending=descending)

    async def select_page(
        self, selection: Selection, *, after: Cursor | None, offset: int, limit: int, descending: bool
    ) -> list[Document]:
        field, found = schema.place_field(selection), dict[str, Document]()
        view = {**VIEW, "place": f"${field}"}
        # Among several indexes, the server tries each and keeps the quickest.
        hint = schema.TAG_INDEX if len(selection.tags) == 1 and selection.order is None else None
        # A scan is no snapshot, so it can meet a document again whose sort key has changed meanwhile.
        while wanted := limit - len(found):
            match = schema.selected(selection, after, descending)
            cursor = self._heads.find(
                match, view, skip=offset, limit=wanted, batch_size=wanted + 1, hint=hint
            )
            heads = await cursor.sort(field, -1 if descending else 1).to_list(None)
            for head in heads:
                document = schema.to_document(selection.collection, head)
                found.setdefault(document.key, document)
                after, offset = document.cursor, 0
            if len(heads) < wanted:
                break
        return list(found.values())

    async def count_selected(self, selection: Selection) -> int:
        return await self._heads.count_documents(schema.selected(selection, None, False))

    async def put(
        self, collection: str, key: str, content: Content, *, version: str, expected: str | None
    ) -> bool:
        if expected is None:
            stage = schema.create_if_absent(collection, key, content, version)
            result = await self._heads.update_one({"_id": f"{collection} {key}"}, [stage], upsert=True)
            return result.upserted_id is not None or result.modified_count == 1
        stage = {"$set": schema.content_fields(collection, key, content, version)}
        result = await self._heads.update_one({**named(collection, key), "version": expected}, [stage])
        return result.matched_count == 1

    async def delete(self, collection: str, key: str, *, expected: str | None, token: str | None) -> bool:
        match = named(collection, key)
        if token is not None:
            match = held(lease := Lease(collection=collection, key=key, token=token))
            self._reservations.pop(lease, None)
        if expected is not None:
            match["version"] = expected
        head = await self._heads.find_one_and_delete(match, {"incarnation": 1, "epoch": 1})
        if head and head["epoch"]:
            await self._records.delete_many({"log": log_of(head)})
        return head is not None

    async def acquire(self, lease: Lease, ttl: float) -> Acquisition:
        token = schema.token_of(lease)
        free = {"$or": [{"$not": [LEASED]}, {"$eq": ["$token", literal(token)]}]}
        taken = {"token": literal(token), "leased_until": schema.from_now(ttl), "epoch": NEXT_EPOCH}
        head = await self._heads.find_one_and_update(
            {"_id": f"{lease.collection} {lease.key}"},
            [
                schema.create_if_absent(lease.collection, lease.key, Content(ttl=0), lease.token),
                {"$replaceWith": {"$mergeObjects": ["$$ROOT", {"$cond": [free, taken, {}]}]}},
            ],
            {**VIEW, "token": 1, "epoch": 1, "now": NOW},
            upsert=True,
            return_document=ReturnDocument.AFTER,
        )
        assert head is not None
        if granted := head["token"] == token:
            self._remember(lease, _Reservation(log_of(head), head["length"], head["epoch"]))
        return Acquisition(granted, schema.to_document(lease.collection, head), head["now"] / 1000)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        by_token = {schema.token_of(lease): lease for lease in leases}
        names = [f"{lease.collection} {lease.key}" for lease in leases]
        match = {"_id": {"$in": names}, "token": {"$in": list(by_token)}, "$expr": LIVE}
        result = await self._heads.update_many(match, [{"$set": {"leased_until": schema.from_now(ttl)}}])
        if result.matched_count == len(by_token):
            return list(by_token.values())
        heads = await self._heads.find(match, {"token": 1}, batch_size=len(names) + 1).to_list(None)
        return [by_token[head["token"]] for head in heads]

    async def release(self, lease: Lease) -> None:
        self._reservations.pop(lease, None)
        await self._heads.update_one(held(lease), {"$set": RELEASED})

    async def append(
        self,
        lease: Lease,
        position: int,
        records: Sequence[bytes],
        *,
        content: Content | None,
        version: str,
        release: bool,
    ) -> bool:
        changes = schema.content_fields(lease.collection, lease.key, content, version) if content else {}
        changes |= RELEASED if release else {}
        kept = self._reservations.pop(lease, None)
        if kept and kept.position == position and await self._attempt(lease, kept, records, changes):
            return True
        head = await self._heads.find_one_and_update(
            {**held(lease), "length": position},
            {"$inc": {"epoch": 1}},
            {"incarnation": 1, "epoch": 1},
            return_document=ReturnDocument.AFTER,
        )
        if head is None:
            return False
        return await self._attempt(
            lease, _Reservation(log_of(head), position, head["epoch"]), records, changes
        )

    async def read(self, document: Document, start: int, stop: int) -> list[bytes]:
        head = {**named(document.collection, document.key), "incarnation": document.incarnation}
        match = {"log": log_of(head), "position": {"$gte": start, "$lt": stop}}
        cursor = self._records.find(match, {"_id": 0, "position": 1, "body": 1}, batch_size=100 * _BATCH)
        rows = await cursor.sort(schema.LOG_INDEX).to_list(None)
        # Checked afterwards, since a deletion under way could have left only an uncommitted record.
        if await self._heads.find_one(head, {"_id": 1}) is None:
            return []
        return list({row["position"]: row["body"] for row in rows}.values())

    async def purge(self) -> AsyncIterator[None]:
        """Also removes the records of a writer or a deletion that was cut short."""
        await self._heads.delete_many(
            {"expires_at": {"$lte": await self.now() * 1000}, "$expr": {"$not": [LIVE]}}
        )
        pending = self._records.aggregate(
            [{"$sort": {"log": 1}}, {"$group": {"_id": "$log"}}], allowDiskUse=True
        )
        cursor: Any = await pending if inspect.isawaitable(pending) else pending  # Motor's needs no await.
        while logs := {row["_id"] for row in await cursor.to_list(_BATCH)}:
            owners = {"_id": {"$in": [log.rpartition(" ")[0] for log in logs]}}
            heads = await self._heads.find(owners, {"incarnation": 1}, batch_size=_BATCH + 1).to_list(None)
            if orphans := logs - set(map(log_of, heads)):
                await self._records.delete_many({"log": {"$in": list(orphans)}})
            yield

    async def replace_index(self, document: Document, content: Content) -> bool:
        match = {**named(document.collection, document.key), "version": document.version}
        stage = {"$set": schema.index_fields(document.collection, document.key, content)}
        return (await self._heads.update_one(match, [stage])).matched_count == 1

    async def list_keys(
        self, collection: str, *, after: str | None, listed_under: Sequence[str]
    ) -> AsyncIterator[list[str]]:
        while True:
            first = "" if after is None else f"{after}!"
            names = {"$gte": f"{collection} {first}", "$lt": f"{collection}!"}
            cursor = self._heads.find({"_id": names}, {"_id": 1}, limit=_BATCH, batch_size=_BATCH + 1)
            keys = [head["_id"].split(" ")[1] for head in await cursor.sort("_id").to_list(None)]
            if not keys:
                return
            yield keys
            after = keys[-1]

    async def listen_for_changes(self, watched: Watched) -> None:
        """A standalone server has no change streams."""
        if self._replicated:
            await change_streams.listen(self._heads, watched)

    async def _attempt(
        self, lease: Lease, reservation: _Reservation, records: Sequence[bytes], changes: Fields
    ) -> bool:
        log, position, epoch = reservation
        stop = position + len(records)
        await self._records.insert_many(
            {"log": log, "position": index, "epoch": epoch, "body": body}
            for index, body in enumerate(records, position)
        )
        result = await self._heads.update_one(
            {**held(lease), "epoch": epoch}, [{"$set": {"length": stop, "epoch": epoch + 1, **changes}}]
        )
        if not result.matched_count:
            await self._records.delete_many({"log": log, "position": {"$gte": position}, "epoch": epoch})
        elif "token" not in changes:
            self._remember(lease, _Reservation(log, stop, epoch + 1))
        return result.matched_count == 1

    def _remember(self, lease: Lease, reservation: _Reservation) -> None:
        # Leases that were lost are never released, and forgetting a live one costs only a round trip.
        if len(self._reservations) >= _MAX_RESERVATIONS:
            self._reservations.clear()
        self._reservations[lease] = reservation
