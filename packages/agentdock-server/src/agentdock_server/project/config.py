"""The keys of langgraph.json. Each is honoured, matters only to a build, or is refused with the reason."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from ..bodies import Body, parse
from ..errors import ApiError
from ..settings import MAX_TTL, ConfigurableHeaders

_BUILD_ONLY = {
    "$schema",
    "_INTERNAL_docker_tag",
    "api_version",
    "base_image",
    "dockerfile_lines",
    "image_distro",
    "keep_pkg_tools",
    "node_version",
    "pip_config_file",
    "pip_installer",
    "python_version",
    "source",
}

Minutes = Annotated[float, Field(gt=0, le=MAX_TTL)]


class ConfigError(Exception):
    """The project can't be served as it is described."""


def _refused(reason: str, *, only: object = None) -> AfterValidator:
    """Refuses any value that asks for something, or `only` that one."""

    def check(value: object) -> object:
        if value if only is None else value == only:
            raise ValueError(reason)
        return value

    return AfterValidator(check)


_AlwaysOff = Annotated[bool, _refused("This server has no such routes to turn on", only=False)]


class Graph(Body, frozen=True):
    path: str
    description: str | None = None


class Auth(Body, frozen=True):
    path: str
    disable_studio_auth: bool = True
    """Either way Studio gets no way around the handlers."""
    openapi: Annotated[Any, _refused("This server publishes no OpenAPI document to describe it in")] = None
    cache: Annotated[Any, _refused("Every request is authenticated. Cache in your own handler")] = None


class Index(Body, frozen=True):
    embed: str
    dims: PositiveInt
    fields: list[str] | None = None


class ItemTtl(Body, frozen=True):
    default_ttl: Minutes | None = None
    refresh_on_read: bool = True
    sweep_interval_minutes: Minutes | None = None


class Store(Body, frozen=True):
    index: Index | None = None
    ttl: ItemTtl = ItemTtl()


class ThreadTtl(Body, frozen=True):
    strategy: Literal["delete", "keep_latest"] = "delete"
    default_ttl: Minutes | None = None
    sweep_interval_minutes: Minutes | None = None
    sweep_limit: Annotated[Any, _refused("A sweep takes every thread that is due, one at a time")] = None


class Serde(Body, frozen=True):
    allowed_json_modules: list[tuple[str, ...]] | Literal[True] | None = None
    allowed_msgpack_modules: list[tuple[str, ...]] | Literal[True] | None = None
    pickle_fallback: bool = False

    nullable = ("allowed_msgpack_modules",)


class Checkpointer(Body, frozen=True):
    path: str | None = None
    ttl: ThreadTtl = ThreadTtl()
    serde: Serde | None = None

    @model_validator(mode="after")
    def _has_one_serializer(self) -> Self:
        if self.path and self.serde:
            raise ValueError("serde is for the built-in saver. Give the one at path its own")
        return self


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"It isn't a regular expression: {error}") from None


class Cors(Body, frozen=True):
    allow_origins: tuple[str, ...] = ()
    allow_origin_regex: Annotated[str, AfterValidator(_pattern)] | None = None
    allow_methods: tuple[str, ...] = ()
    allow_headers: tuple[str, ...] = ()
    allow_credentials: bool = False
    expose_headers: tuple[str, ...] = ()
    max_age: int = 600


class LoggingHeaders(Body, frozen=True):
    includes: Annotated[tuple[str, ...], _refused("This server logs no headers")] = ()
    excludes: tuple[str, ...] = ()


class Http(Body, frozen=True):
    app: str | None = None
    mount_prefix: Annotated[str, Field(pattern=r"^(/[\w.~-]+)*/?$")] = ""
    cors: Cors | None = None
    configurable_headers: ConfigurableHeaders = ConfigurableHeaders()
    logging_headers: LoggingHeaders = LoggingHeaders()
    enable_custom_route_auth: bool = False
    middleware_order: Annotated[
        Literal["auth_first", "middleware_first"],
        _refused("A request is authenticated at its route, after your middleware", only="auth_first"),
    ] = "middleware_first"
    disable_assistants: bool = False
    disable_threads: bool = False
    disable_runs: bool = False
    disable_store: bool = False
    disable_meta: bool = False
    disable_webhooks: bool = False
    disable_mcp: _AlwaysOff = True
    disable_a2a: _AlwaysOff = True
    disable_ui: _AlwaysOff = True


class WebhookUrls(Body, frozen=True):
    require_https: bool = True
    allowed_domains: tuple[str, ...] = ()
    allowed_ports: tuple[int, ...] = ()
    max_url_length: PositiveInt = 4096
    disable_loopback: bool = True
    disable_private_ips: bool = True


class WebhooksConfig(Body, frozen=True):
    env_prefix: str = "LG_WEBHOOK_"
    headers: dict[str, str] = Field(default_factory=dict)
    url: WebhookUrls = WebhookUrls()


def _long_form(graph: Any) -> Any:
    return {"path": graph} if isinstance(graph, str) else graph


class Config(Body, frozen=True):
    graphs: dict[str, Annotated[Graph, BeforeValidator(_long_form)]] = Field(min_length=1)
    dependencies: list[str] = Field(default_factory=list)
    env: dict[str, str] | str = Field(default_factory=dict)
    auth: Auth | None = None
    store: Store = Store()
    checkpointer: Checkpointer = Checkpointer()
    http: Http = Http()
    webhooks: WebhooksConfig = WebhooksConfig()
    encryption: Annotated[Any, _refused("This server doesn't encrypt. Encrypt in the database")] = None
    priority: Annotated[Any, _refused("Runs start in the order of their creation")] = None
    ui: Annotated[Any, _refused("This server doesn't bundle or serve UI components")] = None
    ui_config: Annotated[Any, _refused("This server doesn't bundle or serve UI components")] = None

    @model_validator(mode="after")
    def _can_authenticate(self) -> Self:
        if self.http.enable_custom_route_auth and not self.auth:
            raise ValueError("http.enable_custom_route_auth needs auth")
        return self


def read_config(path: Path) -> Config:
    try:
        # Given bytes, `json` also reads a byte order mark.
        given = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"{path}: {error.strerror}. Name your langgraph.json with --config, or write one that holds "
            '{"graphs": {"agent": "./agent.py:graph"}}.'
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} isn't valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    try:
        return parse(Config, {key: value for key, value in given.items() if key not in _BUILD_ONLY})
    except ApiError as error:
        raise ConfigError(f"{path}: {error.detail}") from None
