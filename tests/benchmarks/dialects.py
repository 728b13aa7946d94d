"""One reply in each wire format: the events before the text, the event for a delta, and the events after."""

import json
from secrets import token_hex

TEXT = "<text>"
"""Stands for a delta's text, so that its event is encoded once for each reply."""


def chat_completions(calls, tokens):
    head = {
        "id": f"chatcmpl-{token_hex(8)}",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "bench",
    }

    def chunk(delta, finish=None):
        return _event({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    before = [chunk({"role": "assistant", "content": None if calls else ""})]
    for index, arguments in enumerate(calls):
        call = {
            "id": f"call_{token_hex(8)}",
            "type": "function",
            "function": {"name": "lookup", "arguments": ""},
        }
        before.append(chunk({"tool_calls": [{"index": index, **call}]}))
        before.append(
            chunk({"tool_calls": [{"index": index, "function": {"arguments": json.dumps(arguments)}}]})
        )
    usage = {"prompt_tokens": tokens, "completion_tokens": 20, "total_tokens": tokens + 20}
    finish = chunk({}, "tool_calls" if calls else "stop")
    after = [finish, _event({**head, "choices": [], "usage": usage}), "data: [DONE]\n\n"]
    return before, chunk({"content": TEXT}), lambda text: after


def whole_completion(calls, text, tokens):
    """Chat Completions for a client that doesn't stream."""
    functions = [{"name": "lookup", "arguments": json.dumps(arguments)} for arguments in calls]
    tool_calls = [{"id": f"call_{token_hex(8)}", "type": "function", "function": each} for each in functions]
    message = {"role": "assistant", "content": None if calls else text, "tool_calls": tool_calls or None}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": tokens, "completion_tokens": 20, "total_tokens": tokens + 20}
    head = {"id": f"chatcmpl-{token_hex(8)}", "object": "chat.completion", "created": 1, "model": "bench"}
    return json.dumps({**head, "choices": [choice], "usage": usage})


def responses(calls, tokens):
    response = {"id": f"resp_{token_hex(8)}", "object": "response", "created_at": 1, "model": "bench"}
    response |= {"output": [], "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    message = {"id": f"msg_{token_hex(8)}", "type": "message", "role": "assistant", "content": []}
    place = {"item_id": message["id"], "output_index": 0, "content_index": 0}
    part = {"type": "output_text", "text": "", "annotations": []}

    def event(kind, **fields):
        return f"event: response.{kind}\n" + _event(
            {"type": f"response.{kind}", "sequence_number": 0, **fields}
        )

    before, items = [event("created", response={**response, "status": "in_progress"})], []
    for index, arguments in enumerate(map(json.dumps, calls)):
        item = {"id": f"fc_{token_hex(8)}", "type": "function_call", "call_id": f"call_{token_hex(8)}"}
        items.append(item := {**item, "name": "lookup", "arguments": arguments, "status": "completed"})
        at = {"item_id": item["id"], "output_index": index}
        before += [
            event(
                "output_item.added",
                output_index=index,
                item={**item, "arguments": "", "status": "in_progress"},
            ),
            event("function_call_arguments.delta", **at, delta=arguments),
            event("function_call_arguments.done", **at, name="lookup", arguments=arguments),
            event("output_item.done", output_index=index, item=item),
        ]
    if not calls:
        before.append(event("output_item.added", output_index=0, item={**message, "status": "in_progress"}))
        before.append(event("content_part.added", **place, part=part))

    def after(text):
        done = {**message, "status": "completed", "content": [{**part, "text": text}]}
        usage = {"input_tokens": tokens, "output_tokens": 20, "total_tokens": tokens + 20}
        usage |= {
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        if not calls:
            yield event("output_text.done", **place, text=text, logprobs=[])
            yield event("content_part.done", **place, part=done["content"][0])
            yield event("output_item.done", output_index=0, item=done)
        yield event(
            "completed",
            response={**response, "status": "completed", "output": items or [done], "usage": usage},
        )

    return before, event("output_text.delta", **place, delta=TEXT, logprobs=[]), after


def anthropic(calls, tokens):
    def event(kind, **fields):
        return f"event: {kind}\n" + _event({"type": kind, **fields})

    message = {"id": f"msg_{token_hex(8)}", "type": "message", "role": "assistant", "model": "bench"}
    message |= {"content": [], "usage": {"input_tokens": tokens, "output_tokens": 1}}
    before = [event("message_start", message=message)]
    for index, arguments in enumerate(map(json.dumps, calls)):
        call = {"type": "tool_use", "id": f"toolu_{token_hex(8)}", "name": "lookup", "input": {}}
        before += [
            event("content_block_start", index=index, content_block=call),
            event(
                "content_block_delta",
                index=index,
                delta={"type": "input_json_delta", "partial_json": arguments},
            ),
            event("content_block_stop", index=index),
        ]
    ending = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    after = [event("message_delta", delta=ending, usage={"output_tokens": 20}), event("message_stop")]
    if not calls:
        before.append(event("content_block_start", index=0, content_block={"type": "text", "text": ""}))
        after.insert(0, event("content_block_stop", index=0))
    delta = event("content_block_delta", index=0, delta={"type": "text_delta", "text": TEXT})
    return before, delta, lambda text: after


def ollama(calls, tokens):
    def line(message, **fields):
        message = {"role": "assistant", "content": "", **message}
        head = {"model": "bench", "created_at": "2026-01-01T00:00:00Z", "done": False}
        return json.dumps({**head, "message": message, **fields}) + "\n"

    before = [line({"tool_calls": [{"function": {"name": "lookup", "arguments": each}}]}) for each in calls]
    after = [line({}, done=True, done_reason="stop", prompt_eval_count=tokens, eval_count=20)]
    return before, line({"content": TEXT}), lambda text: after


def _event(data):
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
