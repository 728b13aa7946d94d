"""Reads the files that people write by hand, however their editor saved them."""

import json
import os
import re
import stat
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from agentdock_contracts import InvalidArgumentError

from .encoding import Encoding

MAX_BYTES = 1024 * 1024
MAX_YAML_CHARS = 64 * 1024
_MAX_ALIASES = 16
_MAX_YAML_DEPTH = 32
_CUT_TEXT = re.compile(r"[ \t]+#[^\s#]")

_Model = TypeVar("_Model", bound=BaseModel)


class DocumentError(InvalidArgumentError):
    """A configuration, skill, memory or progress file can't be used. The message has the file and cause."""

    code = "invalid_document"

    def __init__(self, source: Path | str, cause: str) -> None:
        super().__init__(printable(f"{source}: {cause}"))


@dataclass(frozen=True, kw_only=True)
class Document:
    """A file's text with `\\n` line ends, and what it takes to save it as it was."""

    text: str = ""
    saved: str = ""
    """The text with its own line ends."""
    encoding: Encoding = field(default_factory=Encoding)

    @classmethod
    def of(cls, file: Path, data: bytes) -> Self:
        encoding = Encoding.of(data) or Encoding()
        try:
            text = encoding.decode(data, "strict")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise DocumentError(
                file, "it isn't UTF-8 text, or UTF-16 with a byte order mark. Save it as UTF-8."
            )
        return cls(text=unix_lines(text), saved=text, encoding=encoding)


def read_document(file: Path) -> Document:
    """The file, which is empty if it doesn't exist."""
    with file_errors(file):
        try:
            # Opening a named pipe would otherwise wait for a writer.
            with open(file, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as stream:
                if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                    raise DocumentError(file, "it isn't a regular file.")
                data = stream.read(MAX_BYTES + 1)
        except FileNotFoundError:
            return Document()
    if len(data) > MAX_BYTES:
        raise DocumentError(file, f"it has more than {MAX_BYTES:,} bytes.")
    return Document.of(file, data)


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def file_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DocumentError(file, f"{error.strerror or error}.") from None


def find_file(folder: Path, *names: str) -> Path | None:
    """The first of these files that the folder has: as it is spelled, or else in another letter case."""
    _, _, present = next(os.walk(folder), ("", [], []))
    spellings = {name.lower(): name for name in sorted(present)}
    found = [name for name in names if name in present] or [spellings.get(name.lower(), "") for name in names]
    return next((folder / name for name in found if name), None)


def parse_json(file: Path, text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats) if text.strip() else None
    except ValueError as error:
        raise DocumentError(file, f"it isn't valid JSON. {error}.") from None
    except RecursionError:
        raise DocumentError(file, "it is nested too deeply.") from None


def parse_yaml(file: Path, text: str, *, prose: bool = False) -> Any:
    """With `prose`, a value such as `Fix issue #12` is refused, as YAML would drop its end as a comment."""
    if len(text) > MAX_YAML_CHARS:
        raise DocumentError(file, f"it has more than {MAX_YAML_CHARS:,} characters of YAML.")
    try:
        try:
            return _load_yaml(text, prose)
        except yaml.YAMLError:
            # YAML forbids tabs as indentation, and editors insert them all the same.
            return _load_yaml(text.expandtabs(4), prose)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DocumentError(file, f"it isn't valid YAML{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML lets the last three out for a value that doesn't fit its tag.
        raise DocumentError(file, f"it isn't valid YAML: {str(error).splitlines()[0]}.") from None


def validated(kind: type[_Model], source: Path | str, data: object) -> _Model:
    """`data` as that model. The error names each wrong key, and no value, which may be a secret."""
    try:
        return kind.model_validate({} if data is None else data)
    except ValidationError as invalid:
        problems = [_problem(error["loc"], error["type"], error["msg"]) for error in invalid.errors()[:5]]
        raise DocumentError(source, " ".join(problems)) from None


def printable(text: str) -> str:
    """A message may quote a stranger's file, whose escape sequences must not reach a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _problem(path: tuple[str | int, ...], kind: str, message: str) -> str:
    key = ".".join(map(str, path))
    if kind == "extra_forbidden":
        return f"{key} is not a known key."
    if kind == "model_type":
        return f"{key or 'it'} must be a mapping of keys to values."
    message = message.removeprefix("Value error, ")
    return f"{key}: {message}." if key else f"{message}."


def _load_yaml(text: str, prose: bool) -> Any:
    depth = aliases = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > _MAX_YAML_DEPTH or aliases > _MAX_ALIASES:
            raise ValueError(f"it has more than {_MAX_YAML_DEPTH} levels or {_MAX_ALIASES} aliases")
        plain = prose and isinstance(event, yaml.ScalarEvent) and not event.style
        if plain and (end := event.end_mark) and _CUT_TEXT.match(text, end.index):
            raise ValueError(
                f"the # in line {end.line + 1} starts a comment. Quote the text, or put a space after #"
            )
    return yaml.load(text, _Loader)


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        _without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Both parsers would silently drop the first of two values."""
    pairs = list(pairs)
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return mapping
