"""Serves a project with the installed command, and runs its graph."""

import json
import subprocess
from pathlib import Path

from langgraph_sdk import get_sync_client

Path("langgraph.json").write_text(
    json.dumps({"dependencies": ["."], "graphs": {"agent": "./agent.py:graph"}})
)
Path("agent.py").write_text("""
from langgraph.graph import START, MessagesState, StateGraph
builder = StateGraph(MessagesState).add_node("greet", lambda state: {"messages": [("ai", "Hello")]})
graph = builder.add_edge(START, "greet").compile()
""")
command = ["agentdock-server", "dev", "--no-reload", "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        client = get_sync_client(url=server.stdout.readline().strip().partition(" at ")[2], api_key=None)
        print(client.runs.wait(None, "agent", input={"messages": []})["messages"][-1]["content"])
    finally:
        server.terminate()
