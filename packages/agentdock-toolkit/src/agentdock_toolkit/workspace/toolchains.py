"""The places outside the workspace that the programs on PATH need, and no more of the home folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .paths import Workspace, real, route
from .protection import link_target

SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")))
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "pyvenv.cfg")
_BESIDE_SHIMS = ("bin", "libexec", "plugins", "pyenv.d", "rbenv.d", "version", "versions", "installs")
_NEEDED_BY = {
    "cargo": (".rustup/toolchains", ".rustup/settings.toml", ".cargo/registry"),
    "go": ("go/pkg/mod",),
}
"""What a program keeps under the home folder."""
_PYTHONS = {
    "UV_PYTHON_INSTALL_DIR": (".local/share/uv/python", ""),
    "PYENV_ROOT": (".pyenv", "versions"),
    "MISE_DATA_DIR": (".local/share/mise", "installs/python"),
    "ASDF_DATA_DIR": (".asdf", "installs/python"),
}
"""Where the Python of a project's virtual environment may be: a variable, its default, and a folder in it."""


def toolchains(workspace: Workspace, home: Path) -> dict[Path, Path]:
    """Each place to show in the sandbox, with the real path to mount there.

    No file or link in the workspace has a say, since a command could have written it.
    """
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    bins = {Path(os.path.normpath(each)) for each in (*folders, f"{sys.base_prefix}/bin")}
    for find in (_linked_from, _pythons):
        bins = {folder for folder in bins if workspace.is_beyond_reach(folder) and not _in_system(folder)}
        bins |= {found for folder in bins for found in find(folder, workspace)}
    places = {place for folder in bins if workspace.is_beyond_reach(folder) for place in _needs(folder, home)}
    for program, needs in _NEEDED_BY.items():
        if workspace.find_program(program):
            places |= {(home / need, home / need) for need in needs}
    for variable, (default, folder) in _PYTHONS.items():
        pythons = Path(os.environ.get(variable) or home / default, folder)
        places.add((pythons, pythons))
    return {
        place: real(source)
        for place, source in places
        if os.path.exists(source)
        and not _in_system(place)
        and workspace.is_beyond_reach(source)
        and not any(
            whole.is_relative_to(each) for whole in (home, real(home)) for each in (place, real(source))
        )
    }


def _in_system(path: Path) -> bool:
    return any(map(path.is_relative_to, SYSTEM))


def _needs(folder: Path, home: Path) -> Iterator[tuple[Path, Path]]:
    # Never the whole parent: ~/.local and ~/.cargo hold credentials too.
    source = real(folder)
    siblings = {"bin": _BESIDE_BIN, "shims": _BESIDE_SHIMS}.get(source.name, ())
    if os.path.isdir(source.parent / "pkg/tool"):
        siblings = ("pkg", "src", "lib", "go.env", "VERSION")  # An installation of Go.
    for place in {folder, source}:
        yield place, source
        if source.parent != real(home):
            yield from ((place.parent / name, source.parent / name) for name in siblings)


def _linked_from(folder: Path, workspace: Workspace) -> set[Path]:
    """The `bin` folders that programs link to, as pipx and uv leave them."""
    with suppress(OSError), os.scandir(folder) as entries:
        routes = [route(Path(entry.path)) for entry in entries if entry.is_symlink()]
        targets = {each[-1].parent for each in routes if not any(map(workspace.holds, each))}
        return {target for target in targets if target.name == "bin"}
    return set()


def _pythons(folder: Path, workspace: Workspace) -> Iterator[Path]:
    """The `bin` folders of the installation that a virtual environment was made from."""
    config, program = folder.parent / "pyvenv.cfg", folder / "python"
    if not (os.path.isfile(config) and all(map(workspace.is_beyond_reach, (config, program)))):
        return
    for _ in range(8):
        if not (target := link_target(str(program))):
            break
        program = Path(os.path.normpath(program.parent / target))
        yield program.parent
    with suppress(OSError, ValueError), config.open() as file:
        for key, _, value in (line.partition("=") for line in file.read(10_000).splitlines()):
            if key.strip() == "home":
                yield Path(os.path.normpath(value.strip()))
