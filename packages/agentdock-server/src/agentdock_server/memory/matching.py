"""Which items and namespaces a search asks for."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import ApiError
from ..search import equal

Test = Callable[[Any], bool]

_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def compile_filter(wanted: Any) -> Test:
    """A test of values. An unknown operator is refused here, whether or not there is anything to test."""
    if not isinstance(wanted, dict):
        return lambda value: equal(value, wanted)
    if any(name.startswith("$") for name in wanted):
        comparisons = [_comparison(name, operand) for name, operand in wanted.items()]
        return lambda value: all(test(value) for test in comparisons)
    fields = {name: compile_filter(each) for name, each in wanted.items()}
    return lambda value: isinstance(value, dict) and all(test(value.get(k)) for k, test in fields.items())


def begins_with(namespace: Sequence[str], pattern: Sequence[str]) -> bool:
    """`*` in the pattern stands for any one label."""
    pairs = zip(namespace, pattern, strict=False)
    return len(namespace) >= len(pattern) and all(wanted in ("*", label) for label, wanted in pairs)


def _comparison(name: str, operand: Any) -> Test:
    if name in ("$eq", "$ne"):
        return lambda value: equal(value, operand) == (name == "$eq")
    if name not in _ORDERINGS:
        raise ApiError(422, f"filter: {name[:80]} is not one of $eq, $ne, {', '.join(_ORDERINGS)}.")
    if type(operand) not in (int, float, str):
        raise ApiError(422, f"filter: {name} compares with a number or with text.")
    kinds = (str,) if isinstance(operand, str) else (int, float)
    return lambda value: type(value) in kinds and _ORDERINGS[name](value, operand)
