import codecs
import re
import subprocess
import tracemalloc

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from agentdock_toolkit.workspace import preview, write_atomically
from agentdock_toolkit.workspace.text import replace_once
from support.agents import call


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"one\ntwo", "     1\tone\n     2\ttwo"),
        (codecs.BOM_UTF8 + b"one\r\n\r\n", "     1\tone\n     2\t"),
        ("é\r\n😀".encode("utf-16"), "     1\té\n     2\t😀"),
        ("\ufffd\x0cx\n".encode(), "     1\t\ufffd\x0cx"),
        (b"\x89PNG\0\0", "[A binary file of 6 bytes.]"),
        (b"", "[An empty file.]"),
    ],
)
async def test_files_read_as_numbered_lines(use, make, data, shown):
    make({"f": data})
    assert await use("file_read", path="f") == shown


async def test_a_range_of_lines(use, make):
    make({"f": "a\nb\nc\n"})
    assert await use("file_read", path="f", start_line=2, end_line=2) == "     2\tb"
    assert "ends at line 3" in await use.fails("file_read", path="f", start_line=9)
    assert "ends before line 4" in await use.fails("file_read", path="f", start_line=4)
    assert "before start_line" in await use.fails("file_read", path="f", start_line=3, end_line=2)
    assert "No such file" in await use.fails("file_read", path="g")


@pytest.mark.parametrize("width", [1, 100])
async def test_following_the_marks_reads_every_line_once(use, make, width):
    lines = [str(number).zfill(width) for number in range(2500)]
    make({"f": "\n".join(lines)})
    seen, pages, start = [], 0, 1
    while start:
        page = await use("file_read", path="f", start_line=start)
        seen += re.findall(r"\t(\d+)", page)
        pages, start = pages + 1, (mark := re.search(r"start_line=(\d+)", page)) and int(mark[1])
    assert seen == lines
    assert pages > 1


async def test_a_long_line_is_cut_and_can_be_continued(use, make):
    make({"f": "é" * 2000 + "rest" * 1000 + "\nnext\n"})
    page = await use("file_read", path="f")
    assert page.endswith("é [Cut. Continue with start_line=1, start_column=2001.]\n     2\tnext")
    assert await use("file_read", path="f", end_line=1, start_column=2001) == "     1\t" + "rest" * 1000


async def test_the_first_page_of_a_huge_line_takes_little_memory(use, root):
    with (root / "f").open("wb") as file:
        file.write(b"x" * 10_000)
        file.truncate(1 << 30)
    await use("file_write", path="warm", content="")
    tracemalloc.start()
    page = await use("file_read", path="f")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "start_column=2001" in page
    assert peak < 5_000_000


async def test_a_write_makes_parents_keeps_the_mode_and_replaces_the_file_whole(use, root):
    await use("file_write", path="a/-b/run.sh", content="one\r\n")
    script = root / "a/-b/run.sh"
    script.chmod(0o750)
    with script.open("rb") as earlier:
        await use("file_write", path="a/-b/run.sh", content="two")
        assert earlier.read() == b"one\r\n"
    assert (script.read_text(), script.stat().st_mode & 0o777) == ("two", 0o750)
    assert list(script.parent.iterdir()) == [script]


async def test_a_read_only_file_and_a_folder_are_not_replaced(use, root, make):
    make({"a/f": "old"})
    (root / "a/f").chmod(0o444)
    await use("file_read", path="a/f")
    assert "read-only" in await use.fails("file_write", path="a/f", content="")
    assert "is a folder" in await use.fails("file_write", path="a", content="")
    assert "is a folder" in await use.fails("file_write", path=".", content="")
    assert "names a folder" in await use.fails("file_write", path="b/", content="")


async def test_of_two_creations_one_wins(use, root):
    result = await use.turn(*(("file_create", {"path": "f", "content": text}) for text in "ab"))
    assert ["exists" in error.message for error in result.tool_errors] == [True]
    assert [path.name for path in root.iterdir()] == ["f"]


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a.*b\n", ".*", r"\1$&", b"a\\1$&b\n"),
        (b"\xef\xbb\xbfa\r\nb\r\nc", "a\nb", "a\nx\ny", b"\xef\xbb\xbfa\r\nx\r\ny\r\nc"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nb\nX\nd", b"a\r\nb\nX\r\nd\n"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\nb\n", "a\r\nb", "c\r\nd", b"c\nd\n"),
        (b"caf\xe9 \xff old\r", "old", "new\nline", b"caf\xe9 \xff new\rline\r"),
        ("é\r\nold".encode("utf-16"), "é\nold", "😀\nnew", "😀\r\nnew".encode("utf-16")),
    ],
)
async def test_an_edit_keeps_every_other_byte(use, root, make, before, old, new, after):
    make({"f": before})
    await use("file_edit", path="f", old_text=old, new_text=new)
    assert (root / "f").read_bytes() == after


