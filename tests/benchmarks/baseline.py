"""An earlier commit of Agentdock as a contender, on the same Python and libraries as this one."""

import compileall
import os
import subprocess
from pathlib import Path

from .script import check

_ROOT = Path(__file__).parents[2]


def environment_for(commit):
    """The variables under which a process imports that commit's packages in place of the installed ones."""
    git = ["git", "-C", _ROOT]
    name = subprocess.check_output([*git, "rev-parse", "--verify", f"{commit}^{{commit}}"], text=True).strip()
    folder = _ROOT / ".tools" / "bench-baselines" / name
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output([*git, "archive", name, "packages"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    sources = sorted(folder.glob("packages/*/src"))
    for source in sources:
        compileall.compile_dir(source, quiet=1)
    return {"PYTHONPATH": os.pathsep.join(map(str, sources))}


async def check_source(job):
    """Otherwise this code might be compared with itself."""
    import agentdock

    check("the baseline's own code is imported", "bench-baselines" in agentdock.__file__, True)
