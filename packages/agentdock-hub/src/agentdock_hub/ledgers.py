"""Usage added up by project, day and model, so that charts never read sessions.

A charge is stored with its session, in the write that counts its event. Posting moves it to a ledger in two
writes: the ledger takes it and names it, and then the session drops it. Whoever posts next first drops what
the ledger names, so a crash between the two neither loses a charge nor counts it twice.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from functools import partial
from typing import NamedTuple

from agentdock_checkpoint import Store, make_key
from agentdock_checkpoint.coordination import Tasks
from agentdock_contracts import Contract

from .projects import scopes_of
from .records import Record, Records, json_of, ref_of
from .sessions import UNPOSTED, Session, Sessions
from .tally import DailyUsage, Tally

_BATCH = 200
_MAX_ROWS = 5000
_OTHER_MODELS = "(other models)"


class Row(NamedTuple):
    """What one model consumed on one day. It is an array, since names would be most of a report's bytes."""

    day_of_month: int
    model: str
    calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float


class MonthlyUsage(Contract):
    """A project's usage in one month."""

    project: str
    month: str
    rows: list[Row]

    def plus(self, charges: Iterable[DailyUsage]) -> "MonthlyUsage":
        rows = {row[:2]: row for row in self.rows}
        for charge in charges:
            key = (charge.day.day, charge.model)
            if key not in rows and len(rows) >= _MAX_ROWS:
                key = (charge.day.day, _OTHER_MODELS)
            usage = charge.usage + Tally(**rows[key]._asdict()) if key in rows else charge.usage
            rows[key] = Row(*key, **dict(usage))
        return self.model_copy(update={"rows": list(rows.values())})


class Ledger(Record):
    collection = "hub-ledgers"

    posted: dict[str, list[str]]
    """The charges of the last posting, by session."""
    report: MonthlyUsage
    """The last field, so that its JSON can be served as it is stored."""

    def tags(self) -> Iterable[str]:
        return [make_key(scope, self.report.month) for scope in scopes_of(self.report.project)]


class Ledgers:
    def __init__(self, store: Store, sessions: Sessions, tasks: Tasks) -> None:
        self._records = Records(store, Ledger)
        self._sessions = sessions
        self._tasks = tasks
        self._posting = asyncio.Lock()
        self._due = False

    async def reports(self, scopes: list[str], months: list[str]) -> list[bytes]:
        """Each `MonthlyUsage` as JSON, with everything that has been reported so far."""
        await self.post()
        tags = [make_key(scope, month) for scope in scopes for month in months]
        documents = await self._records.query(tags, limit=1_000_000)
        return [json_of(document).partition(b',"report":')[2][:-1] for document in documents]

    def post_soon(self) -> None:
        """A second's charges are posted together, so that busy sessions don't contend for their ledger."""
        self._due = True
        self._tasks.once("adding up usage", self._post_while_due)

    async def post(self) -> None:
        async with self._posting:
            after = None
            while documents := await self._sessions.query([UNPOSTED], limit=_BATCH, after=after):
                owing: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
                for session in map(self._sessions.codec.decode, documents):
                    for charge in session.unposted.values():
                        owing[session.project, month_of(charge.day)].add(session.ref)
                for (project, month), refs in owing.items():
                    await self._post_to(MonthlyUsage(project=project, month=month, rows=[]), refs)
                after = documents[-1].cursor

    async def _post_while_due(self) -> None:
        while self._due:
            await asyncio.sleep(1)
            self._due = False
            await self.post()

    async def _post_to(self, blank: MonthlyUsage, refs: set[str]) -> None:
        key = ref_of(blank.project, blank.month)
        while True:
            ledger, version = await self._records.get_versioned(key) or (None, None)
            await self._drop(ledger.posted if ledger else {})
            # Read after the ledger: if another process posts these meanwhile, the write below fails.
            sessions = await self._sessions.get_many(refs)
            charges = {
                ref: {id: each for id, each in session.unposted.items() if month_of(each.day) == blank.month}
                for ref, session in sessions.items()
            }
            if not (posted := {ref: list(own) for ref, own in charges.items() if own}):
                return
            added = [charge for own in charges.values() for charge in own.values()]
            report = (ledger.report if ledger else blank).plus(added)
            if await self._records.put(key, Ledger(posted=posted, report=report), expected=version):
                await self._drop(posted)
                return

    async def _drop(self, posted: dict[str, list[str]]) -> None:
        def without(ids: set[str], session: Session) -> Session:
            return session.but(unposted={id: each for id, each in session.unposted.items() if id not in ids})

        sessions = await self._sessions.get_many(posted)
        owing = [ref for ref, session in sessions.items() if session.unposted.keys() & posted[ref]]
        await asyncio.gather(*[self._sessions.update(ref, partial(without, {*posted[ref]})) for ref in owing])


def month_of(day: date) -> str:
    return day.isoformat()[:7]
