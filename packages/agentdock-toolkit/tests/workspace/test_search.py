import os
import sys

import pytest

from agentdock_toolkit.workspace import code_tools, preview, search_tools


@pytest.fixture(autouse=True)
def ripgrep(need):
    need("rg")


@pytest.mark.parametrize(
    ("input", "found"),
    [
        ({"pattern": "*.py"}, "a.py src/b.py src/deep/c.py"),
        ({"pattern": "./*.py"}, "a.py"),
        ({"pattern": "src/*.py"}, "src/b.py"),
        ({"pattern": "src/**/*.{py,ts}"}, "src/b.py src/deep/c.py src/é:x.ts"),
        ({"pattern": "**/deep/**"}, "src/deep/c.py"),
        ({"pattern": "[^a].p?"}, "src/b.py src/deep/c.py"),
        ({"pattern": "é:*"}, "src/é:x.ts"),
        ({"pattern": "deep/*", "path": "src"}, "src/deep/c.py"),
        ({"pattern": "*.py", "max_depth": 2}, "a.py src/b.py"),
        ({"pattern": "*.py", "max_depth": 1, "hidden": True}, ".e.py a.py"),
        ({"pattern": ".ci/*"}, ".ci/d.py"),
    ],
)
async def test_glob_patterns(use, make, input, found):
    make(dict.fromkeys(["a.py", "src/b.py", "src/deep/c.py", "src/é:x.ts", ".ci/d.py", ".e.py"], ""))
    assert sorted((await use("glob", **input)).split("\n")) == found.split()


async def test_brackets_in_a_glob_also_stand_for_themselves(use, make):
    make({"app/[id]/page.tsx": "", "app/new/page.tsx": ""})
    assert await use("glob", pattern="app/[id]/*") == "app/[id]/page.tsx"


async def test_glob_sorts_before_it_cuts(drive, workspace, root, make):
    for number in range(50):
        make({f"{number % 7}/{number}": ""})
        os.utime(root / f"{number % 7}/{number}", (number, number))
    *found, mark = (await drive(search_tools(workspace, max_files=3))("glob", pattern="*")).split("\n")
    assert found == ["0/49", "6/48", "5/47"]
    assert "Narrow the pattern" in mark


@pytest.mark.parametrize("in_repository", [True, False])
@pytest.mark.parametrize("path", [".", "src", "src/app"])
async def test_no_pattern_brings_ignored_files_back(use, make, in_repository, path):
    make({".gitignore": "*.gen.py\nbuild/\n/src/app/out/\nsrc/app/skip.py\n"})
    make(dict.fromkeys((f"src/app/{n}.py" for n in ("a", "b.gen", "build/c", "out/d", "skip")), "x\n"))
    make({".git/HEAD": ""} if in_repository else {})
    assert await use("glob", pattern="*.py", path=path) == "src/app/a.py"
    assert await use("grep", pattern="x", include="*.py", path=path) == "src/app/a.py:1:x"


async def test_bad_and_costly_patterns_get_an_answer(use, make):
    make({"a" * 100: "", "a/" * 30 + "a": ""})
    assert await use("glob", pattern="*a" * 40 + "b") == "No files match."
    assert await use("glob", pattern="**/a/" * 20 + "b/*") == "No files match."
    assert "at most 256" in await use.fails("glob", pattern="{a,b}" * 30)
    assert "Give the folder" in await use.fails("glob", pattern="../*")
    assert "unclosed group" in await use.fails("grep", pattern="(")
    assert (await use.fails("grep", pattern="(?=a)")).endswith("is not supported")
    assert "couldn't start" in await use.fails("grep", pattern="a\0")


