"""What the reviewers' routes have in common."""

from typing import Annotated, TypeAlias, TypeVar

from fastapi import Path, Query

from ..changes import Change
from ..errors import not_found
from ..records import CURSOR
from ..sessions import Session
from .viewer import Viewer

Ref: TypeAlias = Annotated[str, Path(pattern=r"^[0-9a-f]{32}$")]
Text: TypeAlias = Annotated[str, Query(max_length=1100)]
Limit: TypeAlias = Annotated[int, Query(ge=1, le=200)]
Cursor: TypeAlias = Annotated[str | None, Query(pattern=CURSOR, description="A page's `nextCursor`.")]

_Owned = TypeVar("_Owned", Session, Change)


def visible(kind: str, record: _Owned | None, viewer: Viewer) -> _Owned:
    if record is None or not viewer.sees(record.project):
        raise not_found(kind)
    return record
