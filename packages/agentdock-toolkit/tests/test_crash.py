import asyncio
import runpy
import sys
from pathlib import Path

import pytest

from support.agents import collect, until

SCRIPT = Path(__file__).with_name("fixing_agent.py")
SAMPLE = {
    "shop/__init__.py": "",
    "shop/prices.py": "def discounted(price, discount):\n    return price + discount\n",
    "test_prices.py": """\
import unittest
from shop.prices import discounted

class Prices(unittest.TestCase):
    def test_discounted(self):
        self.assertEqual(discounted(10, 3), 7)
""",
    "commands.log": "",
}


@pytest.mark.parametrize(("prompt", "streamed"), [("Fix the test.", False), ("Delegate.", True)])
async def test_an_agent_that_is_killed_halfway_fixes_the_test_and_repeats_no_command(
    project, toolkit_agent, prompt, streamed
):
    (project / "shop").mkdir()
    for name, text in SAMPLE.items():
        (project / name).write_text(text)
    log = project / "commands.log"
    process = await asyncio.create_subprocess_exec(sys.executable, SCRIPT, prompt, cwd=project)
    try:
        await until(lambda: "build" in log.read_text() or process.returncode is not None, 90)
    finally:
        process.kill()
    assert (await process.wait(), log.read_text().split()) == (-9, ["test", "build"])

    last = await toolkit_agent(runpy.run_path(SCRIPT)["reply"]).last_conversation()
    if streamed:
        run = await last.recover_stream()
        progress = [event.content[0].text for event in await collect(run) if event.type == "tool.progress"]
        assert any("retest" in line for line in progress)
    result = await (run.result() if streamed else last.recover())

    assert result.status == "completed"
    build, tests = result.text.split("The tests:")
    assert "may" in build
    assert "OK" in tests
    assert log.read_text().split() == ["test", "build", "retest"]
    assert "price - discount" in (project / "shop/prices.py").read_text()
