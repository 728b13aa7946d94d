import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from agentdock_toolkit.cli.markdown import Blocks, rendered
from agentdock_toolkit.cli.review import describe, show_box
from agentdock_toolkit.cli.text import revealed

PIECES = [
    *"\x1b\x07\x9b\x9d\r\x08\u202e\n\n\n \t[]()<>!`*#|-:",
    *[
        "&#27;",
        "&#x9d;",
        "&#13;",
        "&#12;",
        "&#x202e;",
        "&rlm;",
        "%1b",
        "%c2%9b",
        "http://a/",
        "<http://a/%1b>",
    ],
    *[
        "```",
        "](",
        "![",
        "\n\n",
        "> " * 30,
        "1. ",
        "- ",
        "|a|\n|-|\n|",
        "</kbd>",
        "<div>",
        "[/]",
        "[bold]",
        "a",
    ],
]


def blocks_of(*pieces):
    blocks = Blocks()
    return [block for piece in pieces for block in blocks.feed(piece)] + list(blocks.finish())


def printed(text, width=60):
    console = Console(file=io.StringIO(), width=width, force_terminal=True, color_system="standard")
    for block in blocks_of(text):
        console.print(rendered(block, width))
    return re.sub(r"\x1b\[[\d;]*m", "", console.file.getvalue())


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=25))
def test_no_markdown_gives_a_control_character_and_splits_change_nothing(pieces):
    assert blocks_of(*"".join(pieces)) == blocks_of("".join(pieces))
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", printed("".join(pieces)))


@pytest.mark.parametrize(
    "block",
    [
        "```\na\n\nb\n```",
        "````md\n```\n\nb\n```\n\nc\n````",
        "~~~\n```\n\nb\n~~~",
        "1. a\n\n   more\n\n   ```\n\n   b\n   ```",
        "- ```\n  a\n  ```",
        "```inline``` code",
    ],
)
def test_a_block_ends_where_markdown_ends_it(block):
    assert blocks_of(f"Before\r\n\r\n{block}\n\nAfter") == ["Before", block, "After"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("A List<String> here", "A List<String> here"),
        ("<script>\nalert(1)\n</script>", "alert(1)"),
        ("[bank.com](http://evil.test)", "bank.com (http://evil.test)"),
        ("See ![a cat](cat.png) now", "See a cat (cat.png) now"),
        ("See [1].\n\n[1]: http://a.test", "[1]: http://a.test"),
        ("[red]x[/red] :smile:", "[red]x[/red] :smile:"),
        ("| [red]x | b |\n|-|-|\n| [/] | d |", "[red]x"),
        ("| a | b |\n|-|-|\n| " + "x" * 70 + "end | d |", "end"),
        ("| a | b |\n|-|-|\n| `x || y` | kept |", "kept"),
        ("> " * 45 + "deep", "deep"),
        ("- " * 30 + "deep", "deep"),
        ("1. a\n\n2. b", "2 b"),
        ("👩\u200d💻 a\u200cb", "👩\u200d💻 a\u200cb"),
    ],
)
def test_no_text_is_lost(text, shown):
    assert shown in printed(text)


@given(st.lists(st.sampled_from(["> ", "- ", "10. "]), max_size=12), st.integers(0, 14), st.integers(8, 80))
def test_no_nesting_or_table_is_too_wide_to_be_shown(nesting, columns, width):
    indent = "".join(mark if mark == "> " else " " * len(mark) for mark in nesting)
    table = f"{'|漢漢' * columns}|\n{indent}{'|-' * columns}|\n{indent}{'|漢漢漢' * columns}|"
    text = "".join(nesting) + (table if columns else "漢漢漢")
    assert printed(text, width).count("漢") == text.count("漢")


@pytest.mark.parametrize("start", ["", "```python\n"])
@pytest.mark.parametrize("word", ["word ", "word\n", "word\n\n"])
def test_work_on_a_long_answer_is_bounded_for_each_frame(start, word):
    blocks, done = Blocks(), []
    for piece in [start, *[word] * 20_000]:
        done += blocks.feed(piece)
    assert len(blocks.preview()) < 2_100
    assert blocks.preview().startswith(start)
    assert "".join([*done, *blocks.finish()]).count("word") == 20_000


@pytest.mark.parametrize(
    "character", "\r\x00\x08\x0b\x1b\x7f\x85\xa0\xad\u061c\u200b\u200e\u2028\u2066\u3164\ufe0f\U000e0041"
)
def test_a_reviewer_is_shown_each_character_that_wouldnt_show(character):
    line = revealed(f"a{character}b")
    assert line.plain == f"a{ascii(character)[1:-1]}b"
    assert [span.style for span in line.spans] == ["reverse"]


@given(st.text(st.sampled_from("ab 漢😀e\u0301"), max_size=120), st.integers(10, 40))
def test_a_reviewer_is_shown_all_of_a_line_at_any_width(command, width):
    console = Console(file=io.StringIO(), width=width)
    show_box(console, revealed("shell"), describe({"command": command}))
    rows = console.file.getvalue().split("\n")[2:-2]
    assert "".join(row[2:] for row in rows) == f"command: {command}"
