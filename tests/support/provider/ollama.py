"""Ollama's chat protocol."""

import json

from .script import Call, Think, require, words


class Ollama:
    path = "/api/chat"
    content_type = "application/x-ndjson"
    keep_alive = b"\n"

    def __init__(self, body):
        self.body = body

    def frame(self, chunk):
        return json.dumps(chunk).encode() + b"\n"

    def check(self):
        require(self.body["messages"], "messages is empty")
        waiting = []
        for message in self.body["messages"]:
            require(isinstance(message["content"], str), "content must be a string")
            if message["role"] == "tool":
                require(
                    waiting and waiting.pop(0) == message["tool_name"], f"a result has no call: {message}"
                )
                continue
            require(not waiting, f"calls are unanswered: {waiting}")
            require(
                message["content"] or message.get("tool_calls") or message.get("images"), "an empty message"
            )
            for call in message.get("tool_calls", ()):
                require(isinstance(call["function"]["arguments"], dict), f"arguments are no object: {call}")
                waiting.append(call["function"]["name"])
        require(not waiting, f"calls are unanswered: {waiting}")

    def chunk(self, **fields):
        message = {"role": "assistant", "content": "", **fields}
        return {"model": self.body["model"], "message": message, "done": False}

    def start(self):
        return ()

    def step(self, step):
        if isinstance(step, Think):
            yield from (self.chunk(thinking=word) for word in words(step.text))
        elif isinstance(step, Call):
            function = {"name": step.name, "arguments": json.loads(step.arguments or "null")}
            yield self.chunk(tool_calls=[{"id": step.call_id("call"), "function": function}])
        else:
            yield from (self.chunk(content=word) for word in words(step))

    def end(self, reply):
        usage = reply.usage or {}
        if isinstance(usage, tuple):
            usage = {"prompt_eval_count": usage[0], "eval_count": usage[1]}
        reason = "stop" if reply.finish == "tool_calls" else reply.finish
        yield {**self.chunk(), "done": True, "done_reason": reason, **usage}

    def fault(self, message):
        return {"error": message}

    def error(self, status, message):
        return {"error": message}
