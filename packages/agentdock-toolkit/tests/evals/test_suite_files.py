import json
import sys

import pytest
import yaml

from agentdock_toolkit import DocumentError
from agentdock_toolkit.evals import load_suite

SUITE = """\
instructions: Be brief.
concurrency: 2
timeout: 30s
cases:
    - name: café
      prompt: |
          Two
          lines
      approve: [shell]
      expect:
          - contains: {text: Paris, ignoreCase: true}
          - not_contains: >
                a secret
          - calls_tool: {name: grep, times: 2}
          - calls_tools_in_order: [grep, shell]
          - {maxSteps: 3, judged: It is kind.}
"""
NAMES = [
    "contains 'Paris'",
    "doesn't contain 'a secret'",
    "calls grep 2 time(s)",
    "calls grep, then shell",
    "takes at most 3 steps",
    "is judged: It is kind.",
]


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("geo.yaml", SUITE.encode()),
        ("geo.yml", SUITE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("geo.yaml", SUITE.encode("utf-16")),
        ("geo.yaml", SUITE.replace("    ", "\t").encode()),
        ("geo.json", json.dumps(yaml.safe_load(SUITE), indent="\t").encode("utf-8-sig")),
    ],
    ids=["plain", "bom-crlf", "utf-16", "tabs", "json"],
)
def test_a_suite_is_the_same_however_it_was_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    loaded = load_suite(tmp_path / name)
    suite, [case] = loaded.suite, loaded.suite.cases
    assert (suite.name, suite.concurrency, suite.timeout, loaded.instructions) == (
        "geo",
        2,
        "30s",
        "Be brief.",
    )
    assert (case.name, case.prompt, case.approve) == ("café", "Two\nlines\n", ["shell"])
    assert [check.name for check in case.expect] == NAMES


def test_text_that_yaml_would_cut_at_a_number_sign_is_refused(tmp_path):
    (file := tmp_path / "suite.YAML").write_text("# é😀\n" + case("\n    contains: order #12"))
    with pytest.raises(DocumentError, match="# in line 6 starts a comment"):
        load_suite(file)
    file.write_text(case("\n    contains: 'order #12' #quoted\n    equals: a # spaced"))
    assert load_suite(file).suite.cases[0].expect[0].name == "contains 'order #12'"


def test_the_cases_of_a_file_take_turns_in_their_workspace(tmp_path):
    (file := tmp_path / "suite.yaml").write_text(case("{contains: a}"))
    assert load_suite(file).suite.concurrency == 1


def case(expect):
    return f"cases:\n- name: one\n  prompt: Hi\n  expect: {expect}"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("s.yaml", "", "cases: Field required"),
        ("s.yaml", "cases: []", "one or more cases"),
        ("s.yaml", "cases: [", "isn't valid YAML"),
        ("s.yaml", case("[]"), "needs a list of checks"),
        ("s.yaml", case("{contians: a}"), "in case 'one': There is no check 'contians'"),
        ("s.yaml", case("{contains: no}"), "Put text in quotes"),
        ("s.yaml", case("{contains: 1.10}"), "Put text in quotes"),
        ("s.yaml", case("{contains: [a, b]}"), "too many positional arguments"),
        ("s.yaml", case("{contains: a, contains: b}"), "given twice"),
        ("s.yaml", case("{contains: {text: a, case: no}}"), "unexpected keyword argument 'case'"),
        ("s.yaml", case("{contains: a}\n  timout: 1s"), "timout is not a known key"),
        ("s.yaml", case("{contains: a}\ntimeout: soon"), "is no duration"),
        ("s.txt", "", "ends in .yaml"),
        ("s.py", "", "must set suite"),
        ("s.py", "\n1 / 0", "line 2 raised ZeroDivisionError"),
        ("s.py", "raise SystemExit(0)", "raised SystemExit"),
        ("s.py", "suite = (", "raised SyntaxError"),
    ],
)
def test_a_wrong_file_is_named_with_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(DocumentError) as refusal:
        load_suite(tmp_path / name)
    assert str(refusal.value).startswith(str(tmp_path / name))
    assert cause in str(refusal.value)


def test_a_python_suite_imports_its_neighbours(tmp_path):
    (tmp_path / "suite_neighbour.py").write_text("CITY = 'Paris'")
    text = (
        "from suite_neighbour import CITY\r\nfrom agentdock_toolkit.evals import *\r\n"
        "suite = Suite(name=CITY, cases=[Case(name='a', prompt='?', expect=[contains(CITY)])])\r\n"
    )
    (tmp_path / "s.py").write_bytes(text.encode("utf-8-sig"))
    loaded = load_suite(tmp_path / "s.py")
    assert (loaded.suite.name, loaded.agent) == ("Paris", None)
