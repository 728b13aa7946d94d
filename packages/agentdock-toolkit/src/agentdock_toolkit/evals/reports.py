"""What a suite found, as data, as JSON and on a console."""

from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict, Field, computed_field
from pydantic.alias_generators import to_camel
from pydantic.json_schema import SkipJsonSchema
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from agentdock_contracts import ResultStatus, RunResult, Usage

from ..documents import printable

_MAX_LINE = 400


class _Data(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True
    )


class CheckReport(_Data):
    """One check's verdict."""

    name: str
    passed: bool
    reason: str | None = None


class CaseReport(_Data):
    """One case. `error` says why its checks weren't run."""

    name: str
    seconds: float
    error: str | None = None
    checks: list[CheckReport] = Field(default_factory=list)
    status: ResultStatus | None = None
    text: str = ""
    tool_calls: list[str] = Field(default_factory=list)
    steps: int = 0
    usage: Usage = Usage()
    judge_usage: Usage = Usage()
    result: SkipJsonSchema[RunResult | None] = Field(default=None, exclude=True, repr=False)
    """The whole result, which the JSON report leaves out."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.error is None and bool(self.checks) and all(check.passed for check in self.checks)

    def problems(self) -> Iterator[str]:
        """A line for each thing that is wrong, fit for a terminal."""
        failed = [check for check in self.checks if not check.passed]
        lines = [f"Expected: {check.name}. {check.reason or ''}".strip() for check in failed]
        for line in [self.error] if self.error else [*lines, f"Answer: {self.text}"] if lines else []:
            yield printable(line[:_MAX_LINE]) + ("…" if len(line) > _MAX_LINE else "")


class Report(_Data):
    """A suite's cases, in their order. `model_dump_json()` is the JSON report."""

    name: str
    seconds: float
    cases: list[CaseReport]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return bool(self.cases) and all(case.passed for case in self.cases)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def usage(self) -> Usage:
        """Of the runs and the judges together."""
        return sum((case.usage + case.judge_usage for case in self.cases), Usage())

    def __bool__(self) -> bool:
        return self.passed

    def assert_passed(self) -> None:
        """Raise an `AssertionError` that lists what is wrong, unless every case passed."""
        __tracebackhide__ = True
        if not self.passed:
            lines = [f"{printable(case.name)}: {line}" for case in self.cases for line in case.problems()]
            raise AssertionError("\n".join([self._summary(), *lines]))

    def print(self, console: Console | None = None) -> None:
        """Write a line for each case, with what is wrong under it."""
        console = console or Console()
        for case in self.cases:
            mark = ("PASS", "green") if case.passed else ("FAIL", "bold red")
            facts = f"  {case.seconds:.1f} s · {describe_usage(case.usage)}"
            console.print(Text.assemble(mark, " ", printable(case.name), (facts, "dim")))
            for line in case.problems():
                console.print(Padding(Text(line), (0, 0, 0, 5), expand=False))
        console.print()
        console.print(Text(self._summary(), "bold green" if self.passed else "bold red"))

    def _summary(self) -> str:
        count = f"{sum(case.passed for case in self.cases)} of {len(self.cases)} passed"
        return f"{printable(self.name)}: {count} · {self.seconds:.1f} s · {describe_usage(self.usage)}"


def describe_usage(usage: Usage) -> str:
    """Tokens and cost in a few words. What is unknown isn't shown as zero."""
    if usage.total_tokens is None:
        return "tokens unknown" if usage.requests else "no tokens"
    more = "+" if usage.unreported_requests else ""
    tokens = f"{usage.input_tokens or 0:,}{more} tokens in, {usage.output_tokens or 0:,}{more} out"
    if usage.cost is None:
        return tokens
    return f"{tokens} · ${usage.cost:,.{6 if 0 < usage.cost < 0.001 else 4}f}{more}"
