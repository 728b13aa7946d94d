"""A document's orders, for an adapter that stores only one sort key.

They travel in front of the body, so they change in the same atomic write, and each also becomes a tag.
"""

import json
from dataclasses import replace
from hashlib import sha256

from .documents import Content, Document

MARK = b"\xffagentdock orders\xff"
"""Starts a packed body. A body that happens to start with it is packed too, on any adapter."""


def order_tag(order: str) -> str:
    """The tag that lists the documents which have this order."""
    return "#order#" + sha256(order.encode()).hexdigest()


def pack(content: Content) -> Content:
    body = MARK + json.dumps(dict(content.orders)).encode() + b"\n" + content.body
    return replace(content, body=body, tags=(*content.tags, *map(order_tag, content.orders)))


def unpack(document: Document) -> Document:
    if not document.body.startswith(MARK):
        return document
    return replace(document, body=document.body.partition(b"\n")[2])


def in_order(document: Document, order: str) -> Document:
    """A packed document, with its sort key in that order."""
    orders = json.loads(document.body[len(MARK) : document.body.index(b"\n")])
    return replace(document, sort=orders[order])