TEXT = st.text("ab\n", max_size=8)


@given(TEXT, TEXT, TEXT, TEXT, st.sampled_from(["\n", "\r\n"]))
def test_an_edit_is_the_same_with_either_line_ending(before, old, new, after, ending):
    text = f"\n{before}<{old}{after}"
    assume(text.count(f"<{old}") == 1)
    edited = replace_once(text.replace("\n", ending), f"<{old}", new)
    assert edited == f"\n{before}{new}{after}".replace("\n", ending)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
async def test_a_write_keeps_the_files_encoding_and_line_ends(use, root, make, codec, ending):
    make({"f": f"café{ending}old{ending}".encode(codec)})
    await use("file_read", path="f")
    await use("file_write", path="f", content="café\nnew\r\n😀\n")
    assert (root / "f").read_bytes() == f"café{ending}new{ending}😀{ending}".encode(codec)


async def test_among_mixed_line_ends_a_write_changes_only_the_lines_that_differ(use, workspace, root, make):
    make({"f": b"a\r\nb\nc\r\nd\n"})
    write = {"path": "f", "content": "a\nb\nX\nY\nd\n"}
    assert preview(workspace, "file_write", write).endswith(" a\r\n b\n-c\r\n+X\r\n+Y\r\n d\n")
    await use("file_read", path="f")
    await use("file_write", **write)
    assert (root / "f").read_bytes() == b"a\r\nb\nX\r\nY\r\nd\n"


async def test_a_file_in_another_encoding_is_read_with_a_warning_and_keeps_its_letters(use, root, make):
    files = {
        "latin.py": "f('café')\n".encode("latin-1"),
        "japanese": "表".encode("shift-jis"),
        "unmarked": "text".encode("utf-16-le"),
    }
    make(files)
    line, warning = (await use("file_read", path="latin.py")).split("\n")
    assert (line, "isn't valid UTF-8" in warning) == ("     1\tf('caf\ufffd')", True)

    rewrite = {"pattern": "f($A)", "rewrite": "né($A)", "lang": "python", "dry_run": False}
    refusals = [
        await use.fails("file_write", path="latin.py", content="f('caf\ufffd')\n"),
        await use.fails("file_edit", path="latin.py", old_text="f(", new_text="né("),
        await use.fails("file_edit", path="japanese", old_text="\\", new_text="/"),
        await use("ast_grep_replace", paths=["latin.py"], **rewrite),
    ]
    assert all("isn't valid UTF-8" in refusal for refusal in refusals)
    assert "binary" in await use.fails("file_write", path="unmarked", content="text")
    assert {name: (root / name).read_bytes() for name in files} == files


async def test_a_write_is_refused_until_the_users_edit_has_been_read(use, root, make):
    make({"f": "a\nb\n"})
    write = {"path": "f", "content": "new\n"}
    assert "haven't read" in await use.fails("file_write", **write)
    await use("file_read", path="f")
    make({"f": "a\nthe user's\n"})
    assert "changed since it was read" in await use.fails("file_write", **write)
    await use("file_edit", path="f", old_text="a\n", new_text="c\n")
    assert "changed since it was read" in await use.fails("file_write", **write)
    await use("file_read", path="f", end_line=1)
    assert "start_line=2" in await use.fails("file_write", **write)
    assert (root / "f").read_text() == "c\nthe user's\n"

    await use("file_read", path="f", start_line=2, end_line=2)
    await use("file_write", **write)
    assert (root / "f").read_text() == "new\n"


async def test_the_models_own_changes_need_no_new_read(use, root):
    await use("file_create", path="f", content="a\n")
    await use("file_edit", path="f", old_text="a", new_text="b")
    await use("file_write", path="./f", content="c\n")
    await use("file_write", path="f", content="d\n")
    assert (root / "f").read_text() == "d\n"


async def test_an_edit_that_is_saved_while_a_write_waits_for_approval_stays(use, root, make):
    make({"AGENTS.md": "Old"})
    await use("file_read", path="AGENTS.md")
    waiting = await use.asks("file_write", path="AGENTS.md", content="The model's")
    make({"AGENTS.md": "The user's"})
    assert "changed since it was read" in use.error(await use.decide(waiting))
    assert (root / "AGENTS.md").read_text() == "The user's"


