"""Impatient users: they retry, click twice, press stop, and sometimes walk away from a run."""

import asyncio
from collections import defaultdict

from agentdock import AgentDockError, RunResult
from faults.replicas import DiedError

from .cluster import LEASE

PLANS = [
    "lookup+notify refund+wipe",
    "lookup+notify+refund",
    "refund notify",
    "notify delegate lookup refund",
]
TURNS_PER_SESSION = 5
_UNSTORED = ("run_lease_lost", "storage_unavailable")
_EXPECTED = (*_UNSTORED, "session_busy", "invalid_resume")


class Clients:
    """Keeps every answer that a replica gave, however late, for the audit."""

    def __init__(self, cluster, ledger, counts):
        self.acknowledged = []
        self.stopped = []
        self.unstarted = set()
        """Runs that were stopped before they began. Nothing is stored of them, so a retry starts them."""
        self.errors = []
        """What a replica should never have answered."""
        self.resumes = defaultdict(list)
        """By approval id, the calls that were sent with it."""
        self.calls = []
        self._cluster, self._ledger, self._counts = cluster, ledger, counts

    async def take_turn(self, session_id, run_id, rng):
        """Returns when the run has ended, or the user has left it."""
        prompt, leaves = f"{run_id} {rng.choice(PLANS)}", rng.random() < 0.3
        stop_at, clicks = rng.choice([0, 1]) if rng.random() < 0.1 else None, rng.choice([1, 2])
        options = {"session_id": session_id, "run_id": run_id, "on_pending_approval": "supersede"}
        result, attempt, errors = None, 0, len(self.errors)
        while result is None or result.status == "waiting_for_approval":
            if result is None:
                calls = [self._send("run", prompt, on_busy="wait", **options)]
            else:
                calls = self._approve(result, clicks)
            if attempt == stop_at:
                await asyncio.sleep(rng.uniform(0, 0.1))
                self._send("stop", run_id)
            result, attempt = await self._first_result(calls), attempt + 1
            if result is None:
                if leaves or len(self.errors) > errors:
                    self._counts["runs walked away from"] += 1
                    return
                self._counts["retries"] += 1
                await asyncio.sleep(0.05)

    def _approve(self, waiting, clicks):
        decisions = self._ledger.review(waiting)
        calls = [
            self._send("resume", waiting.run_id, decisions, session_id=waiting.session_id)
            for _ in range(clicks)
        ]
        self.resumes[decisions[0].approval_id] += calls
        self._counts["double clicks"] += clicks - 1
        return calls

    def _send(self, method, subject, *args, **options):
        call = getattr(self._cluster.pick(), method)(subject, *args, **options)
        call.add_done_callback(lambda _: self._record(call, subject))
        self.calls.append(call)
        return call

    def _record(self, call, subject):
        error = call.exception()
        if result := _stored_result(call):
            self.acknowledged.append(result)
        elif error is None and isinstance(call.result(), RunResult) and not call.result().messages:
            self.unstarted.add(call.result().run_id)
        elif error is None and call.result() is True:
            self.stopped.append(subject)
        elif isinstance(error, AgentDockError) and error.code in _EXPECTED:
            self._counts["refusals"] += 1
        elif error and not isinstance(error, DiedError):
            self.errors.append(f"{subject}: {error!r}")

    async def _first_result(self, calls):
        """Like a gateway that times out, this leaves a slow call running."""
        while calls:
            done, calls = await asyncio.wait(calls, timeout=LEASE, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                break
            for call in done:
                if result := _stored_result(call):
                    return result
        return None


def _stored_result(call):
    """A result that claims to be stored. A run that was stopped before it began has no messages."""
    result = None if call.exception() else call.result()
    if isinstance(result, RunResult) and result.messages and result.error_code not in _UNSTORED:
        return result
    return None
