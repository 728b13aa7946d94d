"""OpenAI's Responses protocol."""

from uuid import uuid4

from .script import LEGAL_NAME, Call, Think, event, halves, require, require_arguments, signature, words


class Responses:
    path = "/v1/responses"
    content_type = "text/event-stream"
    keep_alive = b": keep-alive\n\n"
    frame = staticmethod(event)

    def __init__(self, body):
        self.body = body
        self.output = []

    def check(self):
        items = self.body["input"]
        require(items, "input is empty")
        for tool in self.body.get("tools", ()):
            require(tool["type"] != "function" or LEGAL_NAME.fullmatch(tool["name"]), f"illegal tool {tool}")
        waiting = set()
        for item, after in zip(items, [*items[1:], {}], strict=True):
            match item.get("type", "message"):
                case "function_call":
                    require(LEGAL_NAME.fullmatch(item["name"]), f"illegal tool name in {item}")
                    require(0 < len(item["call_id"]) <= 64, f"illegal call id in {item}")
                    require(item["call_id"] not in waiting, f"a call id is repeated: {item}")
                    require_arguments(item["arguments"])
                    waiting.add(item["call_id"])
                case "function_call_output":
                    require(item["call_id"] in waiting, f"a result has no call: {item}")
                    waiting.remove(item["call_id"])
                case "reasoning":
                    summary = "".join(part["text"] for part in item["summary"])
                    require(item["encrypted_content"] == signature(summary), "reasoning can't be decrypted")
                    require(after.get("id"), "reasoning was provided without its required following item")
                case "message":
                    content = item["content"]
                    require(content and (isinstance(content, str) or content[0].get("text") != ""), "empty")
                    require(item["role"] == "assistant" or not waiting, f"calls are unanswered: {waiting}")
        require(not waiting, f"calls are unanswered: {waiting}")

    def response(self, status, **fields):
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": self.body["model"]}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return {**head, **tools, "status": status, "output": self.output, **fields}

    def start(self):
        yield {"type": "response.created", "response": self.response("in_progress", output=[])}

    def step(self, step):
        if isinstance(step, Think):
            part = {"type": "summary_text", "text": step.text}
            begun = {"type": "reasoning", "id": f"rs_{uuid4().hex}", "summary": []}
            rest = {"summary": [part], "encrypted_content": signature(step.text)}
            events = [("reasoning_summary_part.added", {"part": {**part, "text": ""}})]
            events += [("reasoning_summary_text.delta", {"delta": word}) for word in words(step.text)]
        elif isinstance(step, Call):
            begun = {"type": "function_call", "id": f"fc_{uuid4().hex}", "arguments": ""}
            begun |= {"name": step.name, "call_id": step.call_id("call")}
            rest = {"arguments": step.arguments, "status": "completed"}
            events = [("function_call_arguments.delta", {"delta": half}) for half in halves(step.arguments)]
        else:
            begun = {"type": "message", "id": f"msg_{uuid4().hex}", "role": "assistant", "content": []}
            begun |= {"phase": "final_answer", "status": "in_progress"}
            rest = {
                "content": [{"type": "output_text", "text": step, "annotations": []}],
                "status": "completed",
            }
            events = [("output_text.delta", {"delta": word}) for word in words(step)]
            events.append(("output_text.done", {"text": step}))
        place = {"output_index": len(self.output)}
        within = {**place, "item_id": begun["id"], "content_index": 0, "summary_index": 0}
        self.output.append({**begun, **rest})
        yield {"type": "response.output_item.added", **place, "item": begun}
        yield from ({"type": f"response.{name}", **within, **fields} for name, fields in events)
        yield {"type": "response.output_item.done", **place, "item": self.output[-1]}

    def end(self, reply):
        usage = reply.usage
        if isinstance(usage, tuple):
            usage = {"input_tokens": usage[0], "output_tokens": usage[1], "total_tokens": sum(usage)}
        reasons = {"stop": None, "tool_calls": None, "length": "max_output_tokens"}
        reason = reasons.get(reply.finish, reply.finish)
        status = "incomplete" if reason else "completed"
        response = self.response(status, usage=usage, incomplete_details=reason and {"reason": reason})
        yield {"type": f"response.{status}", "response": response}

    def fault(self, message):
        error = {"code": "server_error", "message": message}
        return {"type": "response.failed", "response": self.response("failed", error=error)}

    def error(self, status, message):
        return {
            "error": {
                "message": message,
                "type": "server_error" if status >= 500 else "invalid_request_error",
            }
        }
