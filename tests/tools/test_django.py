import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("connections", ["pool", "persistent"])
def test_sync_tools_give_back_djangos_connections(postgres, connections):
    program = [sys.executable, Path(__file__).with_name("django_shop.py"), postgres.server_url, connections]

    done = subprocess.run(program, capture_output=True, text=True, check=True)

    expected = {"before setup": 1, "in turn": 6, "at once": 12, "left open": 0, "after idling": 12}
    assert json.loads(done.stdout) == expected
    assert "couldn't be released" not in done.stderr
