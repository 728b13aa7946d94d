"""Reads the events of Anthropic's Messages protocol."""

from agentdock_contracts import Json

from .assembler import Assembler, Draft
from .citations import block_citations
from .failures import provider_error
from .values import parse_arguments

PAUSES = ("pause_turn", "compaction")
"""After these reasons, Anthropic goes on with a reply if it gets it back."""


class EventReader:
    """Reads one reply, through all the requests that its pauses take. Blocks arrive one after another."""

    def __init__(self, reply: Assembler, *, signs: bool) -> None:
        self.paused = False
        self.container: str | None = None
        self._reply = reply
        self._signs = signs
        self._block: dict[str, Json] = {}
        self._draft = Draft(kind="custom")
        self._last_tool: Draft | None = None
        self._called = False
        self._usages: list[tuple[dict[str, Json], dict[str, Json]]] = []

    def read(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                delta = event["delta"]
                if text := delta.get("text"):
                    self._reply.delta("text", text)
                else:
                    self._extend(delta)
            case "content_block_start":
                self._begin(event["content_block"])
            case "content_block_stop":
                self._end()
            case "message_start" | "message":
                self._start(event.get("message") or event)
            case "message_delta":
                if self._usages:
                    self._usages[-1][1].update(event.get("usage") or {})
                self._finish(event["delta"])
            case "error" | None if event.get("error"):
                raise provider_error(event)

    def report_usage(self) -> None:
        """Give the assembler what all the requests consumed, also if the last one failed."""
        if self._usages:
            self._reply.meter.read_anthropic(self._usages)

    def _start(self, message: dict[str, Json]) -> None:
        """Calls that Claude's own code makes come whole, as does the answer of a server that can't stream."""
        self._usages.append((message.get("usage") or {}, {}))
        for block in message.get("content") or ():
            self._begin(block)
            self._end()
        self._finish(message)

    def _begin(self, block: dict[str, Json]) -> None:
        reply, self._block = self._reply, block
        match block["type"]:
            case "text":
                self._draft = reply.begin("text")
                reply.delta("text", block.get("text") or "")
            case "thinking" | "redacted_thinking":
                self._draft = reply.begin("reasoning")
                reply.delta("reasoning", block.get("thinking") or "")
            case "tool_use":
                self._draft = self._last_tool = reply.call(id=block["id"], name=block["name"], new=True)
                self._called = True
            case kind:
                self._draft = self._last_tool = Draft(kind="custom", name=kind)

    def _extend(self, delta: dict[str, Json]) -> None:
        reply, block = self._reply, self._block
        match delta.get("type"):
            case "thinking_delta":
                reply.delta("reasoning", delta["thinking"])
            case "input_json_delta" if delta["partial_json"]:
                reply.count(len(delta["partial_json"]))
                self._draft.pieces.append(delta["partial_json"])
            case "citations_delta":
                reply.count(len(str(delta)))
                block["citations"] = block.get("citations") or []
                block["citations"].append(delta["citation"])
            case "signature_delta" | "compaction_delta":
                for key, piece in delta.items():
                    if key != "type" and isinstance(piece, str):
                        reply.count(len(piece))
                        block[key] = (block.get(key) or "") + piece

    def _end(self) -> None:
        reply, block, draft = self._reply, self._block, self._draft
        match block.get("type"):
            case "text" if sources := block.get("citations"):
                for part in block_citations(sources, reply.span()):
                    reply.add(part)
                # The others name a document by its place in the request, which a summary changes.
                if searched := [source for source in sources if "encrypted_index" in source]:
                    draft.native["block"] = {"citations": searched}
            case "thinking" if block.get("signature") or not self._signs:
                draft.native["block"] = {"type": "thinking", "signature": block.get("signature") or ""}
            case "redacted_thinking":
                reply.count(len(block["data"]))
                draft.native["block"] = block
            case "tool_use":
                if block.get("input") and not draft.pieces:
                    reply.call(arguments=block["input"])
                if labels := call_labels(block):
                    draft.native["block"] = labels
            case "text" | "thinking" | None:
                pass
            case _:
                self._end_own_tool(block, draft)
        self._block = {}

    def _end_own_tool(self, block: dict[str, Json], draft: Draft) -> None:
        if draft.pieces:
            block["input"] = parse_arguments("".join(draft.pieces)) or {}
        draft.native["block"] = block
        self._reply.count(len(str(block)))
        self._reply.meter.charge_for(block)
        self._reply.add(draft)
        self._reply.show(draft)

    def _finish(self, message: dict[str, Json]) -> None:
        if container := message.get("container"):
            self.container = container["id"]
            if self._last_tool and container.get("expires_at"):
                self._last_tool.native["container"] = {key: container[key] for key in ("id", "expires_at")}
        reason = message.get("stop_reason")
        if reason in PAUSES and not self._called:
            self.paused = True
        elif reason:
            self._reply.finish(reason)


def call_labels(block: dict[str, Json]) -> dict[str, Json]:
    """What must go back with a call besides its id, name and input, such as the code that made it."""
    labels = {key: block[key] for key in ("caller", "toolset_name") if block.get(key)}
    return {key: value for key, value in labels.items() if value != {"type": "direct"}}
