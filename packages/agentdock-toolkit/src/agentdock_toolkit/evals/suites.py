"""Cases, and running them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from secrets import token_hex
from typing import Any, TypeAlias, get_args

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from agentdock import AgentDock, AgentDockError, ApprovalDecision, InvalidArgumentError, RunResult, Usage
from agentdock_contracts import Prompt, ResultStatus, clean_text
from agentdock_models import Model

from ..advanced.durations import DurationLike, format_duration, positive_duration
from ..agent import Agent
from ..documents import printable
from .checks import Check, Trial, text_argument
from .reports import CaseReport, CheckReport, Report

logger = logging.getLogger("agentdock.toolkit")

Subject: TypeAlias = AgentDock | Agent | Callable[[], AgentDock | Agent]
"""An agent that the cases share, or a function that makes one for each."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """A prompt, run in a new conversation, and what is expected of the run."""

    name: str
    prompt: Prompt
    expect: Sequence[Check]
    status: ResultStatus = "completed"
    """How the run must end. With any other end the case fails, and its checks aren't run."""
    approve: Sequence[str] = ()
    """The tools whose calls are approved. Any other request leaves the run waiting."""
    context: Any = None
    timeout: DurationLike | None = None
    """Replaces the suite's."""

    def __post_init__(self) -> None:
        text_argument("A case's name", self.name)
        if not _is_list_of(Check, self.expect) or not self.expect:
            raise InvalidArgumentError(
                f'Case {self.name!r} needs a list of checks, such as [contains("Paris")].'
            )
        if not self.prompt or (isinstance(self.prompt, str) and self.prompt.isspace()):
            raise InvalidArgumentError(f"Case {self.name!r} needs a prompt.")
        if not _is_list_of(str, self.approve):
            raise InvalidArgumentError(f"approve of case {self.name!r} must be a list of tools' names.")
        if self.status not in get_args(ResultStatus):
            raise InvalidArgumentError(f"status must be one of {', '.join(get_args(ResultStatus))}.")
        if self.timeout is not None:
            positive_duration("timeout", self.timeout)


@dataclass(frozen=True, kw_only=True)
class Suite:
    """Cases, and how to run them."""

    name: str
    cases: Sequence[Case]
    concurrency: int = 4
    timeout: DurationLike = "2m"
    """For a case's run, and again for each of its checks."""
    judge: Model | None = None
    """The model for `judged` checks that have none of their own."""

    def __post_init__(self) -> None:
        text_argument("A suite's name", self.name)
        if not _is_list_of(Case, self.cases) or not self.cases:
            raise InvalidArgumentError(f"Suite {self.name!r} needs a list of one or more cases.")
        [(name, count)] = Counter(case.name for case in self.cases).most_common(1)
        if count > 1:
            raise InvalidArgumentError(f"Suite {self.name!r} has {count} cases named {name!r}.")
        if type(self.concurrency) is not int or self.concurrency < 1:
            raise InvalidArgumentError(
                f"concurrency must be a whole number from 1, not {self.concurrency!r}."
            )
        if not isinstance(self.judge, Model | None):
            raise InvalidArgumentError("judge must be a Model.")
        positive_duration("timeout", self.timeout)

    @property
    def needs_judge(self) -> bool:
        """Whether it can't run until it is given a `judge`."""
        return self.judge is None and any(check.needs_judge for case in self.cases for check in case.expect)

    async def run(self, agent: Subject, *, only: str | None = None, progress: bool = False) -> Report:
        """Run every case, or `only` the one with that name. `progress` shows a bar on a terminal's stderr."""
        cases = [case for case in self.cases if only in (None, case.name)]
        if not cases:
            raise InvalidArgumentError(f"Suite {self.name!r} has no case {only!r}.")
        async with _opened(agent) as sample:
            self._refuse_mistakes(_dock_of(sample))
        began, slots = time.monotonic(), asyncio.Semaphore(self.concurrency)
        with _progress_bar(shown=progress) as bar:
            row = bar.add_task(printable(self.name), total=len(cases))

            async def run(case: Case) -> CaseReport:
                async with slots, _opened(agent) as opened:
                    report = await _Attempt(opened, case, self).report()
                bar.advance(row)
                return report

            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(run(case)) for case in cases]
        return Report(
            name=self.name, seconds=time.monotonic() - began, cases=[task.result() for task in tasks]
        )

    def _refuse_mistakes(self, dock: AgentDock) -> None:
        if self.needs_judge:
            raise InvalidArgumentError(
                f"Suite {self.name!r} has a judged check. Give it or the suite a model."
            )
        for case in self.cases:
            for name in [name for check in case.expect for name in check.tools]:
                if dock.get_tool(name) is None:
                    raise InvalidArgumentError(
                        f"Case {case.name!r} names {name!r}, but the agent has no such tool."
                    )


