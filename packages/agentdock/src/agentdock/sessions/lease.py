"""A session whose lease this process holds."""

from contextlib import suppress
from dataclasses import dataclass

from agentdock_checkpoint import CheckpointError, Store
from agentdock_checkpoint.coordination import HeldLease
from agentdock_contracts import RunOrphanedError

from ..journal.session_state import SessionState
from .catalog import SESSIONS, Address, Head

ADMISSION_PATIENCE = 2.0
"""Seconds to wait before reporting a busy session whose holder has begun no run, and may never do so."""
RETRY_INTERVAL = 0.02


@dataclass(kw_only=True)
class SessionLease:
    """Unless a writer has kept it, leaving `SessionStorage.lease` gives the lease back."""

    address: Address
    held: HeldLease
    head: Head | None
    """`None` until the session has a journal."""
    state: SessionState
    written: bool = False
    """A writer has changed `state`, which may now be ahead of the journal."""
    kept: bool = False
    """A writer has become responsible for the lease."""


async def release(store: Store, held: HeldLease) -> None:
    """Give the lease back. A session that never got a journal goes with it."""
    held.forget()
    session = held.document
    # If this fails the lease lapses, and the caller has a better error to raise.
    with suppress(CheckpointError):
        if session.length or not await store.delete(
            SESSIONS, session.key, expected=session.version, lease=held.lease
        ):
            await held.release()


def never_stored() -> RunOrphanedError:
    """A new session exists only under its lease until its first write, so nobody need have taken it."""
    return RunOrphanedError(
        "The lease of a new session lapsed before its first write, because this process was frozen or "
        "couldn't reach its database. Nothing has run.",
        code="run_lease_lost",
    )


def taken_over() -> RunOrphanedError:
    return RunOrphanedError(
        "The run's lease lapsed, and the session was taken over or deleted. This process wrote nothing more.",
        code="run_lease_lost",
    )
