"""What a person decided on a tool call, and, apart from that, whether the call was released to run."""

from datetime import datetime
from typing import Literal, Self

from agentdock_contracts import Contract, RecordedDecision

STOPPED = "The session was stopped."


class Decision(Contract):
    """What a person did. `expired` means that the wait ended before anyone decided."""

    status: Literal["pending", "approved", "rejected", "expired"] = "pending"
    reason: str | None = None
    decided_by: str | None = None
    decided_at: datetime | None = None


class Release(Contract):
    """Whether the agent let the call run, and why."""

    released: bool
    cause: Literal[
        "approved",
        "edited",
        "allowed",
        "rejected",
        "expired",
        "other_call",
        "stopped",
        "abandoned",
        "unreachable",
        "too_large",
        "decided_elsewhere",
    ]
    by: str | None = None
    """Who stopped the session, or decided elsewhere."""


class Outcome(Decision):
    """What has become of a change."""

    release: Release | None = None
    """`None` until the agent has acted."""

    @classmethod
    def of(cls, change: "Outcome") -> Self:
        return cls.model_validate(dict(change))


def stopped(outcome: Outcome, *, by: str, at: datetime) -> Outcome:
    """Stop withholds the call, and counts as its rejection unless somebody has decided it."""
    release = Release(released=False, cause="stopped", by=by)
    # The run may be seen to have ended just before the reviewer who stopped it says so.
    if outcome.status == "pending" or (outcome.status == "expired" and outcome.release == _ABANDONED):
        return Outcome(status="rejected", reason=STOPPED, decided_by=by, decided_at=at, release=release)
    return _with(outcome, release) if outcome.release in (None, _ABANDONED) else outcome


def ended(outcome: Outcome, release: Release, *, at: datetime) -> Outcome:
    """The agent has stopped waiting. The first account of why stands."""
    if outcome.status == "pending":
        return Outcome(status="expired", decided_at=at, release=release)
    return _with(outcome, outcome.release or release)


def abandoned(outcome: Outcome, *, at: datetime) -> Outcome:
    """An attached agent's run has ended without being resumed."""
    return ended(outcome, _REJECTED if outcome.status == "rejected" else _ABANDONED, at=at)


def resumed(outcome: Outcome, used: RecordedDecision) -> Outcome:
    """An attached agent's run has been resumed, here or elsewhere, with the decision `used`."""
    # The hub answers for a change that expired with a rejection in nobody's name.
    if used.outcome == "expired" or (outcome.status == "expired" and not (used.approved or used.decided_by)):
        return ended(outcome, _REJECTED if outcome.status == "rejected" else _EXPIRED, at=used.decided_at)
    status: Literal["approved", "rejected"] = "approved" if used.approved else "rejected"
    edited = used.approved and used.input is not None
    release = Release(released=used.approved, cause="edited" if edited else status)
    if outcome.status in ("pending", "expired"):
        said = {"reason": used.reason, "decided_by": used.decided_by, "decided_at": used.decided_at}
        return Outcome.model_validate({"status": status, "release": release, **said})
    if (outcome.status, outcome.decided_by) != (status, used.decided_by):
        cause: Literal["edited", "decided_elsewhere"] = "edited" if edited else "decided_elsewhere"
        release = Release(released=used.approved, cause=cause, by=used.decided_by)
    return _with(outcome, release)


def _with(outcome: Outcome, release: Release) -> Outcome:
    return outcome.model_copy(update={"release": release})


_ABANDONED = Release(released=False, cause="abandoned")
_EXPIRED = Release(released=False, cause="expired")
_REJECTED = Release(released=False, cause="rejected")
