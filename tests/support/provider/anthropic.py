"""Anthropic's Messages protocol."""

import json
import re

from .script import LEGAL_NAME, Call, Raw, Think, event, halves, require, signature, words

_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
}
_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}


class Anthropic:
    path = "/v1/messages"
    content_type = "text/event-stream"
    keep_alive = event({"type": "ping"})
    frame = staticmethod(event)

    def __init__(self, body):
        self.body = body
        self.blocks = 0

    def check(self):
        for tool in self.body.get("tools", ()):
            require(LEGAL_NAME.fullmatch(tool["name"]), f"illegal tool name in {tool}")
        require(self.body.get("max_tokens"), "max_tokens is required")
        require(
            json.dumps(self.body).count('"cache_control"') <= 4, "at most 4 blocks may have cache_control"
        )
        last = self.body["messages"][-1]
        paused = any(
            block["type"] in ("server_tool_use", "compaction")
            for block in last["content"]
            if isinstance(block, dict)
        )
        require(last["role"] == "user" or paused, "the conversation must end with a user message")
        waiting, seen = [], set()
        for message in self.body["messages"]:
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            require(blocks, f"an empty {message['role']} message")
            answered = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
            results = [block for block in blocks if block["type"] == "tool_result"]
            require(answered == waiting and len(results) == len(waiting), f"results don't match {waiting}")
            waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
            for block in blocks:
                self.check_block(block, seen)

    def check_block(self, block, seen):
        require("index" not in block, f"extra inputs are not permitted: {block}")
        match block["type"]:
            case "text":
                require(block["text"].strip(), "text blocks must contain non-whitespace text")
            case "thinking":
                require(block.get("signature") == signature(block["thinking"]), "invalid thinking signature")
            case "tool_use":
                require(re.fullmatch(r"[\w-]+", block["id"], re.ASCII), f"illegal id in {block}")
                require(block["id"] not in seen, f"tool_use ids must be unique: {block}")
                require(LEGAL_NAME.fullmatch(block["name"]), f"illegal tool name in {block}")
                require(isinstance(block["input"], dict), f"input is no object: {block}")
                seen.add(block["id"])

    def start(self):
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.body["model"]}
        usage = {"input_tokens": 1, "output_tokens": 1}
        yield {"type": "message_start", "message": {**head, "content": [], "usage": usage}}

    def step(self, step):
        if isinstance(step, Think):
            block = {"type": "thinking", "thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": word} for word in words(step.text)]
            deltas.append({"type": "signature_delta", "signature": signature(step.text)})
        elif isinstance(step, Call):
            block = {"type": "tool_use", "id": step.call_id("toolu"), "name": step.name, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(step.arguments)]
        else:
            block = {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": word} for word in words(step)]
        index, self.blocks = self.blocks, self.blocks + 1
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}

    def end(self, reply):
        usage = reply.usage
        if isinstance(usage, tuple):
            usage = {"input_tokens": usage[0], "output_tokens": usage[1]}
        delta = {"stop_reason": _STOP_REASONS.get(reply.finish, reply.finish), "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}

    def fault(self, message):
        return self.error(500, message)

    def error(self, status, message):
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}


class WholeAnthropic(Anthropic):
    """For a request without `stream`: nothing is sent until the whole message is known."""

    content_type = "application/json"
    keep_alive = b""

    def frame(self, chunk):
        return json.dumps(chunk).encode()

    def start(self):
        self.message = next(super().start())["message"]
        return ()

    def step(self, step):
        if isinstance(step, Think):
            block = {"type": "thinking", "thinking": step.text, "signature": signature(step.text)}
        elif isinstance(step, Call):
            block = next(super().step(step))["content_block"] | {"input": json.loads(step.arguments)}
        else:
            block = {"type": "text", "text": step}
        self.message["content"].append(block)
        return ()

    def end(self, reply):
        last = next(super().end(reply))
        yield self.message | last["delta"] | {"usage": last["usage"]}


def block(index, start, *deltas):
    """The steps that send one block of your own."""
    return [
        Raw({"type": "content_block_start", "index": index, "content_block": start}),
        *[Raw({"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas],
        Raw({"type": "content_block_stop", "index": index}),
    ]
