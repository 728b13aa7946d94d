"""The tools that run commands."""

import asyncio
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from secrets import token_hex
from typing import Annotated, Literal, Self

from pydantic import Field

from agentdock import Tool, ToolCall, ToolContext, ToolError, tool
from agentdock_contracts import Duration

from ..results import output_reporter
from .jobs import PAGE_BYTES, Job
from .paths import StrPath, Workspace, check_lists, check_positive
from .sandbox import Launch, Sandbox
from .supervisor import instructions

MAX_TIMEOUT = 3600
MAX_RUNNING_JOBS = 16
"""In one session."""
MAX_ENDED_JOBS = 32
"""In all sessions together."""
_SETTLING = 0.3
_SANDBOXED = (
    "Commands run in a sandbox: they write only to the workspace and to a /tmp of their own, and have "
    "{network}no home folder and no secret files. They can't change git's hooks and settings, or create or "
    "change files that configure agents, shells and editors, such as AGENTS.md. To install or fetch, pass "
    "network. To add, commit or otherwise write to .git, pass git."
)
_NO_NETWORK = "no network (not even to each other's servers), "
_CREDENTIAL = re.compile(r"(?i)(.*_)?((API)?KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)|AWS_BEARER_TOKEN_\w+")

Command = Annotated[str, Field(pattern=r"\S", max_length=30_000)]
Session = tuple[str | None, str]


@dataclass(frozen=True, kw_only=True)
class _Rights:
    """What a command asks for beyond the plain sandbox."""

    network: bool
    git: bool
    outside: bool


