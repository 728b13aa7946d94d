"""Finds the objects that a langgraph.json names."""

import sys
from contextlib import suppress
from functools import reduce
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from .config import ConfigError


def local_dependencies(folder: Path, dependencies: list[str]) -> list[Path]:
    """Those that are paths. Installing the others is part of a build."""
    paths = [(folder / name).resolve() for name in dependencies if name.startswith((".", "/"))]
    if missing := [path for path in paths if not path.exists()]:
        raise ConfigError(f"dependencies: There is no {missing[0]}.")
    return paths


def add_import_paths(folder: Path, dependencies: list[str]) -> None:
    roots = [folder]
    for path in local_dependencies(folder, dependencies):
        roots += [path, path.parent if (path / "__init__.py").exists() else path / "src"]
    sys.path[:0] = [str(root) for root in dict.fromkeys(roots) if root.is_dir()]


def load(folder: Path, key: str, target: str) -> Any:
    """The object at `file.py:name` or `package.module:name`, which the config has under `key`."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise ConfigError(f'{key}: {target!r} must look like "./file.py:name" or "package.module:name".')
    if place.endswith((".js", ".mjs", ".cjs", ".ts", ".mts", ".cts")):
        raise ConfigError(f"{key}: This server runs Python only.")
    file = (folder / place.replace("\\", "/")).resolve() if place.endswith(".py") else None
    if file and not file.is_file():
        raise ConfigError(f"{key}: There is no file {file}. Give its path from the config's folder.")
    try:
        module = _import_file(file) if file else import_module(place)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            advice = f'Install it, add its folder to dependencies, or name a file, as in "./file.py:{name}"'
            raise ConfigError(f"{key}: There is no module {error.name!r}. {advice}.") from None
        raise ConfigError(f"{key}: Importing {place} raised {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ConfigError(
            f"{key}: {place} has no {name!r}. Put the variable's name after the colon."
        ) from None


def _import_file(file: Path) -> ModuleType:
    """Under the name by which the project's own code would import it, so that it runs only once."""
    roots = [root for root in (Path(entry).resolve() for entry in sys.path) if root in file.parents]
    for root in sorted(roots, key=lambda root: ((root / "__init__.py").exists(), -len(root.parts))):
        name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        found = None
        with suppress(ModuleNotFoundError, ValueError):
            found = None if name.startswith(".") else find_spec(name)
        if found and found.origin and Path(found.origin).resolve() == file:
            return import_module(name)
    name = f"{file.stem}_{sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
