"""What each command does, once its arguments are read."""

import asyncio
import logging
import os
import signal
import sys
import traceback
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from agentdock import AgentDockError, InvalidArgumentError, MemoryCheckpoint
from agentdock_models import AgentDockModel

from ..agent import Agent, create_agent
from ..config import load_config
from ..evals import Report, SuiteFile, load_suite
from ..models import resolve_model
from ..settings import Config
from ..trust import trust_config
from .client import Client
from .options import Exit, Options
from .review import describe, is_yes, show_box
from .terminal import Keyboard, make_console, say
from .text import harmless, harmless_json, revealed

_MAX_INPUT_BYTES = 16 * 2**20
_LEASE_SECONDS = 6
"""How long `--continue` may have to wait for a process that was killed."""


def ask(options: Options, words: list[str], *, resume: bool, json: bool) -> Exit:
    attended = sys.stdin.isatty() and sys.stdout.isatty()
    chats = attended and not words and not json
    prompt = _prompt(words or ([] if sys.stdin.isatty() else ["-"]))
    if not (chats or prompt or resume):
        raise InvalidArgumentError(
            "Give a prompt, as an argument or on standard input. A chat needs a terminal."
        )
    config = _config(options)
    model = resolve_model(options.tier, config=config)

    async def converse() -> Exit:
        async with _agent(options, config, model) as agent:
            client = Client(agent, json=json)
            return await (
                client.chat(resume=resume, model=model.name) if chats else client.once(prompt, resume=resume)
            )

    return _run(converse())


def evaluate(options: Options, file: Path, *, only: str | None, json: bool) -> Exit:
    loaded = load_suite(file)
    if loaded.agent is not None and options != Options():
        raise InvalidArgumentError(
            f"{file} sets its own agent, so the options for an agent would do nothing."
        )

    async def run() -> Exit:
        report = await _report(replace(options, instructions=loaded.instructions), loaded, only)
        if json:
            print(harmless_json(report.model_dump_json()), flush=True)
        else:
            report.print(make_console(stderr=False))
        return Exit.completed if report.passed else Exit.failed

    return _run(run())


def trust(workspace: Path, *, yes: bool) -> Exit:
    console, config = make_console(stderr=False), load_config(workspace_root=workspace)
    if (held_back := config.held_back) is None:
        say(
            console,
            f"All of {config.file} applies." if config.file else "This workspace has no configuration file.",
        )
        return Exit.completed
    show_box(console, revealed(f"{held_back.file} would set", "bold"), describe(held_back.settings))
    if not yes:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise InvalidArgumentError("There is no terminal to ask in. To trust the file, pass --yes.")
        if not is_yes(asyncio.run(Keyboard(console).answer("Trust this file? [y/N] "))):
            say(console, "It stays untrusted.")
            return Exit.failed
    trust_config(held_back)
    say(console, "It is trusted until it changes.")
    return Exit.completed


@contextmanager
def reporting(*, verbose: bool) -> Iterator[None]:
    """Logs and errors may quote a model or a file, so they too reach the terminal only as harmless text."""
    logging.basicConfig(handlers=[_Log(verbose=verbose)], level=logging.WARNING)
    logging.captureWarnings(capture=True)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (KeyboardInterrupt, EOFError, asyncio.CancelledError):
        raise SystemExit(Exit.cancelled) from None
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(Exit.cancelled) from None
    except Exception as error:
        brief = isinstance(error, AgentDockError) and not verbose
        say(make_console(stderr=True), str(error) if brief else traceback.format_exc(), "red")
        raise SystemExit(Exit.mistake if isinstance(error, InvalidArgumentError) else Exit.failed) from None


class _Log(logging.Handler):
    def __init__(self, *, verbose: bool) -> None:
        super().__init__()
        self._verbose = verbose

    def emit(self, record: logging.LogRecord) -> None:
        # The client tells of a failed run itself.
        if not self._verbose and str(record.msg).startswith("Run %r failed"):
            return
        text = logging.Formatter().format(record) if self._verbose else record.getMessage()
        # While lines are live, rich stands in for standard error, and prints above them.
        print(harmless(text), file=sys.stderr, flush=True)


def _run(work: Coroutine[Any, Any, Exit]) -> Exit:
    async def main() -> Exit:
        task = asyncio.current_task()
        assert task is not None
        for ending in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(ending, task.cancel)
        return await work

    return asyncio.run(main())


def _prompt(words: list[str]) -> str:
    if "-" not in words:
        return " ".join(words).strip()
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise InvalidArgumentError(f"Standard input has more than {_MAX_INPUT_BYTES:,} bytes.")
    place, given = words.index("-"), data.decode("utf-8-sig", errors="replace")
    return "\n\n".join([" ".join(words[:place]), given, " ".join(words[place + 1 :])]).strip()


def _config(options: Options) -> Config:
    overrides = {"models": {"tiers": {options.tier: options.model}}} if options.model is not None else None
    return load_config(workspace_root=options.workspace, overrides=overrides)


@asynccontextmanager
async def _agent(
    options: Options, config: Config, model: AgentDockModel, checkpoint: MemoryCheckpoint | None = None
) -> AsyncIterator[Agent]:
    agent = create_agent(
        name=options.name,
        instructions=options.instructions,
        workspace_root=options.workspace,
        model=model,
        max_steps=options.max_steps,
        config=config,
        checkpoint=checkpoint,
        lease_ttl=_LEASE_SECONDS,
    )
    try:
        await agent.init()
        yield agent
    finally:
        await agent.close(grace_period=0)


async def _report(options: Options, loaded: SuiteFile, only: str | None) -> Report:
    suite = loaded.suite
    async with AsyncExitStack() as stack:
        if suite.needs_judge:
            # Not the model of --model or --tier, so that models are compared before the same judge.
            judge = resolve_model(config=load_config(workspace_root=options.workspace))
            stack.push_async_callback(judge.close)
            suite = replace(suite, judge=judge)
        if (agent := loaded.agent) is None:
            config = _config(options)
            model = resolve_model(options.tier, config=config)
            agent = await stack.enter_async_context(_agent(options, config, model, MemoryCheckpoint()))
        else:
            stack.push_async_callback(agent.close)
        return await suite.run(agent, only=only, progress=True)
