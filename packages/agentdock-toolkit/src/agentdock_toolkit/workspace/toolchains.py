"""The places outside the workspace that the programs on PATH need, and no more of the home folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .paths import Workspace, real

SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")))
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "pyvenv.cfg")
_BESIDE_SHIMS = ("bin", "libexec", "plugins", "pyenv.d", "rbenv.d", "version", "versions", "installs")
_NEEDED_BY = {
    "cargo": (".rustup/toolchains", ".rustup/settings.toml", ".cargo/registry"),
    "go": ("go/pkg/mod",),
}
"""What a program keeps under the home folder."""


def toolchains(workspace: Workspace, home: Path) -> dict[Path, Path]:
    """Each place to show in the sandbox, with the real path to mount there."""
    folders = [Path(os.path.normpath(each)) for each in os.get_exec_path() if os.path.isabs(each)]
    # A command can plant links in the workspace, so those are followed to a Python installation only.
    trusted = [folder for folder in folders if not _in_system(folder) and _is_outside(workspace, folder)]
    trusted += [linked for folder in trusted for linked in _linked_from(folder, workspace)]
    environments = [*folders, *trusted, workspace.root / ".venv/bin", workspace.root / "venv/bin"]
    if _is_outside(workspace, Path(sys.executable).parent):
        trusted.append(Path(sys.executable).parent)
    pythons = {base for folder in {*environments, Path(sys.executable).parent} for base in _pythons(folder)}
    trusted += [base for base in pythons if _is_outside(workspace, base)]
    places = {place: source for folder in set(trusted) for place, source in _with_siblings(folder, home)}
    for program, needs in _NEEDED_BY.items():
        if workspace.find_program(program):
            places |= {home / need: real(home / need) for need in needs}
    return {
        place: source
        for place, source in places.items()
        if os.path.exists(source)
        and not any(_in_system(place) or workspace.holds(each) for each in (place, source))
        and not any(whole.is_relative_to(each) for whole in (home, real(home)) for each in (place, source))
    }


def _in_system(path: Path) -> bool:
    return any(map(path.is_relative_to, SYSTEM))


def _is_outside(workspace: Workspace, path: Path) -> bool:
    return not any(workspace.holds(real(each)) for each in (path, *path.parents))


def _with_siblings(folder: Path, home: Path) -> Iterator[tuple[Path, Path]]:
    # Never the whole parent: ~/.local and ~/.cargo hold credentials too.
    source = real(folder)
    siblings = {"bin": _BESIDE_BIN, "shims": _BESIDE_SHIMS}.get(source.name, ())
    if os.path.isdir(source.parent / "pkg/tool"):
        siblings = ("pkg", "src", "lib", "go.env", "VERSION")  # An installation of Go.
    for place in {folder, source}:
        yield place, source
        if source.parent != real(home):
            yield from ((place.parent / name, real(source.parent / name)) for name in siblings)


def _linked_from(folder: Path, workspace: Workspace) -> set[Path]:
    """The `bin` folders that programs link to, as pipx and uv leave them."""
    with suppress(OSError), os.scandir(folder) as entries:
        targets = {real(Path(entry.path)).parent for entry in entries if entry.is_symlink()}
        return {target for target in targets if target.name == "bin" and _is_outside(workspace, target)}
    return set()


def _pythons(folder: Path) -> Iterator[Path]:
    """The `bin` folders of the installation that a virtual environment was made from."""
    if not os.path.isfile(folder.parent / "pyvenv.cfg"):
        return
    program = folder / "python"
    for _ in range(8):
        try:
            program = Path(os.path.normpath(program.parent / os.readlink(program)))
        except OSError:
            break
        if _is_python(program.parent):
            yield program.parent
    with suppress(OSError, ValueError), (folder.parent / "pyvenv.cfg").open() as file:
        for key, _, value in (line.partition("=") for line in file.read(10_000).splitlines()):
            if key.strip() == "home" and _is_python(base := Path(os.path.normpath(value.strip()))):
                yield base


def _is_python(folder: Path) -> bool:
    source = real(folder)
    return folder.is_absolute() and source.name == "bin" and any(source.parent.glob("lib/p*/os.py"))
