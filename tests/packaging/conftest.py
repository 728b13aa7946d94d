import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = Path(shutil.which("uv") or ROOT / ".tools/uv/bin/uv")


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """What `make build` writes. Each wheel is built from its sdist."""
    folder = tmp_path_factory.mktemp("dist")
    call(UV, "build", "--quiet", "--all-packages", "--out-dir", folder, cwd=ROOT)
    return folder


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The git URL of the packages as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "packages", folder / "packages", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m.", cwd=folder)
    return folder.as_uri()


class Newcomer:
    """An empty folder and an empty, activated virtual environment, outside the checkout."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / ".venv/bin"
        call(UV, "venv", "--seed", "--python", sys.executable, self.bin.parent, cwd=folder)
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": os.pathsep.join(map(str, (self.bin, UV.parent, os.environ["PATH"]))),
            "VIRTUAL_ENV": str(self.bin.parent),
            "AGENT_SDK_HOME": str(folder / "home"),
            "PIP_NO_COMPILE": "false",  # pip reads this as "compile: false".
        }

    def run(self, *command, **variables):
        return call(*command, cwd=self.folder, env=self.environment | variables)


@pytest.fixture
def newcomer(tmp_path):
    return Newcomer(tmp_path)
