"""The scripted model, on bare asyncio streams so that it is never the bottleneck.

It answers 400 to a request that lacks an earlier turn or a tool's whole result. A paced reply sends each
delta as its own HTTP chunk when it falls due. Any other sends all its deltas in one, which is the cheapest
framing for the peers' HTTP client.
"""

import asyncio
import json
import re
import time
from contextlib import suppress

from . import dialects
from .script import Script, WrongAnswerError, check, tool_result

_ROUTES = {
    "/v1/chat/completions": (dialects.chat_completions, "text/event-stream"),
    "/v1/responses": (dialects.responses, "text/event-stream"),
    "/v1/messages": (dialects.anthropic, "text/event-stream"),
    "/api/chat": (dialects.ollama, "application/x-ndjson"),
}


async def serve(job):
    """Listen on loopback for as long as this process lives."""
    job.kept["server"] = server = await asyncio.start_server(_connection, "127.0.0.1", 0, backlog=2048)
    return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def _connection(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = re.search(r"(?i)content-length: *(\d+)", head)
            body = await reader.readexactly(int(length[1]) if length else 0)
            try:
                await _reply(writer, head.split()[1].partition("?")[0], body)
            except WrongAnswerError as error:
                answer = json.dumps({"error": {"message": str(error)}})
                writer.write(
                    f"{_head('400 Bad Request', 'application/json')}{_chunks([answer, ''])}".encode()
                )
    writer.close()


async def _reply(writer, path, body):
    check(f"a route for {path}", path in _ROUTES, True)
    dialect, content_type = _ROUTES[path]
    script, calls = _plan(request := json.loads(body))
    if dialect is dialects.chat_completions and not request.get("stream"):
        whole = dialects.whole_completion(calls, script.answer, len(body) // 4)
        writer.write((_head("200 OK", "application/json") + _chunks([whole, ""])).encode())
        return
    before, template, after = dialect(calls, len(body) // 4)
    left, right = template.split(dialects.TEXT)
    words = [f"w{number} " for number in range(0 if calls else script.deltas)]
    pending = _head("200 OK", content_type) + _chunks(before)
    if script.pace_ms and words:
        started = time.monotonic()
        for number, word in enumerate(words):
            await asyncio.sleep(started + number * script.pace_ms / 1000 - time.monotonic())
            if writer.is_closing():
                return
            words[number] = f"{word[:-1]}@{time.monotonic_ns() // 1000} "
            writer.write((pending + _chunks([left + words[number] + right])).encode())
            pending = ""
    else:
        pending += _chunks(["".join([left + word + right for word in words])] if words else [])
    writer.write((pending + _chunks([*after("".join(words)), ""])).encode())


def _plan(request):
    """The script in the last prompt, and the arguments of the calls to make now."""
    if not request.get("tools"):  # A request for a summary.
        return Script(tools=0, deltas=100), []
    items = [item for message in request.get("messages") or request["input"] for item in _items(message)]
    prompts = [place for place, item in enumerate(items) if item.get("role") == "user"]
    script = Script.parse(_text(items[prompts[-1]]["content"]))
    answered = [
        (place, item.get("output") or item["content"])
        for place, item in enumerate(items)
        if item.get("role") == "tool" or item.get("type") == "function_call_output"
    ]
    results = [_text(result) for place, result in answered if place > prompts[-1]]
    if script.turn:
        check("prompts in the request", len(prompts), script.turn)
        check("earlier tool results", len(answered) - len(results), (script.turn - 1) * script.tools)
    else:
        check("older turns were summarized", len(prompts) < 100, True)
    for number, result in enumerate(results):
        check(f"result {number} is whole", tool_result(f"A{number}", script.result_bytes) in result, True)
    calls = [{"order_id": f"A{n}", "size": script.result_bytes} for n in range(len(results), script.tools)]
    return script, calls if script.together else calls[:1]


def _items(message):
    """Anthropic has the tools' results inside a user's message."""
    blocks = message["content"] if isinstance(message.get("content"), list) else ()
    results = [
        {"role": "tool", "content": each["content"]} for each in blocks if each["type"] == "tool_result"
    ]
    return results or [message]


def _text(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _head(status, content_type):
    return f"HTTP/1.1 {status}\r\ncontent-type: {content_type}\r\ntransfer-encoding: chunked\r\n\r\n"


def _chunks(events):
    return "".join([f"{len(event):x}\r\n{event}\r\n" for event in events])
