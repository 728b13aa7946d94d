"""Records that belong to a user, and the indexes by which searches find them."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentdock_checkpoint import make_key

from .auth import Filter
from .encoding import Json, dumps
from .errors import ApiError
from .records import Dated

ALL = "listed"
FORMAT_1 = "all"
"""Format 1 lists every record here. A record leaves when it is upgraded, so this is the work that is left."""

_METADATA_KEYS = 100
_METADATA_BYTES = 256 * 1024


class Owned(Dated, frozen=True):
    """A thread, an assistant or a cron."""

    owner: str | None = None
    """The identity of the user who created it. Clients can't edit this, as they can metadata."""
    metadata: Json = {}

    @property
    def tags(self) -> Sequence[str]:
        return [FORMAT_1 if self.format == 1 else ALL, *_owner_tags(self.owner), *_value_tags(self.metadata)]


def search_tags(allowed: Filter, metadata: Json) -> list[str]:
    """Tags that every record has which the filter allows and whose metadata has these values."""
    tags = [*_owner_tags(allowed.owner), *_value_tags(allowed.equalities), *_value_tags(metadata)]
    return tags[:_METADATA_KEYS] or [ALL]


def tags_suffice(allowed: Filter, metadata: Json) -> bool:
    """Whether every record that has the `search_tags` is a match, so that none needs to be read."""
    wanted = len(allowed.conditions) + len(metadata)
    return len(_value_tags(allowed.conditions)) + len(_value_tags(metadata)) == wanted < _METADATA_KEYS


def _owner_tags(owner: str | None) -> list[str]:
    return [] if owner is None else [make_key("owner", owner)]


def _value_tags(metadata: Mapping[str, Any]) -> list[str]:
    """An index for each text value, so that a search for it reads only the records that have it."""
    if len(metadata) > _METADATA_KEYS:
        raise ApiError(422, f"metadata: It has {len(metadata)} keys; the limit is {_METADATA_KEYS}.")
    if len(dumps(metadata)) > _METADATA_BYTES:
        raise ApiError(413, f"metadata: It may take at most {_METADATA_BYTES:,} bytes.")
    return [
        make_key("with", key, value)
        for key, value in metadata.items()
        # Most records share these two, so an index of them would cost writes and narrow little.
        if isinstance(value, str) and key not in ("graph_id", "assistant_id")
    ]
