"""Runs the handlers of a `langgraph_sdk.Auth`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Protocol
from uuid import UUID

from langgraph_sdk import Auth
from pydantic_core import from_json
from starlette.requests import Request

from agentdock_checkpoint.coordination import call

from .encoding import Json, dumps, loads
from .errors import ApiError
from .sdk_internals import authenticate_handler, handlers_for


class User(Mapping[str, Any]):
    """Whom `authenticate` returned. Its fields can be read as keys or attributes."""

    def __init__(self, fields: Mapping[str, Any], original: object = None) -> None:
        defaults = {"display_name": fields["identity"], "is_authenticated": True, "permissions": []}
        self._fields = {**defaults, **fields}
        self._original = original
        self.identity: str = fields["identity"]
        self.permissions: Sequence[str] = self._fields["permissions"]

    def to_json(self) -> Json:
        """What is stored with a run. `User(...)` takes it back."""
        stored: Json = from_json(dumps(self._fields))
        return stored

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._fields[name] if name in self._fields else getattr(self._original, name)

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"User({self.identity!r})"


def identity_only(user: Json | None) -> Json | None:
    """What is kept of a stored user once nothing more runs as them. The other fields may be secrets."""
    return user and {"identity": user["identity"]}


class Guarded(Protocol):
    """What a filter looks at."""

    @property
    def owner(self) -> str | None: ...

    @property
    def metadata(self) -> Json | None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    """What is demanded of anything that the caller reaches. An empty one allows all."""

    conditions: Json = field(default_factory=dict)
    """A handler's demands of the metadata."""
    owner: str | None = None
    """Where no handler applies, the caller, who reaches only what they created."""

    def __and__(self, other: "Filter") -> "Filter":
        both = {**self.conditions, "$and": [self.conditions, other.conditions]}
        return Filter(conditions=both, owner=other.owner if self.owner is None else self.owner)

    def allows(self, record: Guarded) -> bool:
        return self.owner in (None, record.owner) and self.matches(record.metadata or {})

    def matches(self, metadata: Mapping[str, Any]) -> bool:
        return _satisfies(metadata, self.conditions)

    def require(self, metadata: Mapping[str, Any]) -> None:
        """For what a caller writes, which could otherwise be put in another's name."""
        if not self.matches(metadata):
            raise ApiError(403, "metadata: The auth handler's filter would hide this from you.")

    @property
    def equalities(self) -> Json:
        """The values that every match has."""
        return {
            key: wanted["$eq"] if _is_operator(wanted) else wanted
            for key, wanted in self.conditions.items()
            if not key.startswith("$") and (not _is_operator(wanted) or "$eq" in wanted)
        }


class Authority:
    """Says who a request is from, and what they may do. With no `Auth`, anyone may do anything."""

    def __init__(self, auth: Auth | None) -> None:
        self._auth = auth
        self._wanted: list[str] = []
        self._authenticate = authenticate_handler(auth) if auth else None
        if auth is None:
            return
        if self._authenticate is None:
            raise ValueError("The Auth object has no @auth.authenticate handler, so it can identify no one.")
        parameters = inspect.signature(self._authenticate).parameters
        self._wanted = [name for name in parameters if name in _ARGUMENTS or name == "body"]
        for name, parameter in parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if name not in self._wanted and parameter.default is parameter.empty and not variadic:
                raise ValueError(f"authenticate can't take {name!r}, only body, {', '.join(_ARGUMENTS)}.")

    async def authenticate(self, request: Request) -> User | None:
        if self._authenticate is None:
            return None
        arguments = {name: _ARGUMENTS[name](request) for name in self._wanted if name != "body"}
        if "body" in self._wanted:
            arguments["body"] = loads(await request.body() or b"{}")
        user = _user(await _run_handler(self._authenticate, arguments, refusal=401))
        if user is None or not user.is_authenticated:
            raise ApiError(401, "Unauthorized")
        return user

    async def authorize(self, user: User | None, resource: str, action: str, value: Json) -> Filter:
        """Run the most specific handler, which may change `value`. No user means the server itself."""
        if self._auth is None or user is None:
            return Filter()
        if not (handlers := handlers_for(self._auth, resource, action)):
            if resource == "store":
                raise ApiError(403, _STORE_IS_CLOSED)
            return Filter(owner=user.identity)
        context: Any = {"user": user, "permissions": user.permissions, "resource": resource, "action": action}
        arguments = {"ctx": Auth.types.AuthContext(**context), "value": value}
        verdict = await _run_handler(handlers[-1], arguments, refusal=403)
        if verdict is False:
            raise ApiError(403, "Forbidden")
        if verdict is None or verdict is True:
            return Filter()
        if not isinstance(verdict, dict):
            raise TypeError(f"An auth handler returns None, a bool or a dict, not {type(verdict).__name__}.")
        return Filter(conditions=from_json(dumps(verdict)))

    def has_handler(self, resource: str, action: str) -> bool:
        return self._auth is not None and bool(handlers_for(self._auth, resource, action))

    async def readable(self, user: User | None, resource: str, key: str) -> Filter:
        """The `read` handler's answer for one record, which every request that shows its content needs."""
        if user is None:
            return Filter()
        value: Json = {f"{resource.removesuffix('s')}_id": UUID(key)}
        if resource == "assistants":
            value["metadata"] = {}
        return await self.authorize(user, resource, "read", value)


