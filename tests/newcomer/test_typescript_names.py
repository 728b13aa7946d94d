"""Each Python name on the page of TypeScript names exists, with the arguments that the page gives it."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "typescript-names.md"
SECTIONS = {text.partition("\n")[0].strip("`"): text for text in PAGE.read_text().split("\n## ")[1:]}


def python_column(section):
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    return [code for cell in cells for code in re.findall("`([^`]+)`", cell)]


def exports(section):
    sentence = re.search(r"Import from (.*?)\.\s", section, re.DOTALL)[1]
    modules = [import_module(name) for name in re.findall(r"`(agentdock[\w.]*)`", sentence)]
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def fields(kind):
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    return {*getattr(kind, "model_fields", ()), *getattr(kind, "__optional_keys__", ())}


def arguments(function):
    names = fields(function)
    for parameter in inspect.signature(function).parameters.values():
        unpacked = get_origin(parameter.annotation) is Unpack
        names |= fields(get_args(parameter.annotation)[0]) if unpacked else {parameter.name}
    return names


def resolves(code, known):
    name, member, given = re.fullmatch(r"(\w+)(?:\.(\w+))?(?:\((.*)\))?", code).groups()
    if name not in known:
        return False
    if member and not hasattr(known[name], member):
        return member in fields(known[name]) and given is None
    found = getattr(known[name], member) if member else known[name]
    return not given or set(re.findall(r"\w+", given)) <= arguments(found)


@pytest.mark.parametrize(
    "package", ["@agentdock-ai/agentdock", "agentdock", "@skein-js/langgraph", "@agntk/core", "agentdock-sdk"]
)
def test_every_python_name_resolves(package):
    codes, known = python_column(SECTIONS[package]), exports(SECTIONS[package])
    assert codes
    assert [code for code in codes if not resolves(code, known)] == []


@pytest.mark.parametrize(
    "code", ["defineTool", "AgentDock.getTool", "RunResult.runId", "AgentDock.run(steps=)"]
)
def test_a_wrong_name_or_argument_is_noticed(code):
    assert not resolves(code, exports(SECTIONS["agentdock"]))
