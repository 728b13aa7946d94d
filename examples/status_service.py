"""A service that says where a run stands, by reducing its stream. It needs only `agentdock-contracts`.

Give it the address of an agent's routes, such as those of tenant_service.py, and a port:

    python examples/status_service.py http://127.0.0.1:8000/agent 8001

`GET /RUN_ID` follows the run until it ends or waits. The caller's own token decides which runs it may see.
"""

import json
import sys
from collections.abc import Iterator
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import quote, unquote
from urllib.request import Request, urlopen

from agentdock_contracts import AgentEvent, AgentReducerState, parse_agent_event, reduce_agent_events


def events(agent_url: str, run_id: str, authorization: str) -> Iterator[AgentEvent]:
    headers = {"accept": "application/x-ndjson", "authorization": authorization}
    request = Request(f"{agent_url}/runs/{quote(run_id, safe='')}/events", headers=headers)
    with urlopen(request, timeout=60) as lines:
        for line in lines:
            # Blank lines keep the connection open, and an error takes the place of the last event.
            if line.strip() and json.loads(line)["type"] != "error":
                yield parse_agent_event(line)


def summary(state: AgentReducerState) -> dict[str, object]:
    waiting = state.interrupt.actions if state.interrupt else []
    return {
        "status": state.status,
        "text": [message.text for message in state.messages if message.text],
        "called": [call.name for call in state.tool_calls],
        "waitingFor": [request.tool_call.name for request in waiting],
        "tokens": state.usage.total_tokens,
    }


class Status(BaseHTTPRequestHandler):
    agent_url: str

    def do_GET(self) -> None:
        stream = events(self.agent_url, unquote(self.path[1:]), self.headers.get("authorization", ""))
        try:
            state = reduce_agent_events(stream)
        except HTTPError as refusal:
            return self.send_error(refusal.code)
        except (OSError, HTTPException):
            return self.send_error(502, "The agent is unreachable")
        if state.status in ("idle", "running"):
            return self.send_error(502, "The stream ended before the run did")
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(summary(state)).encode())
        return None


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    Status.agent_url = sys.argv[1]
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Status).serve_forever()
