"""Running ripgrep. It narrows a search down; what the model may see is decided on its results."""

import asyncio
import os
import re
import selectors
import subprocess
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

from agentdock import ToolError

from .gitconfig import repository_top
from .globs import Globs
from .paths import Workspace

_MISSING = (
    "This tool needs ripgrep, and `rg` is not on PATH. "
    "Install it with `apt install ripgrep` or `brew install ripgrep`."
)
_ADVICE = "\nConsider enabling"
"""What follows is about flags, which the model can't pass."""


def locate(workspace: Workspace, path: str) -> Path:
    """The file or folder that a search starts from."""
    start = workspace.resolve(path)
    if not os.path.isdir(start) and not os.path.isfile(start):
        raise ToolError(f"{path} is not a file or a folder.")
    return start


def list_files(
    workspace: Workspace, folder: Path, globs: Globs, options: Sequence[str], signal: asyncio.Event
) -> Iterator[list[str]]:
    """Batches of the files that git doesn't ignore and that may match, from the folder. Secrets too."""
    return names(run(workspace, folder, ["--files", *name_filter(globs), *options], signal))


def names(output: Iterable[bytes]) -> Iterator[list[str]]:
    """Batches of the names that ripgrep prints."""
    rest = b""
    for chunk in output:
        whole, _, rest = (rest + chunk).rpartition(b"\0")
        if whole:
            yield os.fsdecode(whole).split("\0")


def name_filter(globs: Globs) -> list[str]:
    """Options that pass over most files that can't match. `--glob` would bring ignored files back."""
    # Whatever ripgrep might read differently from us becomes a wildcard.
    wanted = {re.sub(r"(?:\[.*\]|[^\w.-])+", "*", each[-1]) for each in globs.alternatives}
    return [] if "*" in wanted else [*(f"--type-add=wanted:{name}" for name in wanted), "--type=wanted"]


def run(
    workspace: Workspace,
    folder: Path,
    arguments: Sequence[str],
    signal: asyncio.Event,
    files: Sequence[int] = (),
) -> Generator[bytes, None, None]:
    """The output in chunks. Closing the generator ends the search. ripgrep inherits the open `files`."""
    if (program := workspace.find_program("rg")) is None:
        raise ToolError(_MISSING)
    command = [program, "--no-config", "--no-messages", "--no-ignore-messages", "--null", "--glob=!.git"]
    if repository_top(folder) is None:
        command.append("--no-require-git")
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            [*command, *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            bufsize=0,
            pass_fds=files,
        )
    except (OSError, ValueError) as error:
        raise ToolError(f"The search couldn't start: {getattr(error, 'strerror', error)}.") from None
    with process:
        try:
            complaint = yield from _output(process, signal)
        except BaseException:
            process.kill()
            raise
    if process.returncode < 0:
        raise ToolError(f"ripgrep was ended by signal {-process.returncode}.")
    if process.returncode > 1 and complaint and b"No files were searched" not in complaint:
        raise ToolError(complaint[:2000].decode(errors="replace").partition(_ADVICE)[0].strip())


def _output(process: subprocess.Popen[bytes], signal: asyncio.Event) -> Generator[bytes, None, bytes]:
    assert process.stdout
    assert process.stderr
    complaint = b""
    with selectors.DefaultSelector() as pipes:
        pipes.register(process.stdout, selectors.EVENT_READ)
        pipes.register(process.stderr, selectors.EVENT_READ)
        while pipes.get_map():
            if signal.is_set():
                raise ToolError("The search was stopped.")
            for key, _ in pipes.select(0.1):
                if not (chunk := os.read(key.fd, 1 << 16)):
                    pipes.unregister(key.fileobj)
                elif key.fileobj is process.stdout:
                    yield chunk
                else:
                    complaint += chunk
    return complaint
