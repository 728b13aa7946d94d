"""Docstrings and postponed annotations, as real code has them."""

from __future__ import annotations

from datetime import date
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel

import agentdock
from agentdock import InvalidArgumentError, tool
from support.agents import call

if TYPE_CHECKING:
    from sqlite3 import Connection, Row

    from agentdock import ToolContext


def returns_a_hidden_type(day: date) -> Row:
    return day.year


def has_a_hidden_context(day: date, ctx: ToolContext[Connection] | None = None):
    return ctx.context and day.year


def has_a_hidden_type_in_its_context(day: date, ctx: agentdock.ToolContext[Connection]):
    return ctx.context and day.year


def has_an_annotated_context(day: date, ctx: Annotated[agentdock.ToolContext, "ours"]):
    return ctx.context and day.year


def needs_a_database(db: Connection, day: date):
    return day.year


class Calendar:
    Day = date

    async def __call__(self, day: date) -> Row:
        return day.year

    def year(self, day: Day) -> Row:
        return day.year

    @classmethod
    def of_the_class(cls, day: Day) -> Row:
        return day.year


@pytest.mark.parametrize(
    "function",
    [
        returns_a_hidden_type,
        lru_cache(returns_a_hidden_type),
        has_a_hidden_context,
        has_a_hidden_type_in_its_context,
        has_an_annotated_context,
        partial(needs_a_database, None),
        Calendar(),
        Calendar().year,
        Calendar.of_the_class,
    ],
)
async def test_only_the_types_that_the_model_fills_in_must_exist(dock, function):
    made = tool(function, name="year")
    agent = dock([call("year", {"day": "2027-03-01"}), "Done."], made)

    result = await agent.run("Go.", "context", session_id="s")

    assert list(made.schema.parameters["properties"]) == ["day"]
    assert [each.output for each in result.tool_results] == [2027]


def test_a_parameter_whose_type_is_missing_is_named():
    class Local(BaseModel): ...

    def local(value: Local): ...

    for function, complaint in [(needs_a_database, "'db'.*'Connection'"), (local, "'value'.*module level")]:
        with pytest.raises(InvalidArgumentError, match=complaint):
            tool(function)


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    order: On the\n        receipt.\n\n",
        "Args:\n    order (str): On the receipt.\n",
        "Keyword Args:\n    order: On the receipt.\n\nReturns:\n    One.\n\nRaises:\n    KeyError: No.\n\n",
        "Parameters\n----------\nother : int\n    Gone.\n\norder : str\n    On the receipt.\n\n",
        "Parameters\n----------\norder\n    On the receipt.\n\nReturns\n-------\nint\n    A number.\n\n",
        ":param order: On the\n    receipt.\n:type order: str\n:returns: A number.\n\n",
    ],
)
def test_prose_after_the_parameters_is_kept(section):
    def refund(order: str): ...

    after = "Never refund twice.\n\nNote:\n    Gift cards can't be refunded."
    refund.__doc__ = f"Refund an order.\n\n{section}{after}"
    made = tool(refund)

    assert made.description == f"Refund an order.\n\n{after}"
    assert made.schema.parameters["properties"]["order"]["description"].split() == ["On", "the", "receipt."]
