"""What is shipped, and what importing it loads."""

import subprocess
import sys
import tarfile
import zipfile
from email import message_from_bytes
from importlib import metadata
from pathlib import Path

import pytest
from packaging.metadata import Metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PACKAGES = sorted(project.parent for project in ROOT.glob("packages/*/pyproject.toml"))


def test_each_package_builds_a_typed_wheel_that_pins_the_others(dist):
    versions, pins = set(), set()
    for package in PACKAGES:
        module, source = package.name.replace("-", "_"), package / "src"
        (path,) = dist.glob(f"{module}-*.whl")
        with zipfile.ZipFile(path) as wheel:
            shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
            (about,) = [name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")]
            about = message_from_bytes(wheel.read(about))
        files = [file for file in source.rglob("*") if file.is_file() and file.suffix != ".pyc"]
        assert shipped == {file.relative_to(source).as_posix() for file in files} | {f"{module}/py.typed"}
        versions.add(about["Version"])
        needs = map(Requirement, about.get_all("Requires-Dist", ()))
        pins |= {str(need.specifier) for need in needs if need.name.startswith("agentdock")}

    (version,) = versions
    assert pins == {f"=={version}"}


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_a_wheel_and_an_sdist_carry_the_licence_the_readme_and_metadata(dist, package):
    stem, licence = package.name.replace("-", "_"), (ROOT / "LICENSE").read_bytes()
    (wheel,), (sdist,) = dist.glob(f"{stem}-*.whl"), dist.glob(f"{stem}-*.tar.gz")
    release = sdist.name.removesuffix(".tar.gz")
    with zipfile.ZipFile(wheel) as wheel, tarfile.open(sdist) as sdist:
        assert wheel.read(f"{release}.dist-info/licenses/LICENSE") == licence
        assert sdist.extractfile(f"{release}/LICENSE").read() == licence
        about = Metadata.from_email(wheel.read(f"{release}.dist-info/METADATA"))

    assert (about.license_expression, str(about.requires_python)) == ("MIT", ">=3.11")
    assert about.summary
    assert about.description == (package / "README.md").read_text()
    assert [need.name for need in about.requires_dist or () if not need.specifier] == []


def loaded_by(module):
    """The distributions that a new interpreter loads for `import module`."""
    code = f"import sys; before = set(sys.modules); import {module}; print(*sys.modules.keys() - before)"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    owners = metadata.packages_distributions()
    tops = {name.partition(".")[0] for name in names if not name.startswith("_sysconfigdata")}
    return {
        canonicalize_name(owner) for top in tops - sys.stdlib_module_names for owner in owners.get(top, [top])
    }


def with_dependencies(name):
    needs = map(Requirement, metadata.requires(name) or ())
    required = [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return {canonicalize_name(name)}.union(*map(with_dependencies, required))


def test_contracts_load_only_pydantic():
    assert loaded_by("agentdock_contracts") - with_dependencies("pydantic") == {"agentdock-contracts"}


def test_the_runtime_loads_no_provider_sdk_or_extra():
    sdks = {
        "anthropic",
        "ollama",
        "openai",
        "langchain-anthropic",
        "langchain-ollama",
        "langchain-openai",
        "mcp",
    }
    loaded = loaded_by("agentdock")
    assert "agentdock-models" in loaded
    assert loaded & sdks == set()