_STORE_IS_CLOSED = (
    "Store items have no owner, so the store's routes are closed until an auth handler applies to them. "
    "Add an @auth.on.store handler that checks or rewrites the namespace."
)

_ARGUMENTS: dict[str, Callable[[Request], Any]] = {
    "request": lambda request: request,
    "scope": lambda request: request.scope,
    "path": lambda request: request.url.path,
    "method": lambda request: request.method,
    "path_params": lambda request: request.path_params,
    "query_params": lambda request: dict(request.query_params),
    "headers": lambda request: dict(request.headers.raw),
    "authorization": lambda request: request.headers.get("authorization"),
}


async def _run_handler(handler: Callable[..., Any], arguments: Json, *, refusal: int) -> Any:
    try:
        return await call(handler, **arguments)
    except Auth.exceptions.HTTPException as error:
        raise ApiError(error.status_code, error.detail, headers=error.headers) from None
    except AssertionError as error:
        # LangGraph's own examples refuse with `assert`.
        raise ApiError(refusal, str(error) or HTTPStatus(refusal).phrase) from None


def _user(found: Any) -> User | None:
    if not found:
        return None
    if isinstance(found, str):
        return User({"identity": found})
    if isinstance(found, Mapping):
        fields = dict(found)
    else:
        own = [name for name in getattr(found, "__dict__", ()) if not name.startswith("_")]
        names = ("identity", "display_name", "is_authenticated", "permissions", *own)
        fields = {name: getattr(found, name) for name in names if hasattr(found, name)}
    if fields.get("identity") is None:
        raise TypeError("authenticate must return a string, or a dict or object with an `identity`.")
    return User({**fields, "identity": str(fields["identity"])}, found)


def _is_operator(wanted: Any) -> bool:
    return isinstance(wanted, dict) and any(key.startswith("$") for key in wanted)


def _satisfies(metadata: Mapping[str, Any], conditions: Json) -> bool:
    return all(_meets(metadata, key, wanted) for key, wanted in conditions.items())


def _meets(metadata: Mapping[str, Any], key: str, wanted: Any) -> bool:
    if key in ("$or", "$and"):
        return (any if key == "$or" else all)(_satisfies(metadata, each) for each in wanted)
    tests = wanted if _is_operator(wanted) else {"$eq": wanted}
    if unknown := tests.keys() - {"$eq", "$contains"}:
        raise ValueError(f"An auth filter may use $eq, $contains, $or and $and, not {min(unknown)}.")
    if key not in metadata or ("$eq" in tests and metadata[key] != tests["$eq"]):
        return False
    if "$contains" not in tests:
        return True
    members = tests["$contains"] if isinstance(tests["$contains"], list) else [tests["$contains"]]
    return isinstance(metadata[key], list) and all(member in metadata[key] for member in members)
