"""A session whose lease this process holds."""

from dataclasses import dataclass

from ..journal.session_state import SessionState
from .catalog import Address, Head
from .leases import Hold


@dataclass(kw_only=True)
class HeldSession:
    """Until a writer takes it over, leaving `Runtime.holding` gives the lease back."""

    address: Address
    hold: Hold
    head: Head | None
    """`None` until the session has a journal."""
    state: SessionState
    written: bool = False
    """A writer has changed `state`, which may now be ahead of the journal."""
    kept: bool = False
    """A writer has become responsible for the lease."""
