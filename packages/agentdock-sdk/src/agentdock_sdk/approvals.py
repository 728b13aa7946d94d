"""Asking the hub's reviewers about the writes of one answer."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal
from uuid import uuid4

from .api import MAX_BODY, RequestFailedError, encode
from .errors import ApprovalTimeoutError, ChangeRejectedError, HubUnavailableError, NotReviewableError
from .events import Json, of_call, redacted
from .outbox import logger
from .sessions import POLL, Record

FIRST_CONTACT = 5.0
"""Seconds to try a hub that has taken no change yet. After that, it may be away until the timeout."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Which calls are writes, and what becomes of them."""

    write_tools: frozenset[str]
    require_approval: bool
    approval_timeout: float
    on_no_decision: Literal["raise", "allow"]


@dataclass(kw_only=True)
class _Change:
    id: str
    block: Json
    body: bytes
    status: str = "unsent"


class Review:
    """`wait` blocks, and returns only if the writes may be released."""

    def __init__(
        self, record: Record, policy: Policy, writes: Sequence[Json], secrets: Sequence[str]
    ) -> None:
        self._record = record
        self._policy = policy
        self._api = record.link.api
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
        self._record.flush()  # The reviewer should see what led to the change.
        try:
            self._follow()
        except (ApprovalTimeoutError, HubUnavailableError) as error:
            # A rejection can win the race with the withdrawal, and must hold even under "allow".
            for change in self._waiting():
                with suppress(RequestFailedError):
                    self._withdraw(change)
            if any(change.status != "approved" for change in self._changes):
                if self._policy.on_no_decision == "raise":
                    raise
                logger.warning('%s It is allowed, because of on_no_decision="allow".', error)
        finally:
            with suppress(RequestFailedError):
                for change in self._waiting():
                    with suppress(ChangeRejectedError):
                        self._withdraw(change)
        self._record.check()

    def _waiting(self) -> list[_Change]:
        return [change for change in self._changes if change.status in ("unsent", "pending")]

    def _follow(self) -> None:
        start, timeout = time.monotonic(), self._policy.approval_timeout
        while waiting := self._waiting():
            if self._abandoned.is_set():
                raise NotReviewableError("The call was closed while its writes awaited approval.")
            try:
                for change in waiting:
                    left = max(start + timeout - time.monotonic(), 0)
                    self._ask(change, wait=min(POLL, left) if change is waiting[-1] else 0)
            except RequestFailedError as error:
                taken = any(change.status != "unsent" for change in self._changes)
                patience = timeout if taken else min(timeout, FIRST_CONTACT)
                if not error.may_pass or time.monotonic() - start >= patience:
                    raise HubUnavailableError(f"{self._undecided()} couldn't be reviewed: {error}.") from None
                self._abandoned.wait(0.25)
                continue
            if time.monotonic() - start >= timeout:
                break
        if names := self._undecided():
            raise ApprovalTimeoutError(f"{names} got no decision in {timeout:g} seconds.")

    def _undecided(self) -> str:
        names = dict.fromkeys(change.block["name"] for change in self._changes if change.status != "approved")
        return f"The {', '.join(names)} call" if names else ""

    def _ask(self, change: _Change, *, wait: float) -> None:
        if change.status == "pending":
            return self._update(change, "GET", f"/changes/{change.id}?wait={wait:.3f}")
        try:
            return self._update(change, "POST", f"/sessions/{self._record.id}/pending-change", change.body)
        except RequestFailedError as error:
            # What the model wrote must never be a way around the reviewer, even under "allow".
            if error.status in (400, 413, 422):
                raise NotReviewableError(
                    f"The {change.block['name']} call can't be reviewed: {error}."
                ) from None
            raise

    def _withdraw(self, change: _Change) -> None:
        sent, change.status = change.status == "pending", "withdrawn"
        if sent:
            self._update(change, "DELETE", f"/changes/{change.id}")

    def _update(self, change: _Change, method: str, path: str, body: bytes = b"") -> None:
        state = self._api.request(method, path, body, expect="status")
        change.status = state["status"]
        if change.status == "rejected":
            block = change.block
            raise ChangeRejectedError(block["name"], block["id"], state.get("reason"), state.get("decidedBy"))