async def test_grep_options(use, make):
    make({"a.txt": "one\r\nCat\r\ncats\r\n", "b/c.md": "cat\n"})
    assert await use("grep", pattern="cat") == "a.txt:3:cats\nb/c.md:1:cat"
    assert await use("grep", pattern="Cat$", context=1) == "a.txt-1-one\na.txt:2:Cat\na.txt-3-cats"
    assert (
        await use("grep", pattern="cat", case_sensitive=False, whole_word=True) == "a.txt:2:Cat\nb/c.md:1:cat"
    )
    assert await use("grep", pattern="cat", include="b/*.md") == "b/c.md:1:cat"
    assert await use("grep", pattern="cat", path="b/c.md") == "b/c.md:1:cat"
    assert await use("grep", pattern="cat", include="*.rs") == "No matches."


async def test_grep_reads_odd_files(use, root, make):
    make({"latin": b"caf\xe9 hit\n", "wide": "hit\n".encode("utf-16"), "binary": b"\0hit\n"})
    make({"long": "hit" + "x" * 100_000, "late": b"hit\n" + b"x\n" * 100_000 + b"\0"})
    os.mkfifo(root / "pipe")
    late, latin, long, wide = (await use("grep", pattern="hit")).split("\n")
    assert (late, latin, wide) == ("late:1:hit", "latin:1:caf\ufffd hit", "wide:1:hit")
    assert long == f"long:1:hit{'x' * 497} [Cut. file_read shows the rest.]"
    assert "binary is a binary file" in await use.fails("grep", pattern="hit", path="binary")


async def test_grep_says_where_it_cuts(drive, workspace, make):
    use = drive(search_tools(workspace, max_matches=3))
    make({"a": "x\n" * 3 + "y\n" * 4})
    assert "[Cut" not in await use("grep", pattern="x")
    assert (await use("grep", pattern="y")).split("\n")[2:] == [
        "a:6:y",
        "[Cut here. Narrow the pattern, the path or include to see the rest.]",
    ]


async def test_an_argument_that_starts_with_a_dash_is_no_option(use, make):
    make({"--files/-v.py": "f('--version')\n", "-": "--version\n"})
    hit = "--files/-v.py:1:f('--version')"
    assert await use("grep", pattern="--version", path="--files", include="-v*") == hit
    assert await use("grep", pattern="--version", path="-") == "-:1:--version"
    assert await use("glob", pattern="-v*", path="--files") == "--files/-v.py"
    assert await use("ast_grep_search", pattern="f($A)", lang="py", paths=["--files"]) == hit


async def test_a_ripgrep_config_file_has_no_effect(use, root, make, outside, monkeypatch):
    make({"rc": "--follow\n"})
    (root / "link").symlink_to(outside)
    monkeypatch.setenv("RIPGREP_CONFIG_PATH", str(root / "rc"))
    assert await use("grep", pattern="private") == "No matches."


async def test_a_missing_ripgrep_is_named_and_one_in_the_workspace_is_not_run(use, root, make, monkeypatch):
    make({"bin/rg": "#!/bin/sh\n"})
    (root / "bin/rg").chmod(0o755)
    monkeypatch.setenv("PATH", f"{root}/bin:bin")
    assert "apt install ripgrep" in await use.fails("grep", pattern="x")
    assert "apt install ripgrep" in await use.fails("glob", pattern="x")


async def test_code_is_found_by_structure(drive, workspace, make):
    make({"a.py": "# print(0)\nprint(1,\n  2)\nprint(3)\nprint(4)", "b.js": "print(5)", "c.py": b"\0"})
    use = drive(code_tools(workspace, max_matches=2))
    assert await use("ast_grep_search", pattern="print($$$A)", lang="Python") == (
        "a.py:2:print(1,\n  2)\na.py:4:print(3)\n[Cut here. Narrow the pattern or paths to see the rest.]"
    )
    assert "c.py is a binary file" in await use("ast_grep_search", pattern="x", lang="python")
    assert await use("ast_grep_search", pattern="print($A)", lang="js") == "b.js:1:print(5)"


