"""Says what to write when an `await` is forgotten, where Python says "'coroutine' object has no attribute".

Both classes pass for what they wrap, since frameworks ask `inspect` whether to await a function or a value.
"""

from collections.abc import Callable, Coroutine, Generator
from functools import update_wrapper
from types import CoroutineType, FunctionType, MethodType
from typing import Any, NoReturn, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., Coroutine[Any, Any, Any]])


def awaited_as(example: str) -> Callable[[_Method], _Method]:
    """Decorates an async method. Using its outcome with no `await` raises an error that shows `example`."""

    def decorate(method: _Method) -> _Method:
        return cast(_Method, _Function(method, f"An `await` is missing. Write `{example}`."))

    return decorate


class _Function:
    __class__ = FunctionType  # type: ignore[assignment]

    def __init__(self, method: Callable[..., Coroutine[Any, Any, Any]], advice: str) -> None:
        self._method = method
        self._advice = advice
        update_wrapper(self, method)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: object, **kwargs: object) -> "_Coroutine":
        return _Coroutine(self._method(*args, **kwargs), self._advice)


class _Coroutine(Coroutine[Any, Any, Any]):
    __class__ = CoroutineType  # type: ignore[assignment]

    def __init__(self, coroutine: Coroutine[Any, Any, Any], advice: str) -> None:
        self._coroutine = coroutine
        self._advice = advice

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._coroutine, name):
            raise AttributeError(f"A coroutine has no {name!r}. {self._advice}")
        return getattr(self._coroutine, name)

    def __repr__(self) -> str:
        return repr(self._coroutine)

    def __str__(self) -> str:
        return f"{self._coroutine!r} {self._advice}"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(self._advice)

    __aiter__ = __aenter__ = __aexit__ = _refuse
