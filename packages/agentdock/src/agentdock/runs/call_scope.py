"""What a running tool can do through its `ToolContext`: report, keep values, take steps, wait and ask.

A tool is entered again from its first line after each wait, so each step and wait has a name under which
its outcome is noted in the journal.
"""

import asyncio
import json
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import Any

from agentdock_checkpoint.coordination import call
from agentdock_contracts import (
    ApprovalRequest,
    InvalidValueError,
    Json,
    RecordedDecision,
    ToolCall,
    clean_text,
)

from ..journal.entries import Noted, Wait
from ..journal.run_state import CallState
from ..output import OutputType
from ..sessions.kept import keep
from ..sessions.lines import signal_key
from ..sessions.signals import read_signal
from ..tools.context import CallError, Suspension, ToolError, WaitTimeoutError, output_of
from ..values import as_text, normalize
from .run import Run

_MAX_PROGRESS_CHARS = 100_000
_MAX_NOTES = 1000
_MAX_STEP_BYTES = 1024 * 1024
WAIT = "agentdock:wait"
"""The name of the call in the request by which a child agent passes a wait up to its parent."""


class Background(BaseException):
    """Carries a wait past the tool's own `except Exception`."""

    def __init__(self, wait: Wait) -> None:
        self.wait = wait


class CallScope:
    """One entry of a tool."""

    def __init__(self, run: Run, state: CallState) -> None:
        self.run = run
        self._state = state
        self._call_id = state.call.tool_call_id
        self._counts: Counter[str] = Counter()
        self._steps: dict[str, asyncio.Lock] = {}
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def progress(self, text: str) -> None:
        if threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.progress, text)
        elif self._is_open():
            self.run.writer.progress(self._call_id, clean_text(text[:_MAX_PROGRESS_CHARS]))

    async def keep(self, name: str, change: Callable[[Json], Json]) -> Json:
        return await keep(self.run.storage.store, self.run.writer.lease, name, change)

    async def step(self, name: str, function: Callable[[], Any]) -> Json:
        async with self._steps.setdefault(name, asyncio.Lock()):
            if (note := self._state.notes.get(f"step:{name}")) is None:
                return await self._take_step(name, function)
        if note.outcome == "done":
            return normalize(note.value)
        if note.outcome == "failed":
            raise ToolError(note.value)
        raise ToolError(f"The step {name!r} began earlier, and its outcome is unknown.", outcome_unknown=True)

    async def wait(self, signal: str | None, until: Callable[[float], float | None]) -> Json:
        """The signal's payload. `until` gives the deadline from the database's time."""
        name = self._name(f"wait:{signal}" if signal else "sleep")
        note = await self.outcome_of(Wait(name=name, signal=signal, until=until(self.run.writer.now())))
        if note.outcome == "timed_out" and signal:
            raise WaitTimeoutError(f"The signal {signal!r} didn't come in time.")
        return normalize(note.value)

    async def outcome_of(self, wait: Wait) -> Noted:
        """How the wait ended. If it hasn't, this ends the tool's entry."""
        run = self.run
        if note := self._state.notes.get(wait.name):
            return note
        if passed_up := self._decision(self._id("wait", wait.name)):
            return self._note(wait.name, *passed_up.output)
        if (top := [run, *run.ancestors][-1]).agent.name is None:
            raise ToolError("A call can wait in the background only if its agent has a name.")
        if wait.signal:
            sent = await read_signal(run.storage.store, signal_key(top.address.namespace, wait.signal))
            if sent is not None:
                return self._note(wait.name, "done", json.loads(sent))
        if wait.until is not None and wait.until <= run.writer.now():
            return self._note(wait.name, "timed_out")
        self._check_room()
        if not run.parent:
            raise Background(wait)
        asked = ToolCall(
            tool_call_id=self._call_id, name=WAIT, input={"signal": wait.signal, "until": wait.until}
        )
        raise Suspension([ApprovalRequest(approval_id=self._id("wait", wait.name), tool_call=asked)])

    def ask(self, prompt: str, kind: object) -> Any:
        answer, name, warning = self.run.agent.outputs.of(kind), self._name(f"ask:{prompt}"), None
        # An answer that fits the schema may still fail one of the type's own validators.
        while decision := self._decision(approval_id := self._id("ask", name)):
            try:
                return answer.typed(output_of(decision, "The question"))
            except InvalidValueError as error:
                name, warning = f"{name}+", f"That answer is invalid. {error}"
        raise Suspension([self._question(approval_id, prompt, answer, warning)])

    def _question(
        self, approval_id: str, prompt: str, answer: OutputType, warning: str | None
    ) -> ApprovalRequest:
        return ApprovalRequest(
            kind="question",
            approval_id=approval_id,
            tool_call=self._state.call,
            prompt=prompt,
            output_schema=answer.schema,
            warning=warning,
        )

    async def _take_step(self, name: str, function: Callable[[], Any]) -> Json:
        key, writer = f"step:{name}", self.run.writer
        self._check_room()
        self._note(key, "started")
        if key not in self._state.notes:
            raise ToolError("The call has ended, so it can take no more steps.")
        await writer.commit()
        try:
            value = normalize(await call(function))
        except ToolError as error:
            if not error.outcome_unknown:
                self._note(key, "failed", clean_text(str(error)))
            raise
        except InvalidValueError as error:
            raise CallError(
                "tool_output_invalid", f"The result of step {name!r} can't be used: {error}."
            ) from None
        if len(as_text(value)) > _MAX_STEP_BYTES:
            raise CallError("tool_output_invalid", f"A step's result has at most {_MAX_STEP_BYTES:,} bytes.")
        self._note(key, "done", value)
        writer.flush()
        return normalize(value)

    def _note(self, name: str, outcome: Any, value: Json = None) -> Noted:
        note = Noted(call_id=self._call_id, name=name, outcome=outcome, value=value)
        if self._is_open() and not self.run.writer.sealed:
            self.run.writer.add(note)
        return note

    def _check_room(self) -> None:
        if len(self._state.notes) >= _MAX_NOTES:
            raise ToolError(f"A call has at most {_MAX_NOTES:,} steps and waits.")

    def _is_open(self) -> bool:
        return self._state.running and self._state.answer is None

    def _name(self, what: str) -> str:
        self._counts[what] += 1
        return f"{clean_text(what)}#{self._counts[what]}"

    def _id(self, prefix: str, name: str) -> str:
        """The same in every process that enters the call."""
        return f"{prefix}_{sha256(f'{self._state.message_id} {name}'.encode()).hexdigest()[:24]}"

    def _decision(self, approval_id: str) -> RecordedDecision | None:
        return next((each for each in self._state.all_decisions if each.approval_id == approval_id), None)
