import codecs
import re
import subprocess
import tracemalloc

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from agentdock_toolkit.workspace import preview, write_atomically
from agentdock_toolkit.workspace.text import replace_once


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"one\ntwo", "     1\tone\n     2\ttwo"),
        (codecs.BOM_UTF8 + b"one\r\n\r\n", "     1\tone\n     2\t"),
        ("é\r\n😀".encode("utf-16"), "     1\té\n     2\t😀"),
        (b"caf\xe9\x0cx\n", "     1\tcaf\ufffd\x0cx"),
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
        (b"caf\xe9 \xff old\r", "old", "né", b"caf\xe9 \xff n\xc3\xa9\r"),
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
