"""Chat Completions, as OpenAI, OpenRouter and compatible servers speak it."""

from .script import (
    LEGAL_NAME,
    Call,
    Think,
    delta,
    event,
    halves,
    require,
    require_arguments,
    signature,
    words,
)


class ChatCompletions:
    path = "/v1/chat/completions"
    content_type = "text/event-stream"
    keep_alive = b": keep-alive\n\n"
    frame = staticmethod(event)

    def __init__(self, body):
        self.body = body
        self.calls = 0

    def check(self):
        body = self.body
        require(body.get("messages"), "messages is empty")
        require(body.get("tools") != [], "tools is an empty list")
        require(
            "tools" in body or not {"tool_choice", "parallel_tool_calls"} & set(body), "there are no tools"
        )
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                require(LEGAL_NAME.fullmatch(tool["function"]["name"]), f"illegal tool name in {tool}")
        waiting, before = set(), None
        for message in body["messages"]:
            role = message["role"]
            if role == "tool":
                require(message["tool_call_id"] in waiting, f"a result has no call: {message}")
                blocks_allowed = "claude" in body["model"]
                require(
                    isinstance(message["content"], str) or blocks_allowed, "a tool's content must be text"
                )
                waiting.remove(message["tool_call_id"])
            else:
                require(not waiting, f"calls are unanswered: {waiting}")
                require(role != before, f"two {role} messages in a row")
                require(message.get("content") or message.get("tool_calls"), f"an empty {role} message")
                waiting = self.check_calls(message.get("tool_calls"))
            for block in message.get("reasoning_details", ()):
                require("/" in body["model"], "reasoning_details is an unknown field")
                if block["type"] == "reasoning.text":
                    require(block.get("signature") == signature(block["text"]), "invalid signature")
            before = role
        require(not waiting, f"calls are unanswered: {waiting}")
        require(before != "assistant", "the last message is the assistant's")

    def check_calls(self, calls):
        require(calls != [], "tool_calls is an empty list")
        ids = [call["id"] for call in calls or ()]
        require(all(ids) and len(set(ids)) == len(ids), f"a call id is empty or repeated: {ids}")
        for call in calls or ():
            require(LEGAL_NAME.fullmatch(call["function"]["name"]), f"illegal tool name in {call}")
            require_arguments(call["function"]["arguments"])
        return set(ids)

    def start(self):
        yield delta(role="assistant", content="").chunk

    def step(self, step):
        if isinstance(step, Think) and "/" in self.body["model"]:  # OpenRouter names models as vendor/model.
            block = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
            for word in words(step.text):
                yield delta(reasoning=word, reasoning_details=[{**block, "text": word}]).chunk
            yield delta(reasoning_details=[{**block, "signature": signature(step.text)}]).chunk
        elif isinstance(step, Think):
            yield from (delta(reasoning_content=word).chunk for word in words(step.text))
        elif isinstance(step, Call):
            index, self.calls = self.calls, self.calls + 1
            function = {"name": step.name, "arguments": ""}
            head = {"index": index, "id": step.call_id("call"), "type": "function", "function": function}
            yield delta(tool_calls=[head]).chunk
            for half in halves(step.arguments):
                yield delta(tool_calls=[{"index": index, "function": {"arguments": half}}]).chunk
        else:
            yield from (delta(content=word).chunk for word in words(step))

    def end(self, reply):
        yield delta(reply.finish).chunk
        usage = reply.usage
        if isinstance(usage, tuple):
            usage = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
        if usage and self.body.get("stream_options", {}).get("include_usage"):
            yield {**delta().chunk, "choices": [], "usage": usage}
        yield b"data: [DONE]\n\n"

    def fault(self, message):
        return self.error(500, message)

    def error(self, status, message):
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "code": None}}
