"""The manual's code runs, and its links lead somewhere."""

import ast
import asyncio
import inspect
import json
import re
import sys
import threading
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from sybil import Document
from sybil.evaluators.python import pad
from sybil.parsers.markdown import CodeBlockParser

from support.databases import Places
from support.hub import HubServer
from support.provider import Call

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    page for pattern in ("README.md", "packages/*/README.md", "docs/**/*.md") for page in ROOT.glob(pattern)
)
SERVERS = {"POSTGRES_URL": "postgres", "MONGODB_URL": "mongodb", "REDIS_URL": "redis"}


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return list(Document.parse(str(page), CodeBlockParser("python")))


def example_of(schema, root=None):
    """A value that fits a plain JSON Schema."""
    root = root or schema
    if "$ref" in schema:
        return example_of(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return example_of(choices[0], root)
    if values := [schema["const"]] if "const" in schema else schema.get("enum") or schema.get("examples"):
        return values[0]
    match schema.get("type"):
        case "object":
            return {key: example_of(schema["properties"][key], root) for key in schema.get("required", ())}
        case "array":
            return [example_of(schema.get("items", {}), root)] * schema.get("minItems", 1)
        case "integer" | "number":
            return max(schema.get("minimum", 25), min(25, schema.get("maximum", 25)))
        case "boolean":
            return True
    return "A17"


def answer(body):
    """Calls the first tool after a user's message. Otherwise gives text, or the JSON that is asked for."""
    last = (body.get("messages") or body["input"])[-1]
    from_user = last.get("role") == "user" and "tool_result" not in json.dumps(last)
    tool = next((each.get("function", each) for each in body.get("tools", ())), {})
    if from_user and (schema := tool.get("parameters") or tool.get("input_schema")):
        return Call(tool["name"], example_of(schema))
    wanted = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format", {})
    return json.dumps(example_of(wanted["schema"])) if "schema" in wanted else "Here is your answer."


@pytest.fixture
def hub():
    """The settings of a real hub, whose reviewer approves everything."""

    def review():
        while not done.wait(0.1):
            for change in reviewer.pending(0):
                reviewer.decide(change, approved=True)

    with HubServer() as server:
        reviewer, done = server.reviewer(), threading.Event()
        (thread := threading.Thread(target=review)).start()
        yield {"AGENTDOCK_API_KEY": server.key(), "AGENTDOCK_BASE_URL": server.url}
        done.set()
        thread.join()


@pytest.fixture
def places(monkeypatch):
    """Servers for one page alone, because a page uses the default schema or names its own."""
    for kind in SERVERS.values():
        monkeypatch.delenv(f"AGENTDOCK_TEST_{kind.upper()}_URL", raising=False)
    with Places() as places:
        yield places


@pytest.fixture
def run(provider, request, monkeypatch, tmp_path):
    """Runs a page's blocks in order, as one script in an empty folder."""

    def run(page):
        provider.script = answer
        environment = provider.env | {"AGENT_SDK_HOME": str(tmp_path / "home")}
        for variable, kind in SERVERS.items():
            if any(variable in block.parsed for block in blocks(page)):
                environment[variable] = request.getfixturevalue(kind).server_url
        if any("AgentDockHub" in block.parsed for block in blocks(page)):
            environment |= request.getfixturevalue("hub")
        for variable, value in environment.items():
            monkeypatch.setenv(variable, value)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            for block in blocks(page):
                source = pad(block.parsed, block.line + block.parsed.line_offset)
                code = compile(source, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                # A block with no top-level `await` runs outside the loop, so it may block or start its own.
                outcome = eval(code, vars(script))
                if inspect.iscoroutine(outcome):
                    runner.run(outcome)
        return script

    return run


def broken_links(page):
    def tokens(path):
        return MarkdownIt().enable("table").parse(path.read_text())

    def anchors(path):
        flat = tokens(path)
        titles = [flat[at + 1].content for at, token in enumerate(flat) if token.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    def works(link):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists():
            return False
        return not link.fragment or target.suffix != ".md" or unquote(link.fragment) in anchors(target)

    inline = [child for token in tokens(page) for child in token.children or ()]
    links = [urlsplit(url) for token in inline if (url := token.attrGet("href") or token.attrGet("src"))]
    return [link.geturl() for link in links if not link.scheme and not works(link)]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name)
def test_code_runs(run, page):
    run(page)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_lead_somewhere(page):
    assert broken_links(page) == []


def write_page(folder, *sources):
    page = folder / "page.md"
    page.write_text("\n".join(f"```python\n{source}\n```\n" for source in sources))
    return page


def test_blocks_share_names_and_a_loop_and_may_run_as_scripts(run, tmp_path):
    page = write_page(
        tmp_path,
        "import asyncio\nasync def main():\n    return asyncio.get_running_loop()\nfirst = await main()",
        "if __name__ == '__main__':\n    own = asyncio.run(main())",
        "last = await main()",
    )
    script = run(page)
    assert script.first is script.last is not script.own


def test_a_failing_block_is_reported_at_its_line(run, tmp_path):
    page = write_page(tmp_path, "import asyncio", "await asyncio.sleep(0)\n1 / 0")
    with pytest.raises(ZeroDivisionError) as failure:
        run(page)
    place = failure.traceback[-1]
    assert (place.path, page.read_text().splitlines()[place.lineno]) == (page, "1 / 0")


def test_missing_files_and_headings_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`, c\n[1](#a-b-c) [2](page.md#d) [3](gone.md) `[4](code.md)` [5](https://a.example)"
    )
    assert broken_links(page) == ["page.md#d", "gone.md"]
