"""A dashboard for agents' sessions, cost and approvals."""

from .access.keys import KeyInfo, Keys
from .access.reviewers import Reviewer, Reviewers
from .attached.sources import Attached
from .errors import HubError
from .hub import Hub

__all__ = ["Attached", "Hub", "HubError", "KeyInfo", "Keys", "Reviewer", "Reviewers"]
