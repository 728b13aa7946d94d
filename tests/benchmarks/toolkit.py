"""The toolkit's search and reading against ripgrep and a huge file: `make bench-toolkit`."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

from agentdock import ToolContext
from agentdock_toolkit.workspace import Workspace, file_tools, search_tools

FILES = 50_000
ROUNDS = 5
# ripgrep 13's --sortr orders each folder by itself, which doesn't find the newest files of a tree.
NEWEST = "xargs stat -c '%.9Y %n' | sort -rn | head -n 100"
LISTINGS = ["rg --files -g '{}' | " + NEWEST, "rg --files --sortr modified -g '{}'", "rg --files -g '{}'"]
SEARCHES = [
    ("glob", "*.rare", 100, LISTINGS),
    ("glob", "*.py", 100, LISTINGS),
    ("grep", "needle", 200, ["rg -n --hidden {} . | head -n 200"]),
    ("grep", "return", 200, ["rg -n --hidden {} . | head -n 200"]),
]


def plant(root):
    body = "".join(f"def function_{n}(value):\n    return value + {n}\n" for n in range(20))
    for number in range(FILES):
        folder = root / f"package{number // 1000}/module{number // 25}"
        if number % 25 == 0:
            folder.mkdir(parents=True)
        rare = number % 5000 == 0
        (folder / f"file{number}.{'rare' if rare else 'py'}").write_text(body + "needle\n" * rare)


async def call(tool, **input):
    return await tool.invoke(tool.shape.parse(input), ToolContext(context=None))


async def timed(work):
    began = time.perf_counter()
    result = work()
    result = await result if asyncio.iscoroutine(result) else result
    return (time.perf_counter() - began) * 1000, result


async def searches(root):
    tools = {tool.name: tool for tool in search_tools(Workspace(root))}
    run = partial(subprocess.check_output, shell=True, cwd=root, stdin=subprocess.DEVNULL)
    for name, pattern, cap, baselines in SEARCHES:
        pairs = {baseline.format(pattern): [] for baseline in baselines}
        for _ in range(ROUNDS):
            ours, found = await timed(partial(call, tools[name], pattern=pattern))
            for command in pairs:
                reference, expected = await timed(partial(run, command))
                assert len(found.partition("\n[Cut")[0].splitlines()) == len(expected.splitlines()[:cap]) > 0
                pairs[command].append((ours, reference))
        for command, times in pairs.items():
            ours, reference = map(statistics.median, zip(*times, strict=True))
            ratio = statistics.median(a / b for a, b in times)
            shown = command.replace("|", "\\|")
            print(f"| `{name}` `{pattern}` | {ours:.1f} | {ratio:.2f}x of `{shown}` ({reference:.1f} ms) |")


async def first_pages(root):
    read = partial(call, file_tools(Workspace(root))[0], path="huge")
    for label, line in [("short lines", b"x" * 63 + b"\n"), ("no newline", b"x" * 64)]:
        with (root / "huge").open("wb") as file:
            file.writelines([line * (1 << 14)] * 1024)
        took = statistics.median([(await timed(read))[0] for _ in range(ROUNDS)])
        tracemalloc.start()
        await read()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"| `file_read`, first page of 1 GB, {label} | {took:.1f} | {peak / 1e6:.2f} MB peak heap |")


async def help_page():
    run = partial(subprocess.run, [Path(sys.executable).with_name("agentdock-agent"), "--help"], check=True)
    run = partial(run, capture_output=True)
    took = statistics.median([(await timed(run))[0] for _ in range(ROUNDS)])
    imports = run(env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert b"agentdock_toolkit" in imports
    loaded = "yes" if b"langgraph" in imports else "no"
    print(f"| `agentdock-agent --help` | {took:.0f} | Imports LangGraph: {loaded} |")


async def main():
    print(f"| Job (searches on {FILES:,} files) | Median ms | |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        plant(Path(folder))
        await searches(Path(folder))
        await first_pages(Path(folder))
    await help_page()


if __name__ == "__main__":
    asyncio.run(main())