class _Attempt:
    """One run of one case, in a conversation that is deleted afterwards."""

    def __init__(self, agent: AgentDock | Agent, case: Case, suite: Suite) -> None:
        self._agent, self._dock, self._case, self._judge = agent, _dock_of(agent), case, suite.judge
        self._seconds = positive_duration("timeout", case.timeout or suite.timeout).total_seconds()
        self._id = f"eval_{token_hex(12)}"
        # Not even a case that is running, or was killed, may be the agent's last conversation.
        self._namespace = "evals" if isinstance(agent, Agent) else None

    async def report(self) -> CaseReport:
        began = time.monotonic()
        try:
            result, error = await self._outcome()
        except AgentDockError as refusal:
            return CaseReport(name=self._case.name, seconds=time.monotonic() - began, error=str(refusal))
        seconds = time.monotonic() - began
        trial = Trial(result=result, judge=self._judge, judge_usage=Usage())
        return CaseReport(
            name=self._case.name,
            seconds=seconds,
            error=error,
            checks=[] if error else [await self._verdict(check, trial) for check in self._case.expect],
            status=result.status,
            text=result.text,
            tool_calls=[call.name for call in result.tool_calls],
            steps=result.steps_completed,
            usage=result.usage,
            judge_usage=trial.judge_usage,
            result=result,
        )

    async def _outcome(self) -> tuple[RunResult, str | None]:
        late = asyncio.Event()
        timer = asyncio.get_running_loop().call_later(self._seconds, late.set)
        try:
            result = await self._run(late)
        finally:
            timer.cancel()
            await self._dock.stop(self._id, session_namespace=self._namespace)
            await self._dock.delete_session(self._id, session_namespace=self._namespace)
        if late.is_set():
            return result, f"The run was stopped after {format_duration(self._seconds)}, its timeout."
        return result, _wrong_end(result, self._case.status)

    async def _run(self, abort: asyncio.Event) -> RunResult:
        case, agent = self._case, self._agent
        options: dict[str, Any] = {"session_id": self._id, "abort_signal": abort}
        first: dict[str, Any] = {"run_id": self._id}
        if isinstance(agent, Agent):
            await (conversation := agent.conversation(self._id)).init()
            options["session_namespace"] = self._namespace
            first["system_prompt"] = conversation.get_system_prompt()
        result = await self._dock.run(case.prompt, case.context, **first, **options)
        while (requests := result.approval_requests) and all(
            r.tool_call.name in case.approve for r in requests
        ):
            decisions = [ApprovalDecision(approval_id=each.approval_id, approved=True) for each in requests]
            result = await self._dock.resume(self._id, decisions, case.context, **options)
        return result

    async def _verdict(self, check: Check, trial: Trial) -> CheckReport:
        try:
            async with asyncio.timeout(self._seconds) as limit:
                verdict: object = await check.test(trial)
        except (Exception, SystemExit) as error:
            logger.debug("The check %r raised.", check.name, exc_info=error)
            verdict = f"The check raised {type(error).__name__}. {error}".strip()
            if limit.expired():
                verdict = f"The check took more than {format_duration(self._seconds)}, the timeout."
        if not isinstance(verdict, bool | str):
            verdict = f"The check returned {verdict!r:.80}. To pass, it must return True."
        reason = clean_text(verdict) if isinstance(verdict, str) else None
        return CheckReport(name=check.name, passed=verdict is True, reason=reason)


def _wrong_end(result: RunResult, expected: ResultStatus) -> str | None:
    if result.status == expected:
        cut = expected == "completed" and result.finish_reason in ("length", "content_filter")
        return f"The answer was cut off ({result.finish_reason})." if cut else None
    if result.approval_requests:
        names = ", ".join(dict.fromkeys(request.tool_call.name for request in result.approval_requests))
        return f"The run waits for approval of {names}. To allow a tool, list it in the case's approve."
    if result.error_code:
        return f"The run failed with {result.error_code}. {result.error}"
    return f"The run's status is {result.status}, not {expected}."


@asynccontextmanager
async def _opened(subject: Subject) -> AsyncIterator[AgentDock | Agent]:
    """The agent, which is closed afterwards if it was made here."""
    agent = subject() if callable(subject) else subject
    if not isinstance(agent, AgentDock | Agent):
        raise InvalidArgumentError(
            "A suite runs on an AgentDock, an agent from create_agent, or a function that makes either."
        )
    try:
        yield agent
    finally:
        if agent is not subject:
            await agent.close(0)


def _dock_of(agent: AgentDock | Agent) -> AgentDock:
    return agent.dock if isinstance(agent, Agent) else agent


def _is_list_of(kind: type, values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def _progress_bar(*, shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    return Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (shown and console.is_terminal),
    )
