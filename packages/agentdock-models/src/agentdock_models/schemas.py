"""Rewrites valid JSON Schemas that a provider would refuse or misread. Validation still uses the original."""

import re
from collections.abc import Callable

from pydantic_core import to_json

from agentdock_contracts import Json

from .exchange import ToolSchema

# OpenAI and Anthropic refuse the whole request for one of these.
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "enum", "const", "not")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf")
_OLLAMA_READS = ("type", "description", "enum", "items", "anyOf", "properties", "required")
_NOT_WORTH_SAYING = ("title", "discriminator")
# References that branch would otherwise grow exponentially.
_MAX_INLINED, _MAX_INLINED_DEPTH = 200, 8
_ENFORCED = ("type", "description", "properties", "required", "items", "enum", "const", "anyOf", "oneOf")
_NOT_ENFORCED = frozenset({"allOf", "patternProperties", "prefixItems", "if", "dependentSchemas"})
# Anthropic refuses a schema with more optional fields or unions than this as too complex.
_MAX_OPTIONAL, _MAX_UNIONS, _MAX_CLOSED = 24, 16, 500


def function_schema(tool: ToolSchema) -> dict[str, Json]:
    """A tool in OpenAI's form, which the others have adopted."""
    description = tool.description
    if rules := {key: tool.parameters[key] for key in _NOT_AT_ROOT if key in tool.parameters}:
        description += f"\n\nThe input must also fit this JSON Schema: {to_json(rules).decode()}"
    function = {"name": tool.name, "description": description, "parameters": _legal(tool.parameters)}
    return {"type": "function", "function": function}


def answer_format(schema: dict[str, Json] | None) -> dict[str, Json]:
    """Asks OpenAI for an answer in this schema. Empty unless the root is an object, which OpenAI needs."""
    if not schema or schema.get("type") != "object":
        return {}
    # Strict mode refuses most schemas as people write them: optional fields, open objects, defaults.
    return {"name": "answer", "schema": _legal(schema), "strict": False}


def closed_schema(schema: dict[str, Json]) -> dict[str, Json] | None:
    """The schema as Anthropic can enforce it, or `None` if that would forbid a valid answer.

    It takes only closed objects, no recursion, and no bounds. The answer is checked for those afterwards.
    """
    nodes = optional = unions = 0

    def closed(node: Json, within: tuple[str, ...] = ()) -> dict[str, Json]:
        nonlocal nodes, optional, unions
        nodes += 1
        if not isinstance(node, dict) or nodes > _MAX_CLOSED or not _NOT_ENFORCED.isdisjoint(node):
            raise ValueError
        if ref := node.get("$ref"):
            if ref in within or not (target := _target(schema, ref)):
                raise ValueError
            return closed({**target, **{k: v for k, v in node.items() if k != "$ref"}}, (*within, ref))
        kept = {"anyOf" if key == "oneOf" else key: node[key] for key in node if key in _ENFORCED}
        kinds = node.get("type", ())
        if not _says_what(kept) or ("array" in kinds and "items" not in node):
            raise ValueError
        unions += "anyOf" in kept or isinstance(kinds, list)
        if "object" in kinds:
            fields, required = set(node.get("properties", ())), set(node.get("required", ()))
            if node.get("additionalProperties", not fields) is not False or not required <= fields:
                raise ValueError
            optional += len(fields - required)
            kept["additionalProperties"] = False
        return _with_inner(kept, lambda inner: closed(inner, within))

    try:
        result = closed(schema)
    except ValueError:
        return None
    return (
        result
        if result.get("type") == "object" and optional <= _MAX_OPTIONAL and unions <= _MAX_UNIONS
        else None
    )


def _says_what(node: dict[str, Json]) -> bool:
    """Whether it has a type, alternatives, or values that are no lists or objects."""
    values = node.get("enum") or ([node["const"]] if "const" in node else [])
    return bool(values or "type" in node or "anyOf" in node) and not any(
        isinstance(each, list | dict) for each in values
    )


def ollama_schema(tool: ToolSchema) -> dict[str, Json]:
    """Ollama drops all but a few keywords of a property, so that a nested type would be shown as `{}`.

    References are replaced by their targets, and the other keywords move into the description.
    """
    wire = function_schema(tool)
    root = wire["function"]["parameters"]
    left = _MAX_INLINED

    def inlined(schema: Json, within: tuple[str, ...] = ()) -> Json:
        nonlocal left
        if isinstance(schema, bool):
            schema = {} if schema else {"not": {}}
        schema, ref = dict(schema), schema.get("$ref")
        if left and ref not in within and len(within) < _MAX_INLINED_DEPTH and (target := _target(root, ref)):
            left -= 1
            del schema["$ref"]
            return inlined({**target, **schema}, (*within, ref))
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        if "oneOf" in schema and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
        return _with_inner(schema, lambda inner: inlined(inner, within))

    root["properties"] = {name: _described(inlined(field)) for name, field in root["properties"].items()}
    definitions = root.pop("$defs", None)
    if definitions and b"$ref" in to_json(wire):
        root["$defs"] = definitions
    return wire


def _legal(schema: dict[str, Json]) -> dict[str, Json]:
    """A copy with what OpenAI insists on: `properties` at the root, and nothing inside that it refuses."""
    root = {key: value for key, value in _repaired(schema).items() if key not in _NOT_AT_ROOT}
    return root if "properties" in root else {"properties": {}, "additionalProperties": True, **root}


def _repaired(schema: Json) -> Json:
    if not isinstance(schema, dict):
        return schema
    copy = _with_inner(schema, _repaired)
    try:
        re.compile(copy.get("pattern", ""))
    except re.error:  # OpenAI reads a pattern as Python does, and so refuses `\p{L}`.
        copy["description"] = f"{copy.get('description', '')} It must match {copy.pop('pattern')}".lstrip()
    # The type is a name or a list of names.
    return {**copy, "items": {}} if "array" in copy.get("type", ()) and "items" not in copy else copy


def _with_inner(schema: dict[str, Json], change: Callable[[Json], Json]) -> dict[str, Json]:
    """A copy in which the schemas one level down are changed. Data, such as a default, is not."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: change(inner) for name, inner in value.items()}
        elif key in _INNER_SCHEMAS and not isinstance(value, bool):
            copy[key] = [change(inner) for inner in value] if isinstance(value, list) else change(value)
    return copy


def _target(root: dict[str, Json], ref: str | None) -> dict[str, Json] | None:
    if not (ref and ref.startswith("#/")):
        return None
    found: Json = root
    for key in ref.split("/")[1:]:
        found = isinstance(found, dict) and found.get(key)
    return found if isinstance(found, dict) else None


def _described(schema: dict[str, Json]) -> dict[str, Json]:
    hidden = [key for key in schema if key not in _OLLAMA_READS + _NOT_WORTH_SAYING]
    said = {key: schema.pop(key) for key in hidden if schema[key] is not None}
    if said:
        schema["description"] = f"{schema.get('description', '')} {to_json(said).decode()}".lstrip()
    return _with_inner(schema, _described)
