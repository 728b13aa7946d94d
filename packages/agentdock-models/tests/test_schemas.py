"""Valid JSON Schemas that a provider would refuse, or show the model only in part."""

import json
from datetime import date
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from agentdock_models import ToolSchema
from support.provider import WIRES
from support.provider.asking import ask

every_wire = pytest.mark.parametrize("wire", WIRES)
OPEN = {"type": "object", "properties": {}, "additionalProperties": True}
EITHER = [{"required": ["order"]}, {"required": ["email"]}]


async def sent(provider, wire, schema):
    """The description and the parameters that the provider gets for a tool with this schema."""
    provider.queue("Fine")
    before = json.dumps(schema)
    tool = ToolSchema(name="find", description="Find it.", parameters=schema)
    await ask(provider.model(wire=wire), tools=(tool,))
    assert json.dumps(schema) == before
    (tool,) = provider.requests[-1]["tools"]
    tool = tool.get("function", tool)
    return tool["description"], tool.get("parameters", tool.get("input_schema"))


def taking(**properties):
    return {"type": "object", "properties": properties}


@every_wire
async def test_a_pattern_that_openai_cannot_read_moves_into_the_description(provider, wire):
    name = {"type": "string", "description": "A name.", "pattern": r"^\p{L}+$"}
    _, schema = await sent(provider, wire, taking(pattern=name))
    told = {"type": "string", "description": r"A name. It must match ^\p{L}+$"}
    assert schema["properties"] == {"pattern": told}


@every_wire
async def test_an_object_with_no_properties_lists_none_and_stays_open(provider, wire):
    assert await sent(provider, wire, {"type": "object"}) == ("Find it.", OPEN)


@every_wire
async def test_an_array_at_any_depth_has_items(provider, wire):
    def schema(**items):
        array = {"type": "array", **items}
        return taking(a=array, items={"anyOf": [{"type": "array", "items": array}]}, b={"enum": [data]})

    data = {"type": "array"}
    assert (await sent(provider, wire, schema()))[1] == schema(items={})


@every_wire
@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "allOf"])
async def test_alternatives_at_the_root_move_to_the_description(provider, wire, keyword):
    fields = taking(order={"type": "string"}, email={"type": "string"})
    description, parameters = await sent(provider, wire, {**fields, keyword: EITHER})
    assert parameters == fields
    assert json.loads(description.partition("JSON Schema: ")[2]) == {keyword: EITHER}


@pytest.mark.parametrize("wire", ["openai", "responses"])
async def test_an_output_schema_is_made_legal_too(provider, wire):
    provider.queue("{}")
    await ask(provider.model(wire=wire), output_schema={"type": "object", "anyOf": EITHER})
    (body,) = provider.requests
    wanted = body["text"]["format"] if wire == "responses" else body["response_format"]["json_schema"]
    assert wanted["schema"] == OPEN


def as_ollama_reads(field):
    """What is left of a property in the server's `api.ToolProperty`, which refuses `true` as a schema."""
    kept = {key: field[key] for key in field.keys() & {"type", "items", "description", "enum"}}
    if "anyOf" in field:
        kept["anyOf"] = [as_ollama_reads(option) for option in field["anyOf"]]
    if "properties" in field:
        kept["properties"] = {name: as_ollama_reads(inner) for name, inner in field["properties"].items()}
    return kept


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Visit(BaseModel):
    cat: Cat
    speed: Annotated[Enum("Speed", {"slow": "slow", "fast": "fast"}), Field(description="How soon.")]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    others: list[Dog] | None = None
    day: date
    hours: Annotated[int, Field(ge=1, description="How long.")] = 2


async def test_ollama_shows_the_model_nested_types_and_constraints(provider):
    _, parameters = await sent(provider, "ollama", Visit.model_json_schema())
    shown = as_ollama_reads(parameters)["properties"]
    cat, dog = (taking(kind={"type": "string", "enum": [kind]}) for kind in ("cat", "dog"))
    assert (shown["cat"], shown["pet"]) == (cat, {"anyOf": [cat, dog]})
    assert shown["speed"] == {"type": "string", "enum": ["slow", "fast"], "description": "How soon."}
    assert as_ollama_reads(shown["others"]["anyOf"][0]["items"]) == dog
    assert shown["day"]["description"] == '{"format":"date"}'
    assert shown["hours"]["description"] == 'How long. {"default":2,"minimum":1}'
    assert "$defs" not in parameters


async def test_ollama_gets_no_boolean_as_a_schema(provider):
    _, parameters = await sent(provider, "ollama", taking(anything=True, nothing=False))
    shown = {"anything": {}, "nothing": {"description": '{"not":{}}'}}
    assert as_ollama_reads(parameters)["properties"] == shown


async def test_references_that_recur_multiply_or_lead_nowhere_are_left_for_ollama_to_show(provider):
    def to(name):
        return {"$ref": f"#/$defs/{name}"}

    levels = {f"{n}": taking(**{f"f{k}": to(n + 1) for k in range(10)}) for n in range(30)}
    schema = {**taking(tree=to("Tree"), wide=to(0)), "$defs": {"Tree": taking(child=to("Tree")), **levels}}
    _, parameters = await sent(provider, "ollama", schema)
    tree = as_ollama_reads(parameters)["properties"]["tree"]
    assert tree == taking(child={"description": '{"$ref":"#/$defs/Tree"}'})
    assert parameters["$defs"] == schema["$defs"]
    assert len(json.dumps(parameters)) < 300_000
    _, parameters = await sent(provider, "ollama", taking(lost=to("Lost")))
    assert "Lost" in parameters["properties"]["lost"]["description"]


async def test_keywords_in_a_description_are_quoted_once_at_any_depth(provider):
    nested = {"type": "integer"}
    for _ in range(20):
        nested = {"type": "object", "additionalProperties": nested}
    _, parameters = await sent(provider, "ollama", taking(nested=nested))
    assert {"type": "object", **json.loads(parameters["properties"]["nested"]["description"])} == nested
