"""Fails on a difference that docs/server-differences.md doesn't list, and on a listed one that is gone."""

import json
import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import httpx

from support.launching import AgentdockServer, LangGraphDev

from .recorder import Recorder
from .scenario import PARTS

HERE = Path(__file__).parent
ABSENT = "(absent)"


def record(server):
    seen = {}
    with server, httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        for part in PARTS:
            part(recorder := Recorder(http))
            seen |= {f"{part.__name__}/{label}": value for label, value in recorder.seen.items()}
    return seen


def differences(theirs, ours, path):
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in {**theirs, **ours}:
            yield from differences(theirs.get(key, ABSENT), ours.get(key, ABSENT), f"{path}/{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for pair in zip(theirs, ours, strict=True):
            yield from differences(*pair, path)
    elif theirs != ours:
        yield path.lstrip("/"), theirs, ours


def listed():
    """The patterns in the last column of the page's tables."""
    page = (HERE.parents[2] / "docs/server-differences.md").read_text()
    cells = [line.rsplit("|", 2)[1] for line in page.splitlines() if line.startswith("|")]
    return [pattern for cell in cells for pattern in re.findall("`([^`]*/[^`]*)`", cell)]


def main():
    project, environment = HERE / "project", {"PYTHONPATH": HERE.parents[1]}
    theirs = record(LangGraphDev(project, **environment))
    ours = record(AgentdockServer(project, "dev", "--no-reload", **environment))
    found, patterns = {path: pair for path, *pair in differences(theirs, ours, "")}, listed()
    unlisted = [path for path in found if not any(fnmatchcase(path, pattern) for pattern in patterns)]
    gone = [pattern for pattern in patterns if not any(fnmatchcase(path, pattern) for path in found)]
    for path in unlisted:
        print(path, *[json.dumps(value)[:1500] for value in found[path]], sep="\n    ")
    same = sum(theirs[label] == ours.get(label) for label in theirs)
    print(f"{same} of {len(theirs)} observations are equal. {len(unlisted)} differences aren't listed.")
    if gone:
        print("Listed, and no longer seen:", *gone, sep="\n    ")
    sys.exit(bool(unlisted or gone))


main()
