"""Imports what a langgraph.json names. No event loop runs yet, so a module may start one as it loads."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from dotenv import load_dotenv
from langgraph_sdk import Auth
from starlette.applications import Starlette

from ..errors import logger
from ..graph import AgentGraph
from ..memory.vectors import SemanticIndex
from ..webhooks.policy import Webhooks
from .config import Config, ConfigError, read_config
from .targets import add_import_paths, load

_TEMPLATE = re.compile(r"\$\{\{\s*env\.(\w+)\s*\}\}")


@dataclass(frozen=True, kw_only=True)
class Project:
    """A config, with the objects that it names."""

    config: Config
    graphs: Mapping[str, AgentGraph]
    auth: Auth | None
    app: Starlette | None
    checkpointer: Any
    index: SemanticIndex | None
    webhooks: Webhooks | None


def read_project(path: Path) -> Config:
    """Read the config, and add its `env` to the environment. A variable that is already set stays."""
    config = read_config(path)
    if isinstance(config.env, dict):
        os.environ.update({name: value for name, value in config.env.items() if name not in os.environ})
    elif (file := path.parent / config.env).is_file():
        try:
            load_dotenv(file, encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"env: {file} must be UTF-8.") from None
    else:
        logger.warning("env: There is no %s, so only the process's own environment applies.", file)
    return config


def load_project(config: Config, folder: Path) -> Project:
    # Without the binding there is seldom a LangGraph either, and the project's imports would fail first.
    binding_entry()
    add_import_paths(folder, config.dependencies)

    def optional(key: str, target: str | None, kind: type = object) -> Any:
        found = None if target is None else load(folder, key, target)
        if target is not None and (found is None or not isinstance(found, kind)):
            raise ConfigError(f"{key}: {target} must be of type {kind.__name__}, not {type(found).__name__}.")
        return found

    return Project(
        config=config,
        webhooks=None if config.http.disable_webhooks else _webhooks(config),
        auth=optional("auth.path", config.auth.path if config.auth else None, Auth),
        graphs=_graphs(config, folder),
        app=optional("http.app", config.http.app, Starlette),
        checkpointer=optional("checkpointer.path", config.checkpointer.path),
        index=_index(config, folder),
    )


def binding_entry() -> EntryPoint:
    """Names the package that knows LangGraph, so that this one needs no graph runtime."""
    for entry in entry_points(group="agentdock.bindings", name="langgraph"):
        return entry
    raise ConfigError(
        "Serving a langgraph.json needs the package agentdock-langgraph. Install it from the same path, "
        "wheel folder or git URL as agentdock-server."
    )


def binding() -> Any:
    return binding_entry().load()


def _graphs(config: Config, folder: Path) -> dict[str, AgentGraph]:
    targets = {name: load(folder, f"graphs.{name}", graph.path) for name, graph in config.graphs.items()}
    resolver, graphs = binding().langgraph_resolver(targets), {}
    for name in targets:
        try:
            graphs[name] = resolver[name]
        except (TypeError, ValueError) as error:
            raise ConfigError(f"graphs.{name}: {error}") from None
    return graphs


def _index(config: Config, folder: Path) -> SemanticIndex | None:
    if (given := config.store.index) is None:
        return None
    embed = load(folder, "store.index.embed", given.embed) if ".py:" in given.embed else given.embed
    try:
        index: SemanticIndex = binding().semantic_index({**given.model_dump(), "embed": embed})
    except (ImportError, ValueError) as error:
        raise ConfigError(f"store.index.embed: {error}") from None
    return index


def _webhooks(config: Config) -> Webhooks:
    given = config.webhooks

    def variable(match: re.Match[str]) -> str:
        if not match[1].startswith(given.env_prefix):
            raise ConfigError(f"webhooks.headers: {match[1]} must start with {given.env_prefix}.")
        if match[1] not in os.environ:
            raise ConfigError(f"webhooks.headers: The variable {match[1]} isn't set.")
        return os.environ[match[1]]

    try:
        return Webhooks(
            secret=os.environ.get("AGENTDOCK_WEBHOOK_SECRET"),
            headers={name: _TEMPLATE.sub(variable, value) for name, value in given.headers.items()},
            allow_loopback=not given.url.disable_loopback,
            allow_private=not given.url.disable_private_ips,
            **given.url.model_dump(exclude={"disable_loopback", "disable_private_ips"}),
        )
    except ValueError as error:
        raise ConfigError(str(error)) from None
