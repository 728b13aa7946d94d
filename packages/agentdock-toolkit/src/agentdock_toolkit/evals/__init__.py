"""Suites of prompts, with checks on what an agent says and does."""

from .checks import (
    Check,
    calls_tool,
    calls_tools_in_order,
    contains,
    custom,
    equals,
    fails_with,
    matches,
    max_cost,
    max_steps,
    max_tokens,
    never_calls_tool,
    not_contains,
)
from .files import SuiteFile, load_suite
from .judging import judged
from .reports import CaseReport, CheckReport, Report
from .suites import Case, Suite

__all__ = [
    "Case",
    "CaseReport",
    "Check",
    "CheckReport",
    "Report",
    "Suite",
    "SuiteFile",
    "calls_tool",
    "calls_tools_in_order",
    "contains",
    "custom",
    "equals",
    "fails_with",
    "judged",
    "load_suite",
    "matches",
    "max_cost",
    "max_steps",
    "max_tokens",
    "never_calls_tool",
    "not_contains",
]
