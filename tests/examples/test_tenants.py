"""The example of one agent for three tenants, run as a process."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.provider import Call

EXAMPLE = Path(__file__).parents[2] / "examples" / "tenants.py"


def test_each_tenant_has_its_own_model_key_tools_and_prompt_and_no_card_leaves(provider):
    find = Call("find_order", {"order_id": "A17"})
    provider.queue(find, "Found.", find, "Located.", find, "I can't.")
    keys = {f"{tenant.upper()}_API_KEY": f"key-of-{tenant}" for tenant in ("acme", "globex", "initech")}

    ended = subprocess.run(
        [sys.executable, EXAMPLE], env=os.environ | provider.env | keys, capture_output=True, text=True
    )

    audit = (
        'audit ["%s", "ann", "find_order", {"order_id": "A17"}, {"order_id": "A17", "paid_with": "[card]"}]'
    )
    lines = [audit % "acme", "acme: Found.", audit % "globex", "globex: Located.", "initech: I can't."]
    assert (ended.stdout.splitlines(), ended.stderr) == (lines, "")
    sent = [
        (
            headers["authorization"],
            body["model"],
            [each["function"]["name"] for each in body.get("tools", ())],
        )
        for headers, body in zip(provider.headers, provider.requests, strict=True)
    ]
    assert sent[::2] == sent[1::2]
    assert sent[::2] == [
        ("Bearer key-of-acme", "gpt-5.4-mini", ["find_order", "refund"]),
        ("Bearer key-of-globex", "gpt-5.4-nano", ["find_order"]),
        ("Bearer key-of-initech", "anthropic/claude-haiku-4.5", []),
    ]
    for shop, body in zip(("Acme", "Globex", "Initech"), provider.requests[::2], strict=True):
        assert f"You work for {shop}." in json.dumps(body["messages"][0])
    assert "4242" not in json.dumps(provider.requests)