@pytest.mark.parametrize(
    ("name", "input"),
    [
        ("file_write", {"path": "f.py", "content": "g(1)"}),
        ("file_edit", {"path": "f.py", "old_text": "f", "new_text": "g"}),
        ("ast_grep_replace", {"pattern": "f($A)", "rewrite": "g($A)", "lang": "py", "dry_run": False}),
    ],
)
async def test_an_edit_that_is_saved_during_a_call_stays(use, root, make, monkeypatch, name, input):
    make({"f.py": "f(1)"})
    await use("file_read", path="f.py")
    monkeypatch.setattr("os.fsync", lambda _: make({"f.py": "f(2)"}))
    assert "changed since it was read" in await use.fails(name, **input)
    assert (root / "f.py").read_text() == "f(2)"


async def test_a_later_agent_knows_what_its_conversation_has_read(toolkit_agent, project):
    for name in "ab":
        (project / name).write_text("Old")
    async with toolkit_agent(
        [[call("file_read", {"path": n}) for n in "ab"], "Read."], session_id="s"
    ) as first:
        await first.run("Read them.")
    (project / "b").write_text("The user's")

    writes = [call("file_write", {"path": name, "content": "New"}) for name in "ab"]
    await toolkit_agent([writes, "Done."], session_id="s").run("Write them.")

    assert [(project / name).read_text() for name in "ab"] == ["New", "The user's"]


@pytest.mark.parametrize("writer", ["parent", "child"])
async def test_a_read_by_one_of_a_family_lets_no_other_write(toolkit_agent, project, writer):
    (project / "f").write_text("The user's")
    read, write = call("file_read", {"path": "f"}), call("file_write", {"path": "f", "content": "New"})
    spawn = call("spawn_agent", {"task": "Help."})
    replies = [spawn, read, "Read.", write] if writer == "parent" else [read, spawn, write, "Tried."]
    assert (await toolkit_agent([*replies, "Done."]).run("Go.")).text == "Done."
    assert (project / "f").read_text() == "The user's"


async def test_an_edit_needs_exactly_one_match(use, root, make):
    make({"f": "x x x aaa", "binary": b"x\0"})
    for old, problem in [("x", "3 matches"), ("y", "0 matches"), ("aa", "2 matches"), ("", "old_text")]:
        assert problem in await use.fails("file_edit", path="f", old_text=old, new_text="z")
    assert "binary" in await use.fails("file_edit", path="binary", old_text="x", new_text="z")
    assert (root / "f").read_text() == "x x x aaa"


async def test_concurrent_edits_of_one_file_all_land(use, root, make):
    make({"f": "".join(f"<{n}>\n" for n in range(20))})
    edits = [("file_edit", {"path": "f", "old_text": f"<{n}>", "new_text": f"[{n}]"}) for n in range(20)]
    assert not (await use.turn(*edits)).tool_errors
    assert (root / "f").read_text() == "".join(f"[{n}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, "new\n"),
        ("a\nb", "a\nb\n"),
        ("a\n", ""),
        ("".join(f"{n}\n" for n in range(50)), "".join(f"{n}\n" for n in range(50) if n not in (10, 40))),
        (
            "".join(f"{n}\n" for n in range(5000)),
            "".join(f"{n}\n" for n in range(5000) if n not in (9, 4000)),
        ),
    ],
    ids=["new", "last newline", "emptied", "two hunks", "far apart"],
)
def test_a_preview_is_a_patch_that_makes_the_change(workspace, root, make, need, before, after):
    need("git")
    make({} if before is None else {"f": before})
    diff = preview(workspace, "file_write", {"path": "f", "content": after})
    subprocess.run(["git", "apply"], input=diff.encode(), cwd=root, check=True)
    assert (root / "f").read_text() == after


def test_a_preview_changes_nothing(workspace, root, make):
    make({"f": "a\n"})
    edit = {"path": "f", "old_text": "a", "new_text": "b"}
    assert preview(workspace, "file_edit", edit) == "--- a/f\n+++ b/f\n@@ -1,1 +1,1 @@\n-a\n+b\n"
    assert preview(workspace, "file_create", {"path": "f", "content": "b"}) is None
    assert preview(workspace, "file_edit", {"path": 3}) is None
    assert preview(workspace, "shell", {"command": "ls"}) is None
    assert (root / "f").read_text() == "a\n"


def test_write_atomically_makes_parents_and_keeps_links(root):
    (root / "link").symlink_to("a/b")
    write_atomically(root / "link", b"x")
    assert (root / "a/b").read_bytes() == b"x"
