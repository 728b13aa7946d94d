"""The collections' indexes, and the expressions that read and write a document's head.

A head's `_id` is its collection and key, joined by a space. Its tags and its lease's token have such a prefix
too, and `place` joins its sort key and key, as each of its `orders` does. A space is in no name, and sorts
before every character that is. Times are milliseconds by the server's clock.
"""

from typing import Any

from pymongo.asynchronous.database import AsyncDatabase

from agentdock_checkpoint import Content, Cursor, Document, Lease, Selection, check_schema_version

Fields = dict[str, Any]

NOW = {"$toLong": "$$NOW"}
NEVER = float("inf")
LIVE = {"$gt": [{"$max": ["$expires_at", "$leased_until"]}, NOW]}
LEASED = {"$gt": ["$leased_until", NOW]}
RELEASED = {"token": None, "leased_until": 0}
NEXT_EPOCH = {"$add": ["$epoch", 1]}
VIEW = {"body": 1, "place": 1, "version": 1, "incarnation": 1, "length": 1, "leased": LEASED}

TAG_INDEX = [("tags", 1), ("place", 1)]
LOG_INDEX = [("log", 1), ("position", 1), ("epoch", 1)]

_VERSION = 2


async def migrate(database: AsyncDatabase[Fields]) -> None:
    """Each step may be repeated or raced, and the version is raised last."""
    stored = await database.agentdock_schema.find_one({"_id": "schema"})
    found = stored["version"] if stored else 0
    check_schema_version(found, supported=_VERSION)
    if found < 1:
        expiring = {"expires_at": {"$lt": NEVER}}
        await database.agentdock_documents.create_index(TAG_INDEX)
        await database.agentdock_documents.create_index("expires_at", partialFilterExpression=expiring)
        await database.agentdock_records.create_index(LOG_INDEX)
        await database.agentdock_schema.update_one({"_id": "schema"}, {"$max": {"version": 1}}, upsert=True)
    if found < 2:
        await database.agentdock_documents.create_index("orders.$**")
        await database.agentdock_schema.update_one({"_id": "schema"}, {"$max": {"version": 2}})


def literal(value: object) -> Fields:
    """In a pipeline, a string that starts with $ would otherwise be read as a field."""
    return {"$literal": value}


def from_now(seconds: float) -> Fields:
    return {"$add": [NOW, seconds * 1000]}


def named(collection: str, key: str) -> Fields:
    """A filter for the head, unless it has expired."""
    return {"_id": f"{collection} {key}", "$expr": LIVE}


def token_of(lease: Lease) -> str:
    return f"{lease.collection} {lease.key} {lease.token}"


def held(lease: Lease) -> Fields:
    return {**named(lease.collection, lease.key), "token": token_of(lease)}


def log_of(head: Fields) -> str:
    return f"{head['_id']} {head['incarnation']}"


def content_fields(collection: str, key: str, content: Content, version: str) -> Fields:
    return {
        "version": literal(version),
        "body": literal(content.body),
        "expires_at": NEVER if content.ttl is None else from_now(content.ttl),
        **index_fields(collection, key, content),
    }


def index_fields(collection: str, key: str, content: Content) -> Fields:
    orders = {order_field(collection, order): f"{sort} {key}" for order, sort in content.orders.items()}
    return {
        "tags": literal([f"{collection} {tag}" for tag in content.tags]),
        "place": literal(f"{content.sort} {key}"),
        "orders": literal(orders) if orders else "$$REMOVE",
    }


def order_field(collection: str, order: str) -> str:
    """The field of `orders` that has a place in this order. Its name can't have a dot or a dollar sign."""
    return f"{collection} {order}".encode().hex()


def place_field(selection: Selection) -> str:
    return (
        "place" if selection.order is None else f"orders.{order_field(selection.collection, selection.order)}"
    )


def selected(selection: Selection, after: Cursor | None, descending: bool) -> Fields:
    """A filter for the selection's heads past `after`."""
    signs = {">=": "$gte", ">": "$gt", "<": "$lt"}
    bounds = {signs[sign]: " ".join(place) for sign, place in selection.bounds(after, descending)}
    match: Fields = {place_field(selection): bounds or {"$gte": ""}, "$expr": LIVE}
    if selection.tags:
        match["tags"] = {"$all": [f"{selection.collection} {tag}" for tag in selection.tags]}
    return match


def create_if_absent(collection: str, key: str, content: Content, version: str) -> Fields:
    """A stage of an upsert. It also replaces an expired head, whose records are left to `purge`."""
    new = {"_id": "$_id", "incarnation": literal(version), "length": 0, "epoch": 0, **RELEASED}
    return {
        "$replaceWith": {"$cond": [LIVE, "$$ROOT", new | content_fields(collection, key, content, version)]}
    }


def to_document(collection: str, head: Fields) -> Document:
    sort, key = head["place"].split(" ")
    return Document(
        collection=collection,
        key=key,
        body=head["body"],
        sort=sort,
        version=head["version"],
        incarnation=head["incarnation"],
        length=head["length"],
        leased=head["leased"],
    )
