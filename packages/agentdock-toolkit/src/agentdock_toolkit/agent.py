"""`create_agent`: the runtime, with the tools, memory and settings put together."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from agentdock import (
    AgentDock,
    ContextManagement,
    InvalidArgumentError,
    Middleware,
    Tool,
    ToolRegistry,
    UsageLimits,
)
from agentdock_checkpoint import CheckpointAdapter
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_contracts import Duration
from agentdock_models import Model

from .advanced.guardrails import Guardrails
from .advanced.hook_registry import ContextFor, HookRegistry
from .advanced.reflection import Reflection
from .config import load_config
from .conversation import Conversation, Shared
from .documents import file_errors
from .home import home_folder, make_private, project_key
from .memory import Memory, memory_tools
from .models import resolve_model
from .planning import planning_tools
from .progress import progress_tools
from .prompt import system_prompt
from .settings import Config, Tier
from .skills import skill_tools
from .subagents import InheritedOptions, subagent_tools
from .workspace import Browser, Shell, Workspace, code_tools, file_tools, search_tools

if TYPE_CHECKING:
    from agentdock.tracing import Tracing

_SUMMARIZING: ContextManagement = {"summarization": {"trigger": "auto", "default_window": 128_000}}


def create_agent(
    *,
    name: str,
    instructions: str | None = None,
    workspace_root: str | os.PathLike[str] = ".",
    home: str | os.PathLike[str] | None = None,
    share_preferences: bool = False,
    model: Model | Tier | None = None,
    tools: Iterable[Tool] = (),
    max_steps: int | None = None,
    usage_limits: UsageLimits | Mapping[str, float] | None = None,
    checkpoint: CheckpointAdapter | None = None,
    session_id: str | None = None,
    guardrails: Guardrails | None = None,
    reflection: Reflection | None = None,
    middleware: Iterable[Middleware] = (),
    context_for: ContextFor | None = None,
    config: Config | Mapping[str, Any] | None = None,
    context_management: ContextManagement | None = None,
    tracing: "Tracing | None" = None,
    lease_ttl: Duration = 15,
) -> "Agent":
    """An agent with the built-in tools, memory and skills, and a conversation that outlasts the process.

    Args:
        name: With the workspace, it selects the agent's memory and conversations.
        instructions: Added to the system prompt.
        workspace_root: The folder that the tools are kept in.
        home: The folder for memory and conversations, in place of `AGENT_SDK_HOME` or `~/.agntk`.
        share_preferences: Record preferences in the global file, which every agent with this home reads.
        model: A model, or a tier of the configured provider. By default, `"standard"`.
        tools: Your own. One with a built-in tool's name replaces it.
        max_steps: Model calls in a run together with its sub-agents: the configuration's, or 25.
        usage_limits: For a run together with its sub-agents.
        checkpoint: Where conversations are kept: by default, in SQLite beside the memory.
        session_id: The conversation to continue. By default it is a new one.
        guardrails: Checks of prompts, replies and tool results, the sub-agents' too.
        reflection: When the model is asked to take stock.
        middleware: As for `AgentDock`. The sub-agents get it too.
        context_for: Builds a run's context from `(principal, namespace)`, as for `AgentDock`. The agent
            then continues its own runs, and its tools may wait in the background.
        config: Settings that beat every other source, or a whole `Config` from `load_config`.
        context_management: By default, long conversations are summarized. `{}` turns that off.
        tracing: It covers the sub-agents too.
        lease_ttl: As for `AgentDock`.
    """
    _expect("instructions", instructions, str | None, "text")
    _expect("workspace_root", workspace_root, str | os.PathLike, "a folder's path")
    _expect("share_preferences", share_preferences, bool, "True or False")
    _expect("session_id", session_id, str | None, "text")
    _expect("guardrails", guardrails, Guardrails | None, "a Guardrails")
    _expect("reflection", reflection, Reflection | None, "a Reflection")
    _expect("middleware", middleware, Iterable, "a list of Middleware")
    _expect("config", config, Config | Mapping | None, "a dict, or what load_config(path) gives")
    _expect("context_management", context_management, Mapping | None, "a dict")
    if not isinstance(config, Config):
        config = load_config(workspace_root=workspace_root, overrides=config)
    workspace = _workspace(workspace_root, config, home_folder(home))
    memory = Memory(name, workspace, home=home, share_preferences=share_preferences)
    read_prompt = partial(system_prompt, name, instructions, workspace, memory)
    if not isinstance(model, Model):
        model = resolve_model("standard" if model is None else model, config=config)
    guarded = (guardrails or Guardrails()).options(middleware=[*middleware, *filter(None, [reflection])])
    inherited: InheritedOptions = {
        "context_management": _SUMMARIZING if context_management is None else context_management,
        "middleware": guarded["middleware"],
        "screen": guarded["screen"],
        "tracing": tracing,
    }

    shell, browser = _shell(workspace, config), _browser(workspace, config)
    own, built_in = ToolRegistry(tools).get_tools(), _built_in(workspace, memory, config, shell, browser)
    built_in += subagent_tools(
        model, _merged(built_in, own), system_prompt=lambda: read_prompt()[0], **inherited
    )
    dock = AgentDock(
        model,
        tools=_merged(built_in, own),
        checkpoint=checkpoint or _sqlite(memory.folder),
        defaults={
            "max_steps": config.max_steps if max_steps is None else max_steps,
            "usage_limits": usage_limits,
            # Agents that share a database then see only their own conversations.
            "session_namespace": project_key(name, workspace.root),
        },
        lease_ttl=lease_ttl,
        name=context_for and project_key(name, workspace.root),
        context_for=context_for,
        **inherited,
    )
    resources = AsyncExitStack()
    resources.push_async_callback(shell.close)
    resources.push_async_callback(browser.close)
    shared = Shared(
        dock=dock,
        hooks=HookRegistry(dock),
        memory=memory,
        read_prompt=read_prompt,
        resources=resources,
        built_in=frozenset(built_in),
    )
    return Agent(shared, session_id, name=name, config=config)


class Agent(Conversation):
    """What `create_agent` makes. It is a conversation itself, and can open others."""

    def __init__(self, shared: Shared, session_id: str | None, *, name: str, config: Config) -> None:
        super().__init__(shared, session_id)
        self.name = name
        self.config = config
        self.memory = shared.memory
        self.workspace = shared.memory.workspace
        if config.held_back:
            self._notify(str(config.held_back))

    def conversation(self, session_id: str | None = None) -> Conversation:
        """Another conversation, by default a new one. Any number may run at once, until the agent closes."""
        return Conversation(self._shared, session_id)

    async def last_conversation(self) -> Conversation | None:
        """The conversation of this name and workspace that was active last, in any process."""
        page = await self.dock.list_sessions(limit=1)
        while not page.items and page.next_cursor:
            page = await self.dock.list_sessions(limit=1, cursor=page.next_cursor)
        return self.conversation(page.items[0].session_id) if page.items else None

    async def close(self, grace_period: Duration = 5) -> None:
        """Let runs finish within `grace_period` and cancel the rest, then end all jobs and the browser."""
        async with self._shared.resources:
            await self.dock.close(grace_period)

    async def __aenter__(self) -> Self:
        await self.init()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _expect(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name} must be {wanted}, not a {type(value).__name__}.")


def _workspace(root: str | os.PathLike[str], config: Config, home: Path) -> Workspace:
    workspace = Workspace(
        root,
        secrets=config.workspace.secrets,
        protected=[*config.workspace.protected, *([config.file] if config.file else [])],
        # They hold the record of trust and other agents' memory, and may lie in the workspace.
        hidden={home_folder(), home},
    )
    for folder in filter(workspace.holds, (home_folder(), home)):
        with file_errors(folder):
            make_private(folder)  # The sandbox can cover only what exists.
    return workspace


def _shell(workspace: Workspace, config: Config) -> Shell:
    settings = config.tools.shell
    keys = [each.api_key_env for each in config.models.custom_providers.values() if each.api_key_env]
    options = settings.model_dump(exclude={"timeout"})
    return Shell(workspace, timeout=settings.timeout / 1000, withheld=keys, **options)


def _browser(workspace: Workspace, config: Config) -> Browser:
    settings = config.tools.browser
    return Browser(workspace, timeout=settings.timeout / 1000, **settings.model_dump(exclude={"timeout"}))


def _built_in(
    workspace: Workspace, memory: Memory, config: Config, shell: Shell, browser: Browser
) -> list[Tool]:
    return [
        *file_tools(workspace),
        *search_tools(workspace, max_files=config.tools.glob.max_files),
        *code_tools(workspace),
        *shell.tools,
        *planning_tools(),
        *memory_tools(memory),
        *skill_tools(workspace),
        *progress_tools(workspace, home=memory.home),
        *browser.tools,
    ]


def _merged(built_in: list[Tool], own: list[Tool]) -> list[Tool]:
    return list({tool.name: tool for tool in [*built_in, *own]}.values())


def _sqlite(folder: Path) -> SqliteCheckpoint:
    with file_errors(folder):
        return SqliteCheckpoint(make_private(folder) / "sessions.sqlite")