@pytest.mark.parametrize(
    ("before", "pattern", "rewrite", "after"),
    [
        (b"f(1,  2); f()", "f($$$ARGS)", "g($$$ARGS)", b"g(1,  2); g()"),
        (b"f('$B', r'\\1')", "f($A, $B)", "f($B, $A)", b"f(r'\\1', '$B')"),
        (b"f(a, b)", "f($A, $AB)", "$AB + $A", b"b + a"),
        (b"f(f(1))", "f($A)", "g($A)", b"g(f(1))"),
        (
            b"\xef\xbb\xbf#\xf0\x9f\x98\x80\xff\r\nf('\xe9')",
            "f($A)",
            "$A",
            b"\xef\xbb\xbf#\xf0\x9f\x98\x80\xff\r\n'\xe9'",
        ),
        (b"if a:\r\n  f(1)\r\n", "f($A)", "g($A)\nh()", b"if a:\r\n  g(1)\r\n  h()\r\n"),
        (
            b"if a:\n  b\n\n  c\n",
            "if $A: $$$B",
            "try:\n    $$$B\nfinally: $A",
            b"try:\n    b\n\n    c\nfinally: a\n",
        ),
    ],
)
async def test_a_rewrite_fills_in_its_variables(use, root, make, before, pattern, rewrite, after):
    make({"a.py": before})
    await use("ast_grep_replace", pattern=pattern, rewrite=rewrite, lang="python", dry_run=False)
    assert (root / "a.py").read_bytes() == after


async def test_a_rewrite_is_a_preview_unless_asked_to_write(use, workspace, root, make):
    make({"a.ts": "f(1)\n"})
    input = {"pattern": "f($A)", "rewrite": "g($A)", "lang": "typescript"}
    diff = preview(workspace, "ast_grep_replace", input)
    assert diff.endswith("-f(1)\n+g(1)\n")
    assert diff in await use("ast_grep_replace", **input)
    assert (root / "a.ts").read_text() == "f(1)\n"


async def test_the_diff_of_a_long_file_has_the_changed_lines_alone(use, make):
    make({"a.py": "f(1)\n" + "".join(f"x{number}\n" for number in range(5000)) + "f(2)\n"})
    diff = await use("ast_grep_replace", pattern="f($A)", rewrite="g($A)\nh()", lang="python")
    changed = [line for line in diff.split("\n")[3:] if line.startswith(("-", "+"))]
    assert changed == ["-f(1)", "+g(1)", "+h()", "-f(2)", "+g(2)", "+h()"]


async def test_a_rewrite_passes_over_a_minified_file(use, make):
    make({"a.js": "f(1);" * 10_000})
    output = await use("ast_grep_replace", pattern="f($A)", rewrite="g($A)", lang="js")
    assert "a.js has too many matches" in output


async def test_a_rewrite_reaches_protected_files_only_by_name(use, root, make):
    make({".claude/hook.py": "f(1)"})
    input = {"pattern": "f($A)", "rewrite": "g($A)", "lang": "python", "dry_run": False}
    assert ".claude/hook.py is protected" in await use("ast_grep_replace", **input)
    assert (root / ".claude/hook.py").read_text() == "f(1)"
    await use.approved("ast_grep_replace", **input, paths=[".claude"])
    assert (root / ".claude/hook.py").read_text() == "g(1)"


async def test_mistakes_in_a_structural_search_are_named(use, monkeypatch):
    assert "Unknown language 'cobol'" in await use.fails("ast_grep_search", pattern="x", lang="cobol")
    assert "Multiple AST nodes" in await use.fails("ast_grep_search", pattern="a\nb", lang="python")
    assert "uses $B" in await use.fails("ast_grep_replace", pattern="f($A)", rewrite="$B", lang="python")
    assert "a name" in await use.fails("ast_grep_replace", pattern="f($$$)", rewrite="g($$$)", lang="python")
    monkeypatch.setitem(sys.modules, "ast_grep_py", None)
    assert "`ast` extra" in await use.fails("ast_grep_search", pattern="x", lang="python")
