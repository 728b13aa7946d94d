"""An MCP server for tests: `mcp_server.py LOG [stdio | PORT]`. It notes what it does in the file LOG.

With LEGACY set it speaks only the older protocol, which has sessions. With TOKEN set, HTTP needs that token.
"""

import json
import os
import sys

import anyio
import uvicorn
from mcp import MCPError, stdio_server, types
from mcp.server import Server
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
    "a.b",
    "a_b",
    "a/b",
    LONG_NAME,
]
REFUND = {"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]}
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
    note(params.name, input=params.arguments, key=params.meta.get("agentdock/idempotencyKey"))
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
        case "die":
            os._exit(1)
        case "environment":
            text = json.dumps(dict(os.environ))
        case "refuse":
            raise MCPError(params.arguments["code"], "Not today.")
    return types.CallToolResult(content=[types.TextContent(text=text)])


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def over_http(app):
    async def guarded(scope, receive, send):
        headers, answer = dict(scope.get("headers", ())), app
        if scope["type"] == "http":
            if (
                os.getenv("TOKEN")
                and headers.get(b"authorization") != f"Bearer {os.environ['TOKEN']}".encode()
            ):
                answer = Response(status_code=401)
            elif os.getenv("LEGACY") and headers.get(b"mcp-protocol-version", b"") >= b"2026":
                answer = Response(status_code=400)
        await answer(scope, receive, send)

    uvicorn.run(guarded, host="127.0.0.1", port=int(WHERE), log_level="error")


note("started")
anyio.run(over_stdio) if WHERE == "stdio" else over_http(server.streamable_http_app())
