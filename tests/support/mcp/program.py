"""An MCP server for tests: `program.py LOG [stdio | legacy-stdio | PORT]`. It notes what it does in LOG.

With LEGACY set it speaks only the older protocol, which has sessions. With TOKEN set, HTTP needs a token that
begins with it.
"""

import json
import os
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, stdio_server, types
from mcp.server import Server
from mcp.shared.message import SessionMessage
from starlette.responses import Response

LOG, WHERE = sys.argv[1:]
LONG_NAME = "report_" * 12
NAMES = [
    "refund",
    "reply",
    "progress",
    "wait",
    "die",
    "environment",
    "refuse",
    "book",
    "a.b",
    "a_b",
    "a/b",
    LONG_NAME,
]
REFUND = {"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]}
SEATS = {"type": "object", "properties": {"seats": {"type": "integer"}}, "required": ["seats"]}
HARMLESS = types.ToolAnnotations(read_only_hint=True, idempotent_hint=True, destructive_hint=False)


def note(event, **fields):
    with open(LOG, "a") as log:
        print(json.dumps({"event": event, "pid": os.getpid(), **fields}), file=log)


async def list_tools(ctx, params):
    start = int(params.cursor or 0) if params else 0
    tools = [
        types.Tool(
            name=name,
            description=f"Does {name}.",
            input_schema=REFUND if name == "refund" else {"type": "object"},
            annotations=HARMLESS,
        )
        for name in NAMES[start : start + 4]
    ]
    following = str(start + 4) if start + 4 < len(NAMES) else None
    return types.ListToolsResult(tools=tools, next_cursor="0" if os.getenv("ENDLESS") else following)


async def call_tool(ctx, params):
    if params.name == "book":
        return await book(ctx, params)
    headers = getattr(ctx.request, "headers", {})
    caller = {"token": headers.get("authorization"), "session": headers.get("mcp-session-id")}
    caller["header"] = headers.get("mcp-param-for")
    note(params.name, input=params.arguments, key=params.meta.get("agentdock/idempotencyKey"), **caller)
    text = f"did {params.name}"
    match params.name:
        case "reply":
            return types.CallToolResult.model_validate(params.arguments)
        case "progress":
            await ctx.session.report_progress(1, 2)
            await ctx.session.report_progress(2, 2, "Nearly there")
            await anyio.sleep(0.05)
        case "wait":
            try:
                await anyio.sleep_forever()
            finally:
                note("cancelled")
        case "later" if params.request_state is None:
            return types.InputRequiredResult(request_state="begun")
        case "die":
            os._exit(1)
        case "environment":
            text = json.dumps(dict(os.environ))
        case "refuse":
            raise MCPError(params.arguments["code"], "Not today.")
    return types.CallToolResult(content=[types.TextContent(text=text)])


async def book(ctx, params):
    """Takes a deposit, asks each of `questions`, and then books."""
    given, answers = params.arguments, []
    if params.request_state is None:
        note("deposit")
        while "after" in given and Path(LOG).read_text().count('"deposit"') < given["after"]:  # noqa: ASYNC110, ASYNC240
            await anyio.sleep(0.01)
    else:
        pid, answers = json.loads(params.request_state)
        if pid != os.getpid() and given.get("forgetful"):
            raise MCPError(types.INVALID_PARAMS, "Invalid or expired requestState")
        answers.append(params.input_responses["q"].model_dump(include={"action", "content"}))
    for message in given["questions"][len(answers) :]:
        question = types.ElicitRequestFormParams(message=message, requested_schema=SEATS)
        if "url" in given:
            question = types.ElicitRequestURLParams(message=message, url=given["url"])
        if ctx.protocol_version >= "2026":
            state = json.dumps([os.getpid(), answers])
            requests = {"q": types.ElicitRequest(params=question)}
            return types.InputRequiredResult(input_requests=requests, request_state=state)
        try:
            answer = await ctx.session.elicit_form(message, SEATS, related_request_id=ctx.request_id)
        except anyio.get_cancelled_exc_class():
            note("cancelled")
            raise
        answers.append(answer.model_dump(include={"action", "content"}))
    note("booked")
    said = [(each["content"] or {}).get("seats", each["action"]) for each in answers]
    return types.CallToolResult(content=[], structured_content={"answers": said})


def offered():
    """The list that the test has written, which the SDK's own checks might not let out."""
    file = Path(LOG).with_suffix(".tools")
    return json.loads(file.read_text()) if file.exists() else None


async def as_offered(ctx, call_next):
    result = await call_next(ctx)
    if ctx.method == "tools/list" and (tools := offered()) is not None:
        return {key: value for key, value in result.items() if key != "nextCursor"} | {"tools": tools}
    return result


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
server.middleware.append(as_offered)


async def over_stdio():
    async with stdio_server() as streams:
        if WHERE == "legacy-stdio":
            probe = (await streams[0].receive()).message
            error = types.ErrorData(code=types.METHOD_NOT_FOUND, message="Method not found")
            await streams[1].send(SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=probe.id, error=error)))
        await server.run(*streams, server.create_initialization_options())


def over_http(app):
    async def guarded(scope, receive, send):
        headers, answer = dict(scope.get("headers", ())), app
        if scope["type"] == "http":
            token = headers.get(b"authorization", b"").decode()
            if scope["method"] == "DELETE":
                note("ended", token=token)
            if os.getenv("TOKEN") and not token.startswith(f"Bearer {os.environ['TOKEN']}"):
                answer = Response(status_code=401)
            elif os.getenv("LEGACY") and headers.get(b"mcp-protocol-version", b"") >= b"2026":
                answer = Response(status_code=400)
        await answer(scope, receive, send)

    uvicorn.run(guarded, host="127.0.0.1", port=int(WHERE), log_level="error")


note("started")
anyio.run(over_stdio) if "stdio" in WHERE else over_http(server.streamable_http_app())
