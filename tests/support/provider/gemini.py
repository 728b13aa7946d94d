"""Gemini's streamGenerateContent."""

import json

from .script import Call, Think, event, require, words


class Gemini:
    path = "/v1beta/models/{model}"
    content_type = "text/event-stream"
    keep_alive = b"\n"
    frame = staticmethod(event)

    def __init__(self, body):
        self.body = body

    def check(self):
        require(self.body["contents"][-1]["role"] == "user", "the last turn must be the user's")
        require(all(turn["parts"] for turn in self.body["contents"]), "a turn has no parts")

    def start(self):
        return ()

    def step(self, step):
        if isinstance(step, Think):
            yield parts({"text": step.text, "thought": True})
        elif isinstance(step, Call):
            yield parts({"functionCall": {"name": step.name, "args": json.loads(step.arguments)}})
        else:
            yield from (parts({"text": word}) for word in words(step))

    def end(self, reply):
        usage = dict(zip(("promptTokenCount", "candidatesTokenCount"), reply.usage, strict=True))
        yield parts(finishReason="STOP") | {"usageMetadata": usage | {"totalTokenCount": sum(reply.usage)}}

    def fault(self, message):
        return self.error(503, message)

    def error(self, status, message):
        return {"error": {"code": status, "message": message, "status": "UNKNOWN"}}


def parts(*parts, **fields):
    """A chunk with these parts, and more fields of its candidate."""
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **fields}]}
