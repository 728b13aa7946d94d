"""One request to the Messages API: what is reported of it, and what is held back. No I/O happens here."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx2
from anthropic import APIRequest

from . import events
from .answers import DELTA_STARTS, Answer, Frames
from .api import Json
from .approvals import Policy, Review
from .costs import unknown_cost
from .errors import NotReviewableError
from .outbox import cannot_report, logger
from .sessions import Record
from .writes import is_write, may_write


class Call:
    """Is fed the response, and gives back what the caller may have so far."""

    def __init__(self, record: Record, policy: Policy, request: APIRequest, secrets: Sequence[str]) -> None:
        self._record = record
        self._policy = policy
        self._secrets = record.secrets = list({*secrets, *events.secrets_in(request.headers)})
        self._body: Any = request.json
        self.accepted = False
        """Whether Anthropic has answered with success, and so charges for the call."""
        self._answer = Answer()
        self._frames = Frames()
        self._held: list[bytes] = []
        self._review: Review | None = None
        self._passing_deltas = self._unreadable = self._finished = self._failed = False
        self._counting = threading.RLock()
        if not request.retries_taken:
            self._report_now(lambda: events.of_request(request.json))

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Reports an error that passes through, after what came before it."""
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise

    def read(self, response: httpx2.Response) -> None:
        """Take a response whose body is all there."""
        if not response.is_success:
            self.fail(f"Anthropic answered {response.status_code}: {response.text}")
        elif response.headers.get("content-type", "").startswith("text/event-stream"):
            self.feed(response.content + b"\n\n")
        else:
            try:
                self._answer.take(response.json())
            except Exception as error:
                self._cannot_read(error)

    def feed(self, chunk: bytes) -> bytes:
        """Take part of a stream. Everything from the start of a write on is held, to keep the order."""
        if self._passing_deltas and chunk.startswith(DELTA_STARTS) and chunk.find(b"\n\n") == len(chunk) - 2:
            self._answer.deltas.append(chunk)
            return chunk
        if not self._finished:
            self._record.before_end.add(self._count)
        answer, gated = self._answer, self._policy.require_approval
        passed: list[bytes] = []
        try:
            for frame in self._frames.feed(chunk):
                known, fault = len(answer.blocks), answer.error
                answer.take_frame(frame)
                holding = gated and (self._held or self._possible_writes(answer.blocks[known:]))
                # An error passes, so that the client raises it as usual.
                (self._held if holding and answer.error is fault else passed).append(frame)
        except Exception as error:
            self._cannot_read(error)
        self._passing_deltas = self._frames.between and not self._held
        if answer.stopped:
            self.finish()
        return b"".join(passed) if gated else chunk

    def review(self) -> Review | None:
        """At the end of the response: what must be approved before `release`."""
        self.finish()
        if not self._policy.require_approval or not self._possible_writes(self._answer.blocks):
            return None
        try:
            blocks, cut = self._answer.content()
        except Exception as error:
            self._cannot_read(error)  # It raises, as approval is on.
        whole = self._answer.stopped and not self._answer.error
        if cut := self._possible_writes(cut if whole else blocks + cut):
            raise NotReviewableError(
                f"The answer was cut off, so its {cut[0]['name']} call is withheld. If it ran out of tokens, "
                "raise max_tokens."
            )
        if writes := [block for block in blocks if is_write(block, self._policy.write_tools)]:
            self._review = Review(self._record, self._policy, writes, self._secrets)
        return self._review

    def release(self) -> bytes:
        return b"".join(self._held)

    def close(self) -> None:
        """The caller has left, or has read everything."""
        self.finish()
        if self._review:
            self._review.abandon()

    def finish(self) -> None:
        """Report the answer as far as it has come."""
        if not self._finished:
            self._finished = True
            answer, writes = self._answer, self._policy.write_tools
            self._record.report(lambda: events.of_blocks(answer.content()[0], writes), self._secrets)
            self._record.before_end.discard(self._count)
            if self.accepted and not answer.has_usage:
                self._report_now(lambda: [unknown_cost(self._body["model"])], essential=True)
        self._count()
        if self._answer.error:
            self._report_error(self._answer.error)

    def fail(self, error: Exception | str) -> None:
        self.finish()
        self._report_error(error)

    def _report_error(self, error: Exception | str) -> None:
        if not self._failed:
            self._failed = True
            self._report_now(lambda: [events.of_error(error)])

    def _possible_writes(self, blocks: Iterable[Json]) -> list[Json]:
        return [block for block in blocks if may_write(block, self._policy.write_tools)]

    def _count(self) -> None:
        """Also called early, from any thread, if the session ends while the stream is open."""
        with self._counting:
            if costs := self._answer.new_costs():
                self._record.report(lambda: costs, self._secrets, essential=True)

    def _report_now(self, make: Callable[[], Iterable[Json]], *, essential: bool = False) -> None:
        """For events that are made from what may yet change."""
        try:
            if made := list(make()):
                self._record.report(made.copy, self._secrets, essential=essential)
        except Exception as error:
            cannot_report(error)

    def _cannot_read(self, error: Exception) -> None:
        problem = f"The response isn't a message that can be read ({type(error).__name__})"
        if self._policy.require_approval:
            raise NotReviewableError(f"{problem}, so it is withheld.") from None
        if not self._unreadable:
            self._unreadable = True
            logger.warning("[AgentDock] %s, so it isn't reported in full.", problem)
