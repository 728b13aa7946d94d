"""Claims an expense and approves it, through LangGraph's own client. It takes the server's URL."""

import sys

from langgraph_sdk import get_sync_client

client = get_sync_client(url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:2024", api_key=None)
thread_id = client.threads.create()["thread_id"]

client.runs.wait(thread_id, "expenses", input={"amount": 250})
(question,) = client.threads.get_state(thread_id)["interrupts"]
print(question["value"], "Yes.")

for part in client.runs.stream(thread_id, "expenses", command={"resume": True}, stream_mode="updates"):
    if part.event == "updates":
        print(part.data)
