"""Suites in YAML, JSON and Python files."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_snake

from agentdock import AgentDock
from agentdock_contracts import InvalidArgumentError, ResultStatus

from ..agent import Agent
from ..documents import DocumentError, parse_json, parse_yaml, read_document, validated
from . import checks
from .checks import Check
from .judging import judged
from .suites import Case, Subject, Suite

_MAKERS: list[Callable[..., Check]] = [
    checks.contains,
    checks.not_contains,
    checks.matches,
    checks.equals,
    checks.calls_tool,
    checks.never_calls_tool,
    checks.calls_tools_in_order,
    checks.max_steps,
    checks.max_tokens,
    checks.max_cost,
    checks.fails_with,
    judged,
]
_CHECKS = {maker.__name__: maker for maker in _MAKERS}


@dataclass(frozen=True, kw_only=True)
class SuiteFile:
    """A suite, and what its file says of the agent."""

    suite: Suite
    instructions: str | None = None
    """Of a YAML or JSON file."""
    agent: Subject | None = None
    """Of a Python file."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Case(_Strict):
    name: str
    prompt: str
    expect: list[dict[str, Any]] | dict[str, Any]
    status: ResultStatus = "completed"
    approve: list[str] = Field(default_factory=list)
    timeout: str | float | None = None


class _Suite(_Strict):
    name: str | None = None
    instructions: str | None = None
    concurrency: int = 1
    """These cases share one workspace, where two at once could spoil each other's results."""
    timeout: str | float | None = None
    cases: list[_Case]


def load_suite(path: str | os.PathLike[str]) -> SuiteFile:
    """Read a `.yaml`, `.yml` or `.json` suite, or run a `.py` file that sets `suite` and perhaps `agent`."""
    file = Path(path)
    if (kind := file.suffix.lower()) not in (".yaml", ".yml", ".json", ".py"):
        raise DocumentError(file, "a suite's name ends in .yaml, .yml, .json or .py.")
    if not file.exists():
        raise DocumentError(file, "there is no such file.")
    if kind == ".py":
        return _from_python(file)
    text = read_document(file).text
    data = parse_json(file, text) if kind == ".json" else parse_yaml(file, text, prose=True)
    given = validated(_Suite, file, data)
    cases = [_case(file, each) for each in given.cases]
    timeout = Suite.timeout if given.timeout is None else given.timeout
    try:
        suite = Suite(
            name=given.name or file.stem, cases=cases, concurrency=given.concurrency, timeout=timeout
        )
    except InvalidArgumentError as error:
        raise DocumentError(file, str(error)) from None
    return SuiteFile(suite=suite, instructions=given.instructions)


def _case(file: Path, given: _Case) -> Case:
    entries = [given.expect] if isinstance(given.expect, dict) else given.expect
    try:
        expect = [_check(name, value) for entry in entries for name, value in entry.items()]
        return Case(**{**dict(given), "expect": expect})
    except InvalidArgumentError as error:
        hint = " Put text in quotes." if str(error).endswith("a valid string.") else ""
        raise DocumentError(file, f"in case {given.name!r}: {error}{hint}") from None


def _check(name: str, value: object) -> Check:
    """A mapping gives the arguments by name, a list in their order, and anything else is the first one."""
    if (make := _CHECKS.get(to_snake(name))) is None:
        raise InvalidArgumentError(f"There is no check {name!r}. There are {', '.join(_CHECKS)}.")
    named = (
        {to_snake(str(key)): _trimmed(each) for key, each in value.items()} if isinstance(value, dict) else {}
    )
    ordered = [] if named else value if isinstance(value, list) else [_trimmed(value)]
    try:
        inspect.signature(make).bind(*ordered, **named)
    except TypeError as error:
        raise InvalidArgumentError(f"{name}: {error}.") from None
    return make(*ordered, **named)


def _trimmed(value: object) -> object:
    """YAML's `|` and `>` end a text with a line break, which would let `not_contains` miss it."""
    return value.removesuffix("\n") or value if isinstance(value, str) else value


def _from_python(file: Path) -> SuiteFile:
    spec = spec_from_file_location("__suite__", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    # As for any script, the modules beside it can be imported.
    sys.path.insert(0, str(file.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == spec.origin
        ]
        place = f"line {lines[-1]}" if lines else "it"
        raise DocumentError(file, f"{place} raised {type(error).__name__}: {error}") from error
    if not isinstance(suite := getattr(module, "suite", None), Suite):
        raise DocumentError(file, "it must set suite = Suite(...).")
    agent = getattr(module, "agent", None)
    if not (isinstance(agent, AgentDock | Agent | None) or callable(agent)):
        raise DocumentError(file, "its agent must be an AgentDock, come from create_agent, or make either.")
    return SuiteFile(suite=suite, agent=agent)
