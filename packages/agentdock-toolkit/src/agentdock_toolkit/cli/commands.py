"""What each command does, once its arguments are read."""

import errno
import shutil
import sys
from contextlib import AsyncExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from threading import Timer

from agentdock import InvalidArgumentError, MemoryCheckpoint

from ..agent import Agent, create_agent
from ..config import load_config
from ..encoding import Encoding
from ..evals import Report, SuiteFile, load_suite
from ..memory import PROMPT_CHARS, Memory
from ..models import resolve_model
from ..settings import Config
from ..trust import trust_config
from . import process
from .client import Client
from .options import Exit, Options
from .review import describe, is_yes, show_box
from .terminal import Keyboard, is_interactive, make_console, say
from .text import harmless_json, revealed

_MAX_INPUT_BYTES = 16 * 2**20
_INPUT_NOTICE_SECONDS = 2
_WAITING_FOR_INPUT = "Waiting for the end of standard input. To give none, add < /dev/null."
_LEASE_SECONDS = 6
"""How long `--continue` may have to wait for a process that was killed."""


def ask(options: Options, words: list[str], *, resume: bool, json: bool) -> Exit:
    chats = not words and not json and is_interactive(make_console(stderr=False))
    prompt = _prompt(words)
    if not (chats or prompt or resume):
        raise InvalidArgumentError(
            "Give a prompt, as an argument or on standard input. A chat needs a terminal."
        )
    config = _config(options)

    async def converse() -> Exit:
        agent = _agent(options, config)
        try:
            await agent.init()
            client = Client(agent, json=json)
            if chats:
                model = resolve_model(options.tier, config=config)
                return await client.chat(resume=resume, model=model.name)
            return await client.once(prompt, resume=resume)
        finally:
            await agent.close(grace_period=0)

    return process.run(converse)


def evaluate(options: Options, file: Path, *, only: str | None, json: bool) -> Exit:
    # What a Python suite prints isn't part of the report.
    with redirect_stdout(sys.stderr):
        loaded = load_suite(file)
        if loaded.agent is not None and options != Options():
            raise InvalidArgumentError(
                f"{file} sets its own agent, so the options for an agent would do nothing."
            )
        report = process.run(lambda: _report(options, loaded, only))
    if json:
        print(harmless_json(report.model_dump_json()), flush=True)
    else:
        report.print(make_console(stderr=False))
    return Exit.completed if report.passed else Exit.failed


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
        if not is_interactive(console):
            raise InvalidArgumentError("There is no terminal to ask in. To trust the file, pass --yes.")
        if not is_yes(process.run(lambda: Keyboard(console).answer("Trust this file? [y/N] "))):
            say(console, "It stays untrusted.")
            return Exit.failed
    trust_config(held_back)
    say(console, "It is trusted until it changes.")
    return Exit.completed


def _prompt(words: list[str]) -> str:
    """Standard input takes the place of a lone `-`. Without one, what is piped in follows the words."""
    if "-" not in words and sys.stdin.isatty():
        return " ".join(words).strip()
    place = [*words, "-"].index("-")
    return "\n\n".join([" ".join(words[:place]), _standard_input(), " ".join(words[place + 1 :])]).strip()


def _standard_input() -> str:
    console = make_console(stderr=True)
    # A slow command and a pipe that nobody will close look the same, and only waiting loses nothing.
    notice = Timer(_INPUT_NOTICE_SECONDS, say, [console, _WAITING_FOR_INPUT])
    if not sys.stdin.isatty():
        notice.start()
    try:
        data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    except OSError as error:
        # nohup replaces a terminal with a file that can't be read.
        if error.errno != errno.EBADF:
            raise
        return ""
    finally:
        notice.cancel()
    if len(data) > _MAX_INPUT_BYTES:
        raise InvalidArgumentError(f"Standard input has more than {_MAX_INPUT_BYTES:,} bytes.")
    if (encoding := Encoding.of(data)) is None:
        raise InvalidArgumentError("Standard input isn't text: it holds NUL bytes.")
    if encoding.encode(text := encoding.decode(data, "replace")) != data:
        say(
            console,
            f"Standard input isn't valid {encoding.codec.upper()}, so some letters are sent as \ufffd.",
        )
    return text


def _config(options: Options) -> Config:
    overrides = {"models": {"tiers": {options.tier: options.model}}} if options.model is not None else None
    return load_config(workspace_root=options.workspace, overrides=overrides)


def _agent(
    options: Options, config: Config, checkpoint: MemoryCheckpoint | None = None, home: Path | None = None
) -> Agent:
    return create_agent(
        name=options.name,
        instructions=options.instructions,
        workspace_root=options.workspace,
        model=options.tier,
        home=home,
        # All of a terminal's agents work for one person.
        share_preferences=True,
        max_steps=options.max_steps,
        config=config,
        checkpoint=checkpoint,
        lease_ttl=_LEASE_SECONDS,
    )


def _copy_memory(source: Memory, copy: Memory) -> None:
    copy.folder.mkdir(parents=True, exist_ok=True)
    for kind in PROMPT_CHARS:
        if (file := source.path(kind)).is_file():
            shutil.copyfile(file, copy.path(kind))


async def _report(options: Options, loaded: SuiteFile, only: str | None) -> Report:
    suite, agent = loaded.suite, loaded.agent
    async with AsyncExitStack() as stack:
        if suite.needs_judge:
            # Not the model of --model or --tier, so that models are compared before the same judge.
            judge = resolve_model(config=load_config(workspace_root=options.workspace))
            stack.push_async_callback(judge.close)
            suite = replace(suite, judge=judge)
        if agent is None:
            options, config = replace(options, instructions=loaded.instructions), _config(options)
            memory = (await stack.enter_async_context(_agent(options, config, MemoryCheckpoint()))).memory
            scratch = stack.enter_context(TemporaryDirectory())

            def agent() -> Agent:
                made = _agent(options, config, MemoryCheckpoint(), Path(mkdtemp(dir=scratch)))
                _copy_memory(memory, made.memory)
                return made

        elif not callable(agent):
            stack.push_async_callback(agent.close, 0)
        return await suite.run(agent, only=only, progress=True)
