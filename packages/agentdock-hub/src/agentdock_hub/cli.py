"""The `agentdock-hub` command."""

import asyncio
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from getpass import getpass
from pathlib import Path

import uvicorn

from agentdock_checkpoint import CheckpointAdapter, CheckpointError, open_checkpoint
from agentdock_contracts import AgentDockError

from .hub import Hub
from .projects import EVERY
from .serving import serve

_DEFAULT_FILE = Path(".agentdock/hub.sqlite")


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        if options.action in ("add", "password"):
            options.password = _read_password()
        with asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner:
            runner.run(_run(options, _checkpoint(options.database)))
    except (AgentDockError, CheckpointError, ImportError, ValueError) as error:
        sys.exit(f"agentdock-hub: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


async def _run(options: Namespace, checkpoint: CheckpointAdapter) -> None:
    days = options.keep_days
    async with Hub(checkpoint, retention=None if days is None else days * 86_400) as hub:
        match options.command, options.action:
            case "serve", _:
                await serve(hub, host=options.host, port=options.port, allowed_hosts=options.allow_host)
            case "keys", "create":
                print(await hub.keys.create(options.project))
            case "keys", "list":
                for key in await hub.keys.list():
                    print(key.id, f"{key.created_at:%Y-%m-%dT%H:%M:%SZ}", key.project, sep="\t")
            case "keys", "revoke":
                await hub.keys.revoke(options.id)
            case "reviewers", "add":
                await hub.reviewers.add(options.name, options.password, projects=options.projects)
            case "reviewers", "password":
                await hub.reviewers.update(options.name, password=options.password)
            case "reviewers", "projects":
                await hub.reviewers.update(options.name, projects=options.projects)
            case "reviewers", "list":
                for reviewer in await hub.reviewers.list():
                    print(reviewer.name, ",".join(reviewer.projects), sep="\t")
            case "reviewers", "remove":
                await hub.reviewers.remove(options.name)


def _checkpoint(url: str | None) -> CheckpointAdapter:
    if url := url or os.environ.get("AGENTDOCK_HUB_DATABASE_URL"):
        return open_checkpoint(url)
    try:
        _DEFAULT_FILE.parent.mkdir(exist_ok=True)
        (_DEFAULT_FILE.parent / ".gitignore").write_text("*\n")
        if not _DEFAULT_FILE.exists():
            _DEFAULT_FILE.touch(mode=0o600)
    except OSError as error:
        raise ValueError(f"Can't make {_DEFAULT_FILE}: {error.strerror}. Give --database URL.") from None
    return open_checkpoint(f"sqlite:///{_DEFAULT_FILE}")


def _read_password() -> str:
    """Never an argument, which other users of the machine could read."""
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    if (password := getpass()) != getpass("The same again: "):
        raise ValueError("The passwords differ.")
    return password


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="agentdock-hub", description="A dashboard for agents' sessions and approvals."
    )
    parser.set_defaults(action=None, keep_days=None)
    commands = parser.add_subparsers(dest="command", required=True)
    database = ArgumentParser(add_help=False)
    about = f"any adapter's URL (default: $AGENTDOCK_HUB_DATABASE_URL, or SQLite in {_DEFAULT_FILE})"
    database.add_argument("--database", metavar="URL", help=about)

    serving = commands.add_parser("serve", parents=[database], help="run the hub")
    serving.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    serving.add_argument("--port", type=int, default=3000, help="default: %(default)s")
    about = "a name by which the hub is reached, as through a proxy; repeatable"
    serving.add_argument("--allow-host", action="append", default=[], metavar="NAME", help=about)
    about = "delete sessions that have been at rest for longer (default: keep all)"
    serving.add_argument("--keep-days", type=int, metavar="DAYS", help=about)

    keys = commands.add_parser("keys", help="manage projects' API keys").add_subparsers(
        dest="action", required=True
    )
    keys.add_parser("create", parents=[database], help="print a new key").add_argument("project")
    keys.add_parser("list", parents=[database], help="print each key's id, time and project")
    keys.add_parser("revoke", parents=[database], help="refuse a key from now on").add_argument("id")

    reviewers = commands.add_parser("reviewers", help="manage accounts").add_subparsers(
        dest="action", required=True
    )
    reviewers.add_parser("list", parents=[database], help="print each reviewer's name and projects")
    for action, about in {
        "add": "make an account, with a password from the terminal or standard input",
        "password": "replace a password, and end that reviewer's sign-ins",
        "projects": "replace the projects that a reviewer sees",
        "remove": "delete an account, and end its sign-ins",
    }.items():
        command = reviewers.add_parser(action, parents=[database], help=about)
        command.add_argument("name")
        if action in ("add", "projects"):
            group = command.add_mutually_exclusive_group(required=True)
            group.add_argument(
                "--project", dest="projects", action="append", metavar="NAME", help="repeatable"
            )
            group.add_argument("--all-projects", dest="projects", action="store_const", const=[EVERY])
    return parser
