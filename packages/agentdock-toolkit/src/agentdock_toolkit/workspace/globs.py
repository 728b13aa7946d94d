"""Glob patterns over relative paths, matched a name at a time so that no pattern can backtrack for long."""

import fnmatch
import re
from collections.abc import Iterable
from functools import lru_cache

MAX_ALTERNATIVES = 256
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Globs:
    """Patterns with `*`, `?`, `[a-z]`, `{a,b}` and `**`. One without a slash matches a name at any depth."""

    def __init__(self, patterns: Iterable[str], *, ignore_case: bool = False) -> None:
        self.alternatives = [_split(each) for pattern in patterns for each in _expand(pattern)]
        """The names in each pattern, after its braces are expanded."""
        self._flags = re.IGNORECASE if ignore_case else re.NOFLAG
        self.names_in = lru_cache(maxsize=4096)(self._names_in)
        """An expression for the names that match in a folder."""

    def match(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return self.names_in(folder).match(name) is not None

    def _names_in(self, folder: str) -> re.Pattern[str]:
        folders = folder.split("/") if folder else []
        names = tuple(each[-1] for each in self.alternatives if self._leads_to(each[:-1], folders))
        return _compile(names, self._flags)

    def _leads_to(self, patterns: list[str], folders: list[str]) -> bool:
        depths = {0}
        for pattern in patterns:
            if pattern == "**":
                depths = set(range(min(depths), len(folders) + 1))
            else:
                match = _compile((pattern,), self._flags).match
                depths = {depth + 1 for depth in depths if depth < len(folders) and match(folders[depth])}
            if not depths:
                return False
        return len(folders) in depths


@lru_cache(maxsize=512)
def _compile(names: tuple[str, ...], flags: re.RegexFlag) -> re.Pattern[str]:
    # Brackets also stand for themselves, as in `app/[id]/page.tsx`.
    readings = {each for name in names for each in (name.replace("[^", "[!"), name.replace("[", "[[]"))}
    return re.compile("|".join(map(fnmatch.translate, readings)) or "(?!)", flags)


def _expand(pattern: str) -> list[str]:
    waiting, expanded = [pattern], []
    while waiting:
        if braces := _BRACES.search(each := waiting.pop()):
            waiting += [each[: braces.start()] + word + each[braces.end() :] for word in braces[1].split(",")]
        else:
            expanded.append(each)
        if len(waiting) + len(expanded) > MAX_ALTERNATIVES:
            raise ValueError(f"The braces of a pattern may give at most {MAX_ALTERNATIVES} alternatives.")
    return expanded


def _split(pattern: str) -> list[str]:
    names = [name for name in pattern.split("/") if name not in ("", ".")]
    if "/" not in pattern.rstrip("/") or not names:
        names.insert(0, "**")
    return [*names, "*"] if names[-1] == "**" or pattern.endswith("/") else names
