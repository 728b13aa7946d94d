"""Asking the hub's reviewers about the writes of one answer."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal
from uuid import uuid4

from .api import MAX_BODY, Json, RequestFailedError, encode
from .errors import (
    ApprovalTimeoutError,
    ChangeRejectedError,
    HubError,
    HubUnavailableError,
    NotReviewableError,
    SessionStoppedError,
)
from .events import of_call, redacted
from .outbox import logger
from .sessions import Record
from .stops import POLL, SHORT_POLL

FIRST_CONTACT = 5.0
"""Seconds to try a hub that has taken no change yet. After that, it may be away until the timeout."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Which calls are writes, and what becomes of them."""

    write_tools: frozenset[str]
    require_approval: bool
    approval_timeout: float
    on_no_decision: Literal["raise", "allow"]
    key: str = field(repr=False)
    """The project's key, which is redacted like the client's own."""


@dataclass(kw_only=True)
class _Change:
    id: str
    block: Json
    body: bytes
    status: str = "unsent"
    """The hub's last word. Before it has one: "unsent", or "unconfirmed" if it may have the change."""
    state: Json = field(default_factory=dict)


class Review:
    """`wait` blocks, and returns only if the writes may be released."""

    def __init__(
        self, record: Record, policy: Policy, writes: Sequence[Json], secrets: Sequence[str]
    ) -> None:
        self._record = record
        self._policy = policy
        self._secrets = secrets
        self._abandoned = threading.Event()
        self._changes = []
        for block in writes:
            change_id = uuid4().hex
            body = redacted(
                encode({"id": change_id, **of_call(block), "timeout": policy.approval_timeout}), secrets
            )
            if len(body) > MAX_BODY:
                raise NotReviewableError(
                    f"The {block['name']} call is over {MAX_BODY:,} bytes, too large to review."
                )
            self._changes.append(_Change(id=change_id, block=block, body=body))

    def abandon(self) -> None:
        """Make `wait` withdraw the changes and raise, from any thread."""
        self._abandoned.set()

    def wait(self) -> None:
        with self._record.connection.reviewing():
            try:
                self._decide()
            except BaseException as error:
                self._report(error)
                raise
            self._report(None)

    def _decide(self) -> None:
        self._record.flush()  # The reviewer should see what led to the change.
        try:
            failure = self._follow()
        finally:
            self._withdraw()  # A decision can win the race with this, and then it holds.
        for change in self._those("rejected"):
            block, state = change.block, change.state
            raise ChangeRejectedError(block["name"], block["id"], state.get("reason"), state.get("decidedBy"))
        self._record.check()
        undecided = [change.block["name"] for change in self._changes if change.status != "approved"]
        if undecided or self._abandoned.is_set():
            self._no_decision(f"The {', '.join(dict.fromkeys(undecided)) or 'approved'} call", failure)

    def _report(self, error: BaseException | None) -> None:
        """Tell the hub whether the caller got each write, which the decision on it doesn't say."""
        events = []
        for change in self._changes:
            release = {"released": error is None, "cause": self._cause(change, error)}
            event = {"type": "change_ended", "changeId": change.id, "release": release}
            # The history must also have a write that went ahead while the hub was away.
            events.append(event if change.state or error else event | {"call": of_call(change.block)})
        self._record.report(events.copy, self._secrets, essential=True)

    def _cause(self, change: _Change, error: BaseException | None) -> str:
        if error is None:
            return "approved" if change.status == "approved" else "allowed"
        if change.status == "rejected":
            return "rejected"
        if isinstance(error, ChangeRejectedError):
            return "other_call"
        if isinstance(error, SessionStoppedError):
            return "stopped"
        if self._closed() or not isinstance(error, HubError):
            return "abandoned"
        if change.status == "approved" or isinstance(error, NotReviewableError):
            return "other_call"
        return "unreachable" if isinstance(error, HubUnavailableError) else "expired"

    def _no_decision(self, call: str, failure: RequestFailedError | None) -> None:
        if self._closed():
            raise NotReviewableError(f"{call} is withheld: its stream or the hub was closed during the wait.")
        error = (
            HubUnavailableError(f"{call} couldn't be reviewed: {failure}.")
            if failure
            else ApprovalTimeoutError(f"{call} got no decision in {self._policy.approval_timeout:g} seconds.")
        )
        if self._policy.on_no_decision == "raise":
            raise error
        logger.warning('%s It is allowed, because of on_no_decision="allow".', error)

    def _closed(self) -> bool:
        return self._abandoned.is_set() or self._record.connection.closed

    def _those(self, *statuses: str) -> list[_Change]:
        return [change for change in self._changes if change.status in statuses]

    def _follow(self) -> RequestFailedError | None:
        """Ask until there is no more to wait for. The result is the failure that ended that, if one did."""
        start, timeout = time.monotonic(), self._policy.approval_timeout
        while not self._closed():
            asked, failure, limit = time.monotonic(), None, timeout
            try:
                self._propose()
                self._poll(wait=min(POLL, max(start + timeout - asked, 0)))
            except RequestFailedError as error:
                failure = error
                if not error.may_pass:
                    limit = 0
                elif not any(change.state for change in self._changes):
                    limit = min(timeout, FIRST_CONTACT)
            settled = self._those("rejected") or not self._those("unsent", "unconfirmed", "pending")
            if settled or time.monotonic() - start >= limit:
                return failure
            self._abandoned.wait(asked + SHORT_POLL - time.monotonic())
        return None

    def _propose(self) -> None:
        for change in self._those("unsent", "unconfirmed"):
            change.status = "unconfirmed"
            try:
                self._update(change, "POST", f"/sessions/{self._record.id}/pending-change", change.body)
            except RequestFailedError as error:
                # What the model wrote must never be a way around the reviewer, even under "allow".
                if error.status == 409:  # The session has too many pending changes, for now.
                    return
                if error.status in (400, 413, 422):
                    name = change.block["name"]
                    raise NotReviewableError(f"The {name} call can't be reviewed: {error}.") from None
                raise

    def _poll(self, *, wait: float) -> None:
        for change in (pending := self._those("pending")):
            held = change is pending[-1] and not self._those("rejected")
            self._update(change, "GET", f"/changes/{change.id}?wait={wait if held else 0:.3f}")

    def _withdraw(self) -> None:
        for change in self._those("pending", "unconfirmed"):
            try:
                self._update(change, "DELETE", f"/changes/{change.id}")
            except RequestFailedError as error:
                if error.may_pass:  # Each of the rest would wait as long. They expire by themselves.
                    return

    def _update(self, change: _Change, method: str, path: str, body: bytes = b"") -> None:
        change.state = self._record.connection.api.change(change.id, method, path, body)
        change.status = change.state["status"]
