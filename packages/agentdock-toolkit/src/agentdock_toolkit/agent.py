"""`create_agent`: the runtime, with the tools, memory and settings put together."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from agentdock import AgentDock, ContextManagement, InvalidArgumentError, Tool, ToolRegistry, UsageLimits
from agentdock_checkpoint import CheckpointAdapter
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_contracts import Duration
from agentdock_models import AgentDockModel

from .advanced.guardrails import Guardrails, guarded
from .advanced.reflection import Reflection, reflecting
from .config import load_config
from .conversation import Conversation, PromptReader
from .documents import file_errors
from .home import home_folder, make_private, project_key
from .memory import Memory, memory_tools
from .models import resolve_model
from .planning import planning_tools
from .progress import progress_tools
from .prompt import system_prompt
from .settings import Config, Tier
from .skills import skill_tools
from .subagents import subagent_tools
from .workspace import Browser, Shell, Workspace, code_tools, file_tools, search_tools

if TYPE_CHECKING:
    from agentdock.tracing import Tracing

_ASSUMED_WINDOW = 128_000


def create_agent(
    *,
    name: str,
    instructions: str | None = None,
    workspace_root: str | os.PathLike[str] = ".",
    model: AgentDockModel | Tier | None = None,
    tools: Iterable[Tool] = (),
    max_steps: int | None = None,
    usage_limits: UsageLimits | Mapping[str, float] | None = None,
    checkpoint: CheckpointAdapter | None = None,
    session_id: str | None = None,
    guardrails: Guardrails | None = None,
    reflection: Reflection | None = None,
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
        model: A model, or a tier of the configured provider. By default, `"standard"`.
        tools: Your own. One with a built-in tool's name replaces it.
        max_steps: Model calls in a run: the configuration's, or 25.
        usage_limits: For a run together with its sub-agents.
        checkpoint: Where conversations are kept: by default, in SQLite beside the memory.
        session_id: The conversation to continue. By default it is a new one.
        guardrails: Checks of prompts and replies, the sub-agents' too.
        reflection: When the model is asked to take stock.
        config: Settings that beat every other source, or a whole `Config` from `load_config`.
        context_management: By default, long conversations are summarized. `{}` turns that off.
        tracing: It covers the sub-agents too.
        lease_ttl: As for `AgentDock`.
    """
    if not isinstance(instructions, str | None):
        raise InvalidArgumentError(f"instructions must be text, not a {type(instructions).__name__}.")
    if not isinstance(config, Config):
        config = load_config(workspace_root=workspace_root, overrides=config)
    workspace = _workspace(workspace_root, config)
    memory = Memory(name, workspace)
    read_prompt = partial(system_prompt, name, instructions, workspace, memory)
    model = _model("standard" if model is None else model, config, guardrails, reflection)
    if context_management is None:
        trigger = (model.context_window or _ASSUMED_WINDOW) * 3 // 4
        context_management = {"summarization": {"trigger": {"tokens": trigger}}}

    shell, browser = _shell(workspace, config), _browser(workspace, config)
    own = ToolRegistry(tools).get_tools()
    shared = _merged(_built_in(workspace, memory, config, shell, browser), own)
    spawning = subagent_tools(
        model,
        shared,
        system_prompt=lambda: read_prompt()[0],
        context_management=context_management,
        tracing=tracing,
    )
    dock = AgentDock(
        model,
        tools=_merged([*shared, *spawning], own),
        checkpoint=checkpoint or _sqlite(memory.folder),
        defaults={
            "max_steps": config.max_steps if max_steps is None else max_steps,
            "usage_limits": usage_limits,
            # Agents that share a database then see only their own conversations.
            "session_namespace": project_key(name, workspace.root),
        },
        context_management=context_management,
        tracing=tracing,
        lease_ttl=lease_ttl,
    )
    return Agent(
        dock, read_prompt, session_id, name=name, config=config, memory=memory, resources=(shell, browser)
    )


class Agent(Conversation):
    """What `create_agent` makes. It is a conversation itself, and can open others."""

    def __init__(
        self,
        dock: AgentDock,
        read_prompt: PromptReader,
        session_id: str | None,
        *,
        name: str,
        config: Config,
        memory: Memory,
        resources: Iterable[Shell | Browser],
    ) -> None:
        super().__init__(dock, read_prompt, session_id)
        self.name = name
        self.config = config
        self.memory = memory
        self.workspace = memory.workspace
        self._resources = resources
        if config.held_back:
            self._notify(str(config.held_back))

    def conversation(self, session_id: str | None = None) -> Conversation:
        """Another conversation, by default a new one. Any number may run at once, until the agent closes."""
        return Conversation(self.dock, self._read_prompt, session_id)

    async def last_conversation(self) -> Conversation | None:
        """The conversation of this name and workspace that was active last, in any process."""
        page = await self.dock.list_sessions(limit=1)
        while not page.items and page.next_cursor:
            page = await self.dock.list_sessions(limit=1, cursor=page.next_cursor)
        return self.conversation(page.items[0].session_id) if page.items else None

    async def close(self, grace_period: Duration = 5) -> None:
        """Let runs finish within `grace_period` and cancel the rest, then end all jobs and the browser."""
        async with AsyncExitStack() as stack:
            for resource in self._resources:
                stack.push_async_callback(resource.close)
            await self.dock.close(grace_period)

    async def __aenter__(self) -> Self:
        await self.init()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _workspace(root: str | os.PathLike[str], config: Config) -> Workspace:
    return Workspace(
        root,
        secrets=config.workspace.secrets,
        protected=[*config.workspace.protected, *([config.file] if config.file else [])],
        # It holds the record of trust, and may lie in the workspace.
        hidden=[home_folder()],
    )


def _model(
    given: AgentDockModel | Tier, config: Config, guardrails: Guardrails | None, reflection: Reflection | None
) -> AgentDockModel:
    model = given if isinstance(given, AgentDockModel) else resolve_model(given, config=config)
    model = model if reflection is None else reflecting(model, reflection)
    return model if guardrails is None else guarded(model, guardrails)


def _shell(workspace: Workspace, config: Config) -> Shell:
    settings = config.tools.shell
    return Shell(workspace, timeout=settings.timeout / 1000, **settings.model_dump(exclude={"timeout"}))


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
        *planning_tools(memory.folder / "plans"),
        *memory_tools(memory),
        *skill_tools(workspace),
        *progress_tools(workspace),
        *browser.tools,
    ]


def _merged(built_in: list[Tool], own: list[Tool]) -> list[Tool]:
    return list({tool.name: tool for tool in [*built_in, *own]}.values())


def _sqlite(folder: Path) -> SqliteCheckpoint:
    with file_errors(folder):
        return SqliteCheckpoint(make_private(folder) / "sessions.sqlite")
