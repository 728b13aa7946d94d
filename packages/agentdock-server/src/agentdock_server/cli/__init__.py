"""The `agentdock-server` command."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from watchfiles import PythonFilter, run_process

from ..project.config import read_config
from ..project.loading import binding_entry
from ..project.targets import local_dependencies
from .arguments import parse_arguments
from .process import check_exposure, listen, reporting_faults, run


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    if options.command == "dev" and options.reload:
        _reload(options)
    else:
        run(options)


def _reload(options: Namespace) -> None:
    """Serve from a child process, which is replaced whenever the project's code or settings change."""
    # A wrong command ends here. Later, a child that fails leaves this process waiting for the next edit.
    with reporting_faults():
        config = read_config(options.config)
        folders = {options.config.parent, *local_dependencies(options.config.parent, config.dependencies)}
        check_exposure(options, config)
        binding_entry()
        with listen(options) as trial:
            options.port = trial.getsockname()[1]
    files = [options.config.name, *([Path(config.env).name] if isinstance(config.env, str) else [])]
    run_process(
        *folders,
        target=run,
        args=(options,),
        watch_filter=PythonFilter(extra_extensions=files),
        callback=lambda _: print("Reloading.", file=sys.stderr),
        sigint_timeout=int(options.grace) + 10,
    )
