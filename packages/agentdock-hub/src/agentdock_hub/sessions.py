"""Sessions' summaries, and the indexes that list them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b
from itertools import combinations, product
from secrets import token_hex
from typing import Literal, Self, TypeAlias

from agentdock_checkpoint import Store, time_key
from agentdock_checkpoint.coordination import Watcher
from agentdock_contracts import Contract

from .projects import scopes_of
from .records import Record, Records, after, cursor_of, ref_of
from .tally import DailyUsage, Tally

Status: TypeAlias = Literal[
    "running", "waiting", "idle", "done", "failed", "terminated", "stopped", "orphaned"
]

UNPOSTED = "unposted"
_ID_WORDS, _MAX_WORDS = 6, 16
_MAX_SEARCHED = 1000
_SPARE_ROWS = 5
_WORD = re.compile(r"[^\W_]+")


class SessionSummary(Contract):
    """A session in a list."""

    ref: str
    """Names the session in the reviewers' routes. `id` is unique only in its project."""
    project: str
    id: str
    name: str | None = None
    agent_type: str | None = None
    model: str | None = None
    status: Status = "running"
    error: str | None = None
    stopped_by: str | None = None
    started_at: datetime
    """For an attached agent's session, the start of its latest run."""
    updated_at: datetime
    usage: Tally = Tally()


class LatestRun(Contract):
    """The run of an attached agent that a session was last brought up to date with."""

    id: str
    open: bool
    counted: Tally


class Session(SessionSummary, Record):
    collection = "hub-sessions"

    sequence: int = 0
    """Of the last event that was counted."""
    waiting: tuple[str, ...] = ()
    """The changes that hold it up."""
    unposted: dict[str, DailyUsage] = {}  # noqa: RUF012
    """Usage that the ledgers may not have yet, by a random id."""
    run: LatestRun | None = None

    @classmethod
    def new(cls, project: str, session_id: str, at: datetime) -> Self:
        return cls(
            ref=ref_of(project, session_id), project=project, id=session_id, started_at=at, updated_at=at
        )

    @property
    def live(self) -> bool:
        return self.status in ("running", "waiting", "idle")

    @property
    def changing(self) -> bool:
        return self.status in ("running", "waiting") or bool(self.unposted)

    def waiting_for(self, changes: Iterable[str]) -> Self:
        waiting = tuple(sorted(changes))
        status = ("waiting" if waiting else "running") if self.live else self.status
        return self.but(waiting=waiting, status=status)

    def charged(self, charges: list[DailyUsage]) -> Self:
        return self.but(
            usage=sum((charge.usage for charge in charges), self.usage),
            unposted=self.unposted | {token_hex(8): charge for charge in charges},
        )

    def words(self) -> list[str]:
        return list(dict.fromkeys(_words(self.id)[:_ID_WORDS] + _words(self.name or "")))[:_MAX_WORDS]

    def tags(self) -> Iterable[str]:
        """An index for each combination of filters and words, so that a list reads only what it shows.

        That is many to rewrite, so a session that is still changing has just one for each word.
        """
        scopes, words = scopes_of(self.project), sorted(self.words())
        statuses, *others = [{"", value or ""} for value in (self.status, self.agent_type, self.model)]
        indexes: list[tuple[str, ...]] = [*product(scopes, statuses, *others)]
        if self.changing:
            indexes += product(scopes, statuses, words)
        else:
            indexes += product(scopes, statuses, *others, words)
            indexes += product(scopes, statuses, [""], [""], map(" ".join, combinations(words, 2)))
        return [*sorted(map(_tag, indexes)), *([UNPOSTED] if self.unposted else [])]

    def sort(self) -> str:
        return time_key(self.started_at.timestamp())


@dataclass(frozen=True, slots=True, kw_only=True)
class Filters:
    status: str = ""
    agent_type: str = ""
    model: str = ""

    def tag(self, scope: str) -> str:
        return _tag((scope, self.status, self.agent_type, self.model))

    def search_tags(self, scope: str, words: set[str]) -> list[str]:
        """The narrowest indexes that hold every match: of sessions that are changing, and of the rest."""
        # A long word is likely to be rare.
        longest = sorted(sorted(words), key=len)[-2:]
        others = (self.agent_type, self.model) if len(words) == 1 else ("", "")
        return [
            _tag((scope, self.status, longest[-1])),
            _tag((scope, self.status, *others, " ".join(sorted(longest)))),
        ]

    def admit(self, session: Session) -> bool:
        return self.agent_type in ("", session.agent_type) and self.model in ("", session.model)


class Sessions(Records[Session]):
    def __init__(self, store: Store, watcher: Watcher) -> None:
        super().__init__(store, Session, watcher)

    async def find(
        self, scopes: list[str], filters: Filters, search: str, *, limit: int, cursor: str | None
    ) -> tuple[list[Session], str | None]:
        """Newest first. A search that has looked at its share of rows gives a short page, with a cursor."""
        if not (words := set(_words(search)[:_ID_WORDS])):
            return await self.page([*map(filters.tag, scopes)], limit=limit, cursor=cursor, descending=True)
        tags = [tag for scope in scopes for tag in filters.search_tags(scope, words)]
        found: list[Session] = []
        size, searched = limit + _SPARE_ROWS, 0
        while True:
            documents = await self.query(tags, limit=size, after=after(cursor), descending=True)
            for document in documents:
                if len(found) == limit or searched == _MAX_SEARCHED:
                    return found, cursor
                session, cursor, searched = self.codec.decode(document), cursor_of(document), searched + 1
                if filters.admit(session) and (len(words) == 1 or words <= {*session.words()}):
                    found.append(session)
            if len(documents) < size:
                return found, None
            size *= 2


def _tag(index: tuple[str, ...]) -> str:
    """Short, since a session has about a hundred."""
    return blake2b(ascii(index).encode(), digest_size=10).hexdigest()


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
