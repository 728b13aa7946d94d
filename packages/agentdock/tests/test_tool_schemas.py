"""Whatever fits the schema that a model is shown is accepted."""

import enum
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    WrapValidator,
    create_model,
    model_validator,
)
from typing_extensions import TypedDict

from agentdock import ApprovalDecision, ToolContext, define_tool, tool
from agentdock_contracts import InvalidValueError
from support.agents import call, codes


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclass
class Stay:
    start: date
    nights: int = 1


class Line(TypedDict):
    price: Decimal


class Tidied(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def tidy(cls, data):
        return data


class Aliased(BaseModel):
    start: date = Field(alias="from")
    count: int = Field(validation_alias=AliasChoices("n", "number"))
    first: int = Field(validation_alias=AliasPath("names", 0))


class Booking(Tidied):
    day: date
    price: Decimal
    seat: tuple[int, str]
    guests: int = 1


PLAIN = [str, int, float, bool, date, datetime, time, timedelta, Decimal, UUID, Path, bytes, Size, Level]
COMPOSED = [
    StrictInt,
    Literal[1, 2],
    Literal["a", "b"],
    Stay,
    Line,
    Aliased,
    Booking,
    set[int],
    frozenset[date],
]
WRAPPERS = [
    lambda kind: list[kind],
    lambda kind: tuple[kind, int],
    lambda kind: tuple[kind, ...],
    lambda kind: dict[str, kind],
    lambda kind: dict[int, kind],
    lambda kind: kind | None,
    lambda kind: kind | int,
    lambda kind: Annotated[kind, BeforeValidator(lambda value: value)],
    lambda kind: Annotated[kind, WrapValidator(lambda value, handler: handler(value))],
    lambda kind: create_model("Inner", __base__=Tidied, inner=(kind, ...)),
]
TYPES = st.recursive(
    st.sampled_from(PLAIN + COMPOSED),
    lambda kinds: st.builds(lambda wrap, kind: wrap(kind), st.sampled_from(WRAPPERS), kinds),
)
FORMATS = {
    "date": st.dates().map(date.isoformat),
    "date-time": st.datetimes().map(lambda moment: f"{moment.isoformat()}Z"),
    "time": st.times().map(time.isoformat),
    "duration": st.integers(0, 10_000).map("PT{}S".format),
    "uuid": st.uuids().map(str),
}
WHOLE = st.integers(-(10**9), 10**9)


def fitting(schema, root):
    """Values drawn from the schema alone, with no knowledge of the type behind it."""
    if "$ref" in schema:
        return fitting(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "enum" in schema:
        return st.sampled_from([*schema["enum"], *[float(each) for each in schema["enum"] if each == 1]])
    if "anyOf" in schema:
        # Text beside a number is how a Decimal is shown, and not every pydantic gives it a pattern.
        decimal = {"type": "number"} in schema["anyOf"]
        digits = st.decimals(-1000, 1000, places=2).map(str)
        return st.one_of(
            digits if decimal and each.get("type") == "string" else fitting(each, root)
            for each in schema["anyOf"]
        )
    if schema["type"] == "object":
        return objects(schema, root)
    if "prefixItems" in schema:
        return st.tuples(*[fitting(each, root) for each in schema["prefixItems"]]).map(list)
    if schema["type"] == "array":
        return st.lists(fitting(schema["items"], root), max_size=2, unique=schema.get("uniqueItems", False))
    return {
        "string": FORMATS.get(schema.get("format"), st.text(max_size=5)),
        "integer": WHOLE | WHOLE.map(float),
        "number": WHOLE | st.floats(allow_nan=False, allow_infinity=False),
        "boolean": st.booleans(),
        "null": st.none(),
    }[schema["type"]]


def objects(schema, root):
    if "properties" not in schema:
        keys = WHOLE.map(str) if "propertyNames" in schema else st.text(max_size=3)
        return st.dictionaries(keys, fitting(schema["additionalProperties"], root), max_size=2)
    fields = {name: fitting(each, root) for name, each in schema["properties"].items()}
    required = {name: fields.pop(name) for name in schema.get("required", ())}
    unnamed = {"invented": st.none()} if schema.get("additionalProperties", True) else {}
    return st.fixed_dictionaries(required, optional=fields | unnamed)


def made_three_ways(kind):
    def typed(value): ...

    typed.__annotations__ = {"value": kind}
    model = create_model("Input", __base__=Tidied, value=(kind, ...))
    by_model = define_tool(name="t", description="", input=model, run=lambda input, ctx: None)
    by_schema = define_tool(name="t", description="", input=by_model.schema.parameters, run=by_model.function)
    return tool(typed), by_model, by_schema


@settings(derandomize=True, max_examples=120, deadline=None, suppress_health_check=list(HealthCheck))
@given(TYPES, st.data())
def test_whatever_fits_a_tools_schema_is_accepted(kind, data):
    for made in made_three_ways(kind):
        schema = made.schema.parameters
        value = data.draw(fitting(schema, schema))
        Draft202012Validator(schema).validate(value)
        made.shape.parse(value)


BOOKING = {"day": "2027-03-01", "price": "19.99", "seat": [4, "A"], "guests": 5000.0}
BOOKED = Booking(day=date(2027, 3, 1), price=Decimal("19.99"), seat=(4, "A"), guests=5000)


async def test_arguments_edits_answers_and_outputs_are_all_read_by_their_schema(dock):
    got = []

    @tool(requires_approval=True)
    async def book(booking: Booking, ctx: ToolContext) -> None:
        got.extend([booking, await ctx.ask("And the way back?", answer=Booking)])

    final = BOOKED.model_dump_json().replace("5000", "5000.0")
    agent = dock([call("book", {"booking": {**BOOKING, "guests": 2.0}}), final], book)
    result = await agent.run("Book.", session_id="s", output_type=Booking)
    for reply in [{"input": {"booking": BOOKING}}, {"output": BOOKING}]:
        (request,) = result.approval_requests
        decision = ApprovalDecision(approval_id=request.approval_id, approved=True, **reply)
        result = await agent.resume(result.run_id, [decision], session_id="s")

    assert (codes(result), got, result.output) == ([], [BOOKED, BOOKED], BOOKED)
    assert type(got[0].guests) is int


@pytest.mark.parametrize(
    "wrong",
    [{"guests": "3"}, {"guests": True}, {"guests": 2.5}, {"day": 0}, {"day": "soon"}, {"invented": 1}],
)
def test_what_does_not_fit_is_still_refused_and_only_it_is_named(wrong):
    made = define_tool(name="book", description="", input=Booking, run=lambda input, ctx: None)

    with pytest.raises(InvalidValueError, match=next(iter(wrong))) as refusal:
        made.shape.parse(BOOKING | wrong)

    assert "seat" not in str(refusal.value)


@pytest.mark.parametrize(("kind", "sent", "read"), [(bool | int, 1.0, 1), (int, 1e23, 10**23)])
def test_a_whole_number_is_the_number_that_was_written(kind, sent, read):
    value = made_three_ways(kind)[1].shape.parse({"value": sent}).value
    assert (value, type(value)) == (read, int)


def test_text_does_not_become_a_number_beside_a_date():
    with pytest.raises(InvalidValueError):
        made_three_ways(int | date)[1].shape.parse({"value": "12"})


def test_cents_are_multiples_of_a_cent():
    schema = {"type": "object", "properties": {"amount": {"type": "number", "multipleOf": 0.01}}}
    shape = define_tool(name="pay", description="", input=schema, run=lambda input, ctx: None).shape

    assert shape.parse({"amount": 19.99}) == {"amount": 19.99}
    with pytest.raises(InvalidValueError, match="multiple"):
        shape.parse({"amount": 19.995})


@pytest.mark.parametrize(
    "answer",
    [
        '<think>Perhaps {"note": "no"}.</think>\n{"note": "</think>"}',
        'The tag was in my prompt.</think>{"note": "</think>"}',
        '<thinking>Hm.</thinking>\n\n```json\n{"note": "</think>"}\n```',
        '{"note": "</think>"}',
    ],
)
async def test_thinking_aloud_before_a_typed_answer_is_passed_over(dock, answer):
    result = await dock([answer]).run("Go.", session_id="s", output_type=dict[str, str])
    assert result.output == {"note": "</think>"}
