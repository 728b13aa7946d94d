"""The command's options."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from ..guards import MAX_BODY_BYTES
from ..settings import Settings

_COMMANDS = {
    "dev": "Serve from a SQLite file beside the config, and reload when the code changes.",
    "start": "Serve from a database that other replicas may share.",
    "worker": "Do background runs, crons and webhooks. With --port, also answer /ok and /ready.",
}


def parse_arguments(arguments: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(prog="agentdock-server", description="Serves the graphs of a langgraph.json.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _COMMANDS.items():
        _add_options(commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False), name)
    return parser.parse_args(arguments)


def _add_options(parser: ArgumentParser, command: str) -> None:
    def add(flag: str, about: str, **options: object) -> None:
        shown = " Default: %(default)s." if options.get("default") else ""
        parser.add_argument(flag, help=about + shown, **options)  # type: ignore[arg-type]

    settings, port = Settings(), {"dev": 2024, "start": 8123, "worker": None}[command]
    grace = 2 if command == "dev" else 25
    add("--config", "The project.", type=lambda text: Path(text).absolute(), default="langgraph.json")
    add("--host", "The address to listen on.", default="127.0.0.1")
    add("--port", "0 picks a free one.", type=_between(int, 0, 65_535), default=port)
    add("--database", "Or AGENTDOCK_DATABASE_URL: sqlite, postgresql, mongodb or redis.", metavar="URL")
    add("--queue", "Or AGENTDOCK_QUEUE_URL: PostgreSQL, for workers to take runs from.", metavar="URL")
    add("--concurrency", "Background runs at once.", type=_between(int, 1), default=settings.concurrency)
    add(
        "--max-foreground-runs",
        "Runs made with stream or wait at once.",
        type=_between(int, 1),
        default=settings.max_foreground_runs,
    )
    add("--grace", "Seconds for runs to finish at shutdown.", type=_between(float, 0), default=grace)
    add(
        "--lease-ttl",
        "Seconds until a dead process's runs go on.",
        type=_between(float, 1),
        default=settings.lease_ttl,
    )
    add("--max-body-bytes", "The largest request.", type=_between(int, 1), default=MAX_BODY_BYTES)
    add(
        "--allow-host",
        "Another Host to accept on loopback, or *.",
        action="append",
        default=[],
        metavar="NAME",
    )
    add("--allow-unauthenticated", "Listen beyond loopback with no auth.", action="store_true")
    add(
        "--log-level",
        "info logs each request.",
        choices=["debug", "info", "warning", "error"],
        default="warning",
    )
    if command == "dev":
        add("--no-reload", "Don't watch for changes.", action="store_false", dest="reload")
        add("--no-browser", "Always so. Scripts for `langgraph dev` pass it.", action="store_true")


def _between(kind: type[int] | type[float], low: int, high: int = 10**12) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise ArgumentTypeError(f"{text} isn't between {low} and {high:,}")
        return kind(text)

    return number
