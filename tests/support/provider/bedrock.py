"""Bedrock's ConverseStream, in the binary framing of AWS."""

import json
import re
import struct
from zlib import crc32

from .script import Call, Think, require, signature, words

_DOCUMENT_NAME = re.compile(r"[A-Za-z0-9()\[\]-]+( [A-Za-z0-9()\[\]-]+)*")


class Bedrock:
    path = "/model/{model}/converse-stream"
    content_type = "application/vnd.amazon.eventstream"
    keep_alive = b""

    def __init__(self, body):
        self.body = body
        self.blocks = 0

    def frame(self, chunk):
        ((name, fields),) = chunk.items()
        kind = "exception" if name.endswith("Exception") else "event"
        headers = b"".join(
            struct.pack(f">B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
            for key, value in {":message-type": kind, f":{kind}-type": name}.items()
        )
        payload = json.dumps(fields).encode()
        prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        message = prelude + struct.pack(">I", crc32(prelude)) + headers + payload
        return message + struct.pack(">I", crc32(message))

    def check(self):
        names = []
        for message in self.body["messages"]:
            documents = [block["document"]["name"] for block in message["content"] if "document" in block]
            require(not documents or any("text" in block for block in message["content"]), "a lone document")
            names += documents
        require(all(map(_DOCUMENT_NAME.fullmatch, names)), f"an illegal document name in {names}")
        require(len(set(names)) == len(names), f"duplicate document names in {names}")

    def start(self):
        yield {"messageStart": {"role": "assistant"}}

    def step(self, step):
        place, self.blocks = {"contentBlockIndex": self.blocks}, self.blocks + 1
        if isinstance(step, Think):
            deltas = [
                {"reasoningContent": each}
                for each in ({"text": step.text}, {"signature": signature(step.text)})
            ]
        elif isinstance(step, Call):
            start = {"toolUse": {"toolUseId": step.call_id("tooluse"), "name": step.name}}
            yield {"contentBlockStart": {**place, "start": start}}
            deltas = [{"toolUse": {"input": step.arguments}}]
        else:
            deltas = [{"text": word} for word in words(step)]
        yield from ({"contentBlockDelta": {**place, "delta": delta}} for delta in deltas)
        yield {"contentBlockStop": place}

    def end(self, reply):
        yield {"messageStop": {"stopReason": "tool_use" if reply.finish == "tool_calls" else "end_turn"}}
        usage = {
            "inputTokens": reply.usage[0],
            "outputTokens": reply.usage[1],
            "totalTokens": sum(reply.usage),
        }
        yield {"metadata": {"usage": usage, "metrics": {"latencyMs": 1}}}

    def fault(self, message):
        return {"modelStreamErrorException": {"message": message}}

    def error(self, status, message):
        return {"message": message}
