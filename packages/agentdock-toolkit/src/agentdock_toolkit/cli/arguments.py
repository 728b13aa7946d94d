"""The command line. The runtime is imported only once it has been read, so `--help` is quick."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from .options import Options

_PROGRAM = "agentdock-agent"
_EPILOG = f"""\
{_PROGRAM} eval FILE runs a suite of cases. {_PROGRAM} trust trusts the workspace's configuration file.

Exit codes: 0 completed, 1 failed, 2 wrong arguments or setup, 3 waits for approval, 130 stopped."""


class Tier(StrEnum):
    fast = "fast"
    standard = "standard"
    reasoning = "reasoning"
    powerful = "powerful"


Workspace = Annotated[
    Path, typer.Option("--workspace", "-w", exists=True, file_okay=False, help="The folder to work in.")
]
Name = Annotated[str, typer.Option(help="The agent's name, which selects its memory and conversations.")]
TierOption = Annotated[Tier, typer.Option(help="The tier of model.")]
Model = Annotated[str | None, typer.Option("--model", "-m", help="The provider's name for a model to use.")]
MaxSteps = Annotated[int | None, typer.Option(min=1, help="Model calls in a run: 25, unless configured.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the tracebacks of failures.")]


def ask(
    prompt: Annotated[
        list[str] | None,
        typer.Argument(help="Run this once. A lone - stands for standard input. Put -- before a dash."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--continue", "-c", help="Continue the last conversation, also after a crash.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the run's events, one to a line.")] = False,
    workspace: Workspace = Path(),
    name: Name = "agent",
    instructions: Annotated[str | None, typer.Option(help="Added to the system prompt.")] = None,
    tier: TierOption = Tier.standard,
    model: Model = None,
    max_steps: MaxSteps = None,
    verbose: Verbose = False,
) -> None:
    """Chat with an agent that works in this folder, or give it one prompt."""
    # As a prompt, `--json eval suite.yaml` would run no case, and exit with 0.
    if prompt and prompt[0] in ("eval", "trust") and "--" not in sys.argv:
        raise typer.BadParameter(f"Put {prompt[0]} before the options, or else -- before the prompt.")
    from . import commands, process

    options = Options(
        workspace=workspace,
        name=name,
        instructions=instructions,
        tier=tier.value,
        model=model,
        max_steps=max_steps,
    )
    with process.reporting(verbose=verbose):
        raise SystemExit(commands.ask(options, prompt or [], resume=resume, json=json))


def evaluate(
    file: Annotated[Path, typer.Argument(help="A suite in YAML, JSON or Python.")],
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    only: Annotated[str | None, typer.Option(help="Run only the case with this name.")] = None,
    workspace: Workspace = Path(),
    name: Name = "agent",
    tier: TierOption = Tier.standard,
    model: Model = None,
    max_steps: MaxSteps = None,
    verbose: Verbose = False,
) -> None:
    """Run a suite of cases. The exit code is 0 if all pass, 1 if one fails, and 2 if the suite is wrong."""
    from . import commands, process

    options = Options(workspace=workspace, name=name, tier=tier.value, model=model, max_steps=max_steps)
    with process.reporting(verbose=verbose):
        raise SystemExit(commands.evaluate(options, file, only=only, json=json))


def trust(
    workspace: Workspace = Path(),
    yes: Annotated[bool, typer.Option("--yes", help="Trust it without being asked.")] = False,
) -> None:
    """Show what the workspace's configuration file would loosen, and let it apply until the file changes."""
    from . import commands, process

    with process.reporting(verbose=False):
        raise SystemExit(commands.trust(workspace, yes=yes))


def main() -> None:
    """Run `agentdock-agent`. Any first word but a command's name begins a prompt."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    match sys.argv[1:]:
        case ["eval" | "trust" as name, *arguments]:
            app.command()(evaluate if name == "eval" else trust)
            app(arguments, prog_name=f"{_PROGRAM} {name}")
        case arguments:
            app.command(epilog=_EPILOG)(ask)
            app(arguments, prog_name=_PROGRAM)
