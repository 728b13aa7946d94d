"""Prompt caching: each request begins as the last one did, and is marked where a provider needs that."""

import asyncio
import json
import os
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import pytest

from agentdock import AgentDock, tool
from support.provider import Call, Reply, Think
from support.provider.asking import ask

MARK = b',"cache_control":{"type":"ephemeral"}'
LOOKBACK, MIN_TOKENS = 20, 1024


def split(raw):
    """A request's bytes before, in and after its list of messages, without the marks, which aren't cached."""
    text = raw.replace(MARK, b"").decode()
    key = '"messages":' if '"messages":' in text else '"input":'
    start = text.index(key) + len(key)
    _, end = json.JSONDecoder().raw_decode(text, start)
    return text[:start], text[start : end - 1], text[end:]


async def test_each_request_extends_the_last_byte_for_byte_across_processes(provider, tmp_path):
    models = {
        "anthropic:claude-sonnet-4-6": provider.url,
        "openrouter:anthropic/claude-sonnet-4.6": provider.base_url,
        "openai:gpt-5.4": provider.base_url,
        "openai:gpt-5.6": provider.base_url,
        "openai_compatible:deepseek-v4": provider.base_url,
        "ollama:qwen3": provider.url,
    }
    query = {"query": {"z": 1e21, "a": 0.1, "n": None, "é": "\u2028\0", "big": 2**70}}
    for seed in ("1", "2"):
        provider.queue(
            *[[Think("Hm"), "Looking.", Call("find", query)], [Think("So"), "Found."]] * len(models)
        )
        arguments = [Path(__file__).with_name("cached_turn.py"), tmp_path / "db", *sum(models.items(), ())]
        process = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        assert await process.wait() == 0
    for name in models:
        sent = zip(provider.raw_requests, provider.requests, strict=True)
        requests = [split(raw) for raw, body in sent if body["model"] == name.partition(":")[2]]
        assert len(requests) == 4
        for (head, messages, tail), later in pairwise(requests):
            assert (later[0], later[1][: len(messages) + 1], later[2]) == (head, f"{messages},", tail), name


class Cache:
    """Counts a request's tokens by Anthropic's rules for caching, at four bytes to a token.

    An entry is written at each marked block. A read finds the longest entry that ends at a mark, or up to
    twenty blocks before one. A prefix under the minimum isn't cached.
    """

    def __init__(self):
        self.entries = set()

    def usage(self, body):
        turns = [block for message in body["messages"] for block in message["content"]]
        blocks = [*body["tools"], *body["system"], *turns]
        marks = [at for at, block in enumerate(blocks) if "cache_control" in block]
        plain = [json.dumps({k: v for k, v in block.items() if k != "cache_control"}) for block in blocks]
        prefixes = list(accumulate(plain))
        near = [prefixes[at] for mark in marks for at in range(max(mark - LOOKBACK + 1, 0), mark + 1)]
        read = max([len(prefix) // 4 for prefix in near if prefix in self.entries], default=0)
        written = [prefixes[mark] for mark in marks if len(prefixes[mark]) // 4 >= MIN_TOKENS]
        self.entries.update(written)
        cached = max([len(prefix) // 4 for prefix in written], default=0)
        return {
            "input_tokens": len(prefixes[-1]) // 4 - cached,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": cached - read,
            "output_tokens": 100,
        }


@tool
async def read_file(number: int) -> str:
    """Read a file."""
    return str(number).ljust(4_000, ".")


async def run_of(provider, steps, *, calls=1, **options):
    """The usage of a run with a system prompt of 2,000 tokens, and 1,000 in each tool's result."""
    cache, left = Cache(), list(range(steps - 1))

    def script(body):
        said = [Call("read_file", {"number": left[0]}) for _ in range(calls)] if left else ["Done"]
        del left[:1]
        return Reply(*said, usage=cache.usage(body))

    provider.script = script
    async with AgentDock(
        provider.model("claude-sonnet-4-6", wire="anthropic", **options), tools=[read_file]
    ) as agent:
        result = await agent.run("Read them", session_id="s", system_prompt="x" * 8_000, max_steps=steps)
    assert result.steps_completed == steps
    return result.usage


async def test_a_run_of_twenty_steps_costs_a_quarter(provider):
    cached, uncached = await run_of(provider, 20), await run_of(provider, 20, prompt_cache=False)
    print(f"{cached.input_tokens:,} input tokens: ${cached.cost:.3f} cached, ${uncached.cost:.3f} uncached")
    assert (cached.input_tokens, uncached.cached_input_tokens) == (uncached.input_tokens, 0)
    assert cached.cost < uncached.cost / 4


async def test_a_step_with_many_calls_still_reads_the_cache(provider):
    usage = await run_of(provider, 3, calls=15)
    assert usage.cached_input_tokens > 15_000


@pytest.mark.parametrize(
    ("wire", "name", "options", "mark"),
    [
        ("anthropic", "claude-haiku-4-5", {"prompt_cache": "1h"}, '"ttl": "1h"'),
        ("anthropic", "claude-haiku-4-5", {"prompt_cache": False}, None),
        ("openrouter", "anthropic/claude-haiku-4.5", {}, "cache_control"),
        ("openrouter", "openai/gpt-5.4", {}, None),
        ("compatible", "claude-haiku-4-5", {}, None),
        ("compatible", "claude-haiku-4-5", {"prompt_cache": True}, "cache_control"),
        ("langchain-anthropic", "claude-haiku-4-5", {}, "cache_control"),
        ("langchain-anthropic", "claude-haiku-4-5", {"prompt_cache": False}, None),
        ("bedrock", "us.anthropic.claude-sonnet-4-6", {}, "cachePoint"),
        ("bedrock", "us.amazon.nova-lite-v1:0", {}, "cachePoint"),
        ("bedrock", "anthropic.claude-3-haiku-20240307-v1:0", {}, None),
    ],
)
async def test_a_provider_is_asked_to_cache_where_it_needs_that(provider, wire, name, options, mark):
    provider.script = lambda _: "Hi"
    model = provider.model(name, wire=wire, **options)
    await ask(model, system_prompt="Be brief.")
    await ask(model, system_prompt="Be brief.", cacheable=False)
    step, summary = map(json.dumps, provider.requests)
    assert mark in step if mark else "cache" not in step
    assert "cache" not in summary