class Shell:
    """`shell` and `background`, in `tools`. Closing it ends every command.

    Args:
        timeout: For a `shell` call that gives none.
        sandbox: Without it, every command needs approval.
        network: Whether every sandboxed command has the machine's network, without asking.
        env: More environment variables to pass to commands, by name.
        withheld: More variables to keep from commands outside the sandbox, by name.
        readable: More paths that the sandbox shows, read-only.
    """

    def __init__(
        self,
        workspace: Workspace,
        *,
        timeout: Duration = 120,
        sandbox: bool = True,
        network: bool = False,
        env: Iterable[str] = (),
        withheld: Iterable[str] = (),
        readable: Iterable[StrPath] = (),
    ) -> None:
        self._timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        check_positive(timeout=self._timeout)
        check_lists(env=env, withheld=withheld, readable=readable)
        paths = [Path(os.path.normpath(workspace.root / os.path.expanduser(path))) for path in readable]
        self._workspace = workspace
        self._network, self._env, self._withheld = network, [*env], {*withheld}
        self._sandbox = Sandbox(workspace, env=self._env, readable=paths) if sandbox else None
        self._jobs: dict[Job, Session] = {}
        self._closed = False
        note = _SANDBOXED.format(network="" if network else _NO_NETWORK) if sandbox else ""
        self.tools: list[Tool] = [
            tool(
                self._shell,
                name="shell",
                description="Run a bash command, and get its output and exit code. It has no input, and "
                f"whatever it starts ends with it. {note}",
                requires_approval=self._needs_approval,
                timeout=None,
            ),
            tool(self._background, name="background", requires_approval=self._needs_approval),
        ]

    async def close(self) -> None:
        """End every command, and all that it started."""
        self._closed = True
        await asyncio.gather(*(job.stop() for job in self._jobs))
        self._jobs.clear()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _needs_approval(self, call: ToolCall, _: object) -> bool:
        if call.input.get("operation", "start") != "start":
            return False
        outside, network, git = (bool(call.input.get(name)) for name in ("outside_sandbox", "network", "git"))
        if self._sandbox_for(outside):
            return git or (network and not self._network)
        return outside or not (network or git)  # Otherwise it is refused.

    def _sandbox_for(self, outside: bool) -> Sandbox | None:
        return None if outside or self._sandbox is None or self._sandbox.obstacle else self._sandbox

    async def _shell(
        self,
        command: Command,
        ctx: ToolContext,
        cwd: str = ".",
        timeout: Annotated[float, Field(gt=0, le=MAX_TIMEOUT)] | None = None,
        outside_sandbox: bool = False,
        network: bool = False,
        git: bool = False,
    ) -> str:
        """Run a command.

        Args:
            cwd: A folder in the workspace.
            timeout: In seconds.
            outside_sandbox: Ask the user to run it with their full rights. Only if network and git won't do.
            network: Ask the user to give it the network, in the sandbox.
            git: Ask the user to let it write to .git, in the sandbox.
        """
        seconds = timeout or self._timeout
        rights = _Rights(network=network, git=git, outside=outside_sandbox)
        job, note = await self._start(command, cwd, rights, ctx)
        try:
            in_time = await job.follow(seconds, output_reporter(ctx))
        finally:
            await job.stop()
            if job.size <= PAGE_BYTES:
                self._jobs.pop(job, None)
        output = _lines(job.summary(), note)
        if job.was_stopped:
            how = "was stopped" if in_time else f"timed out after {seconds:g} s, and was ended"
            raise ToolError(_lines(f"The command {how}.", output), outcome_unknown=True)
        return _lines(output, f"[{job.state}]")

    async def _background(
        self,
        operation: Literal["start", "status", "output", "stop", "list"],
        ctx: ToolContext,
        command: Command | None = None,
        id: str | None = None,
        cwd: str = ".",
        offset: Annotated[int, Field(ge=0)] | None = None,
        outside_sandbox: bool = False,
        network: bool = False,
    ) -> str:
        """Manage commands that keep running, such as a server or a watcher. They run as `shell` commands do.

        Args:
            command: For start. Leave it in the foreground, with no `&`.
            id: For status, output and stop.
            cwd: For start: a folder in the workspace.
            offset: For output: the byte to start from. By default, output gives what is new.
            outside_sandbox: For start: ask the user to run it with their full rights.
            network: For start: ask the user to give it the network, in the sandbox.
        """
        jobs = {job.id: job for job in self._jobs_of(ctx)}
        if operation == "list":
            return "\n".join(map(_status, jobs.values())) or "No jobs."
        if operation == "start":
            if command is None:
                raise ToolError("start needs a command.")
            rights = _Rights(network=network, git=False, outside=outside_sandbox)
            job, note = await self._start(command, cwd, rights, ctx)
            await job.wait(_SETTLING)  # Long enough to tell of a command that fails at once.
            return _lines(_status(job), _page(job, None), note)
        if id not in jobs:
            known = ", ".join(jobs) or "none"
            raise ToolError(f"{operation} needs the id of a job, and jobs end with the agent. Jobs: {known}.")
        if operation == "stop":
            await jobs[id].stop()
        return _lines(_status(jobs[id]), _page(jobs[id], offset) if operation == "output" else "")

    def _jobs_of(self, ctx: ToolContext) -> list[Job]:
        return [job for job, session in self._jobs.items() if session == session_of(ctx)]

    async def _start(self, command: str, cwd: str, rights: _Rights, ctx: ToolContext) -> tuple[Job, str]:
        launch, folder, note = await asyncio.to_thread(self._prepare, command, cwd, rights)
        if self._closed:
            raise ToolError("The shell is closed.")
        if sum(not job.ended.is_set() for job in self._jobs_of(ctx)) >= MAX_RUNNING_JOBS:
            raise ToolError(f"{MAX_RUNNING_JOBS} commands are running. Stop one first.")
        for old in [job for job in self._jobs if job.ended.is_set()][:-MAX_ENDED_JOBS]:
            del self._jobs[old]
        job = Job(f"job_{token_hex(3)}", command)
        self._jobs[job] = session_of(ctx)
        try:
            await job.start(launch, folder)
        except OSError as error:
            self._jobs.pop(job, None)
            raise ToolError(f"The command couldn't start: {error.strerror}.") from None
        return job, note

    def _prepare(self, command: str, cwd: str, rights: _Rights) -> tuple[Launch, Path, str]:
        if "\0" in command:
            raise ToolError("A command can't hold NUL.")
        if not os.path.isdir(folder := self._workspace.resolve(cwd)):
            raise ToolError(f"{cwd} is not a folder.")
        words = [self._workspace.find_program("bash") or "/bin/sh", "-c", "--", command]
        if sandbox := self._sandbox_for(rights.outside):
            launch = sandbox.launch(words, folder, network=rights.network or self._network, git=rights.git)
            return launch, folder, ""
        if (rights.network or rights.git) and not rights.outside:
            # The user would be agreeing to a command that stays in the sandbox.
            raise ToolError("There is no sandbox here. Leave out network and git, and the user is asked.")
        obstacle = None if rights.outside or self._sandbox is None else self._sandbox.obstacle
        note = f"[Ran without a sandbox, as {obstacle}]" if obstacle else ""
        return Launch(instructions=instructions(words), environment=self._outside_environment()), folder, note

    def _outside_environment(self) -> dict[str, str]:
        """The user approves a command's text, which shows neither the keys nor the programs that it gets."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in self._env or not (name in self._withheld or _CREDENTIAL.fullmatch(name))
        }
        searched = {"PATH", *environment.keys() & {"LD_LIBRARY_PATH", "PYTHONPATH"}}
        return environment | {name: self._workspace.search_path(name) for name in searched}


def session_of(ctx: ToolContext) -> Session:
    return ctx.session_namespace, ctx.session_id


def _status(job: Job) -> str:
    return f"{job.id} [{job.state}] {job.command[:200]}"


def _page(job: Job, offset: int | None) -> str:
    text, job.unread = job.read(job.unread if offset is None else offset)
    left = job.size - job.unread
    return _lines(text, f"[{left:,} more bytes. Continue with offset={job.unread}.]" if left > 0 else "")


def _lines(*texts: str) -> str:
    return "\n".join(text.removesuffix("\n") for text in texts if text)
