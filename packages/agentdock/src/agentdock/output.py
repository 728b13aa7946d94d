"""`output_type`: the final answer as JSON of a given shape.

The schema goes in the system prompt and the answer comes as text, so it works beside tools, streams like any
answer, and needs nothing special of a provider.
"""

import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from agentdock_contracts import InvalidValueError, Json

from .schemas import shape_of, with_rules_shown
from .values import as_text, normalize

MAX_CORRECTIONS = 2

_REMEMBERED = 256
_FENCED = re.compile(r"```[A-Za-z]*(.*)```", re.DOTALL)
_END_OF_THINKING = re.compile(r"</(?:think|thinking|thought|reasoning)>", re.IGNORECASE)


class OutputType:
    """A Python type or a JSON Schema that the answer must fit."""

    def __init__(self, kind: object) -> None:
        self._shape = shape_of(kind, subject="output_type")
        self.schema = self._shape.schema
        self.kind = normalize(kind) if isinstance(kind, Mapping) else kind
        self.instruction = (
            "Your final answer, once you need no more tools, must be JSON that fits this schema, "
            f"with no other text:\n{as_text(self.schema)}"
        )

    def read(self, text: str) -> tuple[Json, Any]:
        """The JSON in an answer, and its typed form. Raises `InvalidValueError` if it doesn't fit."""
        value = normalize(_json_in(text))
        return value, self.typed(value)

    def typed(self, value: Json) -> Any:
        return self._shape.parse(value)


def _json_in(text: str) -> Json:
    """Some models think aloud before they answer, and the opening tag may be in their prompt.

    The whole text is tried first, because the answer itself may hold a closing tag.
    """
    ends = [tag.end() for tag in _END_OF_THINKING.finditer(text)]
    for start in dict.fromkeys([0, *ends[:1], *ends[-1:]]):
        fenced = _FENCED.fullmatch(answer := text[start:].strip())
        try:
            return from_json(fenced[1] if fenced else answer, allow_inf_nan=False)
        except ValueError as error:
            problem = str(error)
    raise InvalidValueError(f"it is not JSON ({problem})")


class OutputTypes:
    """The types that an agent has met, so that each schema is built once and a resume stays typed."""

    def __init__(self) -> None:
        self._known: list[OutputType] = []

    def of(self, kind: object) -> OutputType:
        known = next((each for each in self._known if each.kind == kind), None)
        if known is None:
            known = OutputType(kind)
            self._known = [known, *self._known[: _REMEMBERED - 1]]
        return known

    def with_schema(self, schema: dict[str, Json]) -> OutputType:
        """The one type with a stored schema. If there are several or none, the answer stays plain JSON."""
        types = [each for each in self._known if not isinstance(each.kind, dict)]
        matches = [each for each in types if each.schema == with_rules_shown(schema)]
        return matches[0] if len(matches) == 1 else self.of(schema)
