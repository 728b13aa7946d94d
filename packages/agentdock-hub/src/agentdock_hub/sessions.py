"""Sessions' summaries, and the indexes that list them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from secrets import token_hex
from typing import Literal, Self, TypeAlias

from agentdock_checkpoint import Store, make_key, time_key
from agentdock_contracts import Contract

from .projects import scopes_of
from .records import Record, Records, ref_of
from .tally import DailyUsage, Tally

Status: TypeAlias = Literal["running", "waiting", "done", "failed", "terminated", "stopped", "orphaned"]

UNPOSTED = "unposted"
_ID_WORDS, _MAX_WORDS = 6, 16
_MAX_SEARCHED = 1000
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
        return self.status in ("running", "waiting")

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
        """One index for each combination of filters, so that no list reads rows which it doesn't show."""
        scopes = scopes_of(self.project)
        choices = [{"", value or ""} for value in (self.status, self.agent_type, self.model)]
        filters = sorted(make_key(*combination) for combination in product(scopes, *choices))
        words = [make_key(*pair) for pair in product(scopes, self.words())]
        return [*filters, *words, *([UNPOSTED] if self.unposted else [])]

    def sort(self) -> str:
        return time_key(self.started_at.timestamp())


@dataclass(frozen=True, slots=True, kw_only=True)
class Filters:
    status: str = ""
    agent_type: str = ""
    model: str = ""
    search: str = ""

    def tag(self, scope: str) -> str:
        return make_key(scope, self.status, self.agent_type, self.model)

    def admit(self, session: Session) -> bool:
        return (
            self.status in ("", session.status)
            and self.agent_type in ("", session.agent_type)
            and self.model in ("", session.model)
        )


class Sessions(Records[Session]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, Session)

    async def find(
        self, scopes: list[str], filters: Filters, *, limit: int, cursor: str | None
    ) -> tuple[list[Session], str | None]:
        """Newest first. A search that has looked at its share of rows gives a short page, with a cursor."""
        if not (words := _words(filters.search)[:_ID_WORDS]):
            tags = [filters.tag(scope) for scope in scopes]
            return await self.page(tags, limit=limit, cursor=cursor, descending=True)
        # The longest word is likely to be the rarest.
        tags = [make_key(scope, max(words, key=len)) for scope in scopes]
        found: list[Session] = []
        size, searched = limit, 0
        while True:
            page, cursor = await self.page(tags, limit=size, cursor=cursor, descending=True)
            admitted = filter(filters.admit, page)
            found += [each for each in admitted if len(words) == 1 or set(words) <= set(each.words())]
            if len(found) > limit:
                return found[:limit], f"{found[limit - 1].sort()}.{found[limit - 1].ref}"
            size, searched = 200, searched + size
            if cursor is None or len(found) == limit or searched >= _MAX_SEARCHED:
                return found, cursor


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
