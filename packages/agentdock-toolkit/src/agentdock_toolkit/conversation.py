"""One conversation of an agent."""

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, Unpack

from agentdock import (
    AgentDock,
    InvalidArgumentError,
    RunHandle,
    RunNotFoundError,
    RunOptions,
    RunResult,
    Tool,
)
from agentdock_checkpoint.coordination import in_thread
from agentdock_contracts import Decisions, Prompt, ResumeOptions, RunInfo

from .advanced.hook_registry import HookRegistry
from .documents import Document, DocumentError, read_document
from .memory import Memory

logger = logging.getLogger("agentdock.toolkit")


@dataclass(kw_only=True)
class Shared:
    """What an agent's conversations have in common."""

    dock: AgentDock
    hooks: HookRegistry
    memory: Memory
    read_prompt: Callable[[], tuple[str, list[str]]]
    resources: AsyncExitStack
    built_in: frozenset[Tool]
    watching: bool = field(default=False, init=False)

    async def open(self) -> None:
        await self.dock.initialize()
        # No built-in tool has a hook, and an agent without the tool that asked would only fail its call.
        if not self.watching and not self.built_in.issuperset(self.dock.get_tools()):
            self.watching = True
            await self.resources.enter_async_context(self.hooks)


class Conversation:
    """A session with its system prompt. The methods are those of `AgentDock`, without the session's id."""

    def __init__(self, shared: Shared, session_id: str | None) -> None:
        self.dock = shared.dock
        """The runtime's agent, for all that isn't here, such as `events` and `get_session`."""
        self.hooks = shared.hooks
        """The hooks that wait in any of the agent's conversations."""
        self.session_id = f"chat_{token_hex(8)}" if session_id is None else session_id
        self.notices: list[str] = []
        """What the user should be told, such as a skill that was skipped. Complete after `init`."""
        self._shared = shared
        self._prompt: str | None = None
        self._context_note = Document()

    async def init(self) -> None:
        """Read memory and skills, open the database and watch hooks' timeouts. A run does so too."""
        if self._prompt is None:
            self._set_prompt(*await in_thread(self._read))
        self._shared.memory.context_shown[self.session_id] = self._context_note
        await self._shared.open()

    def get_system_prompt(self) -> str:
        """The prompt, with memory and skills. It is read once, so that the provider can cache it."""
        return self._set_prompt(*self._read()) if self._prompt is None else self._prompt

    def get_tool_names(self) -> list[str]:
        """The built-in tools' names, then those of your own."""
        return [tool.name for tool in self.dock.get_tools()]

    async def run(self, prompt: Prompt, context: Any = None, **options: Unpack[RunOptions]) -> RunResult:
        """Run a prompt until it ends or waits for approval."""
        return await self.dock.run(prompt, context, session_id=self.session_id, **await self._start(options))

    async def stream(self, prompt: Prompt, context: Any = None, **options: Unpack[RunOptions]) -> RunHandle:
        """Start a run, and return a handle to its events and result."""
        options = await self._start(options)
        return await self.dock.stream(prompt, context, session_id=self.session_id, **options)

    async def resume(
        self, run_id: str, approvals: Decisions, context: Any = None, **options: Unpack[ResumeOptions]
    ) -> RunResult:
        """Continue a waiting run, with one decision for each request."""
        await self._shared.open()
        return await self.dock.resume(run_id, approvals, context, session_id=self.session_id, **options)

    async def resume_stream(
        self, run_id: str, approvals: Decisions, context: Any = None, **options: Unpack[ResumeOptions]
    ) -> RunHandle:
        """Like `resume`, with a handle."""
        await self._shared.open()
        return await self.dock.resume_stream(
            run_id, approvals, context, session_id=self.session_id, **options
        )

    async def open_run(self) -> RunInfo | None:
        """The run that hasn't ended: `waiting_for_approval`, `orphaned` or `running`.

        A dead process's run counts as running until its lease lapses.
        """
        session = await self.dock.get_session(self.session_id)
        return await self.dock.get_run(session.open_run_id) if session and session.open_run_id else None

    async def recover(
        self, run_id: str | None = None, context: Any = None, **options: Unpack[ResumeOptions]
    ) -> RunResult:
        """Continue a run whose process died, by default the open one. It waits for the lease to lapse."""
        await self._shared.open()
        options.setdefault("on_busy", "wait")
        run_id = (await self._unfinished())[0] if run_id is None else run_id
        return await self.dock.recover(run_id, context, session_id=self.session_id, **options)

    async def recover_stream(self, context: Any = None, **options: Unpack[ResumeOptions]) -> RunHandle:
        """Like `recover` for the open run, with a handle. Its events may start with those already stored."""
        await self._shared.open()
        run_id, prompt = await self._unfinished()
        # Repeating a run's id and prompt joins that run, and recovers it once it is an orphan.
        return await self.dock.stream(prompt, context, session_id=self.session_id, run_id=run_id, **options)

    async def stop(self, run_id: str | None = None) -> bool:
        """Cancel a run, by default the open one, and keep the conversation. Returns whether it did."""
        if run_id is None and (run := await self.open_run()):
            run_id = run.run_id
        return run_id is not None and await self.dock.stop(run_id)

    async def _start(self, options: RunOptions) -> RunOptions:
        if taken := options.keys() & {"session_id", "session_namespace"}:
            raise InvalidArgumentError(
                f"A conversation has its own {min(taken)}. For another one, use agent.conversation()."
            )
        await self.init()
        if self._shared.watching:
            # The prompt would otherwise cancel a run whose hook is overdue, or find the session busy.
            await self.hooks.wait_for_timeouts(self.session_id)
        if self.dock.continues_runs:
            # The user can't see a run that the agent has taken up by itself, so it turns no prompt away.
            options = {"on_busy": "wait", **options}
        return {"system_prompt": self._prompt, **options}

    async def _unfinished(self) -> tuple[str, list[Any]]:
        session = await self.dock.get_session(self.session_id)
        if session is None or session.open_run_id is None:
            raise RunNotFoundError(f"Conversation {self.session_id!r} has no unfinished run.")
        prompt = next(message for message in reversed(session.messages) if message.role == "user")
        return session.open_run_id, list(prompt.content)

    def _read(self) -> tuple[Document, str, list[str]]:
        note = Document()
        # It is read before the prompt, so an edit between the two counts as unseen.
        with suppress(DocumentError):
            note = read_document(self._shared.memory.path("context"))
        return note, *self._shared.read_prompt()

    def _set_prompt(self, context_note: Document, prompt: str, notices: list[str]) -> str:
        if self._prompt is None:
            self._context_note, self._prompt = context_note, prompt
            self._notify(*notices)
        return self._prompt

    def _notify(self, *notices: str) -> None:
        self.notices += notices
        for notice in notices:
            logger.warning("%s", notice)
