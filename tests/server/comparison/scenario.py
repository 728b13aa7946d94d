"""What is asked of both servers. `ask` is a `Recorder`."""

from uuid import uuid4

EMPTY = {"log": []}
HELLO = {"messages": [{"role": "user", "content": "Hi."}]}


def run(graph, given=EMPTY, **options):
    return {"assistant_id": graph, "input": given, **options}


def assistants(ask):
    made = ask("create", "POST", "/assistants", {"graph_id": "steps", "name": "a", "metadata": {"k": 1}})
    path = f"/assistants/{made['assistant_id']}"
    ask("duplicate", "POST", "/assistants", {"graph_id": "steps", "assistant_id": made["assistant_id"]})
    ask("unknown graph", "POST", "/assistants", {"graph_id": "nothing"})
    ask("update", "PATCH", path, {"metadata": {"j": 2}, "context": {"tone": "dry"}})
    ask("versions", "POST", f"{path}/versions", {})
    ask("latest", "POST", f"{path}/latest", {"version": 1})
    ask("search", "POST", "/assistants/search", {"metadata": {"k": 1}})
    ask("default", "POST", "/assistants/search", {"graph_id": "chat"})
    ask("count", "POST", "/assistants/count", {})
    ask("graph", "GET", f"{path}/graph")
    ask("schemas", "GET", f"{path}/schemas")
    nested = ask.http.post("/assistants/search", json={"graph_id": "nested"}).json()[0]["assistant_id"]
    ask("subgraphs", "GET", f"/assistants/{nested}/subgraphs")
    ask("delete", "DELETE", path)
    ask("missing", "GET", path)


def threads(ask):
    made = ask("create", "POST", "/threads", {"metadata": {"k": 1}})
    path = f"/threads/{made['thread_id']}"
    ask("duplicate", "POST", "/threads", {"thread_id": made["thread_id"]})
    ask("bad id", "GET", "/threads/nonsense")
    ask("empty state", "GET", f"{path}/state")
    ask("empty history", "POST", f"{path}/history", {})
    ask("update with no graph", "POST", f"{path}/state", {"values": EMPTY})
    ask("patch", "PATCH", path, {"metadata": {"j": 2}})
    ask("wait", "POST", f"{path}/runs/wait", run("steps"))
    ask("get", "GET", path)
    ask("state", "GET", f"{path}/state")
    history = ask("history", "POST", f"{path}/history", {"limit": 10})
    ask.keep("default limit", {"states": len(ask.http.post(f"{path}/history", json={}).json())})
    ask("past state", "GET", f"{path}/state/{history[1]['checkpoint_id']}")
    ask("unknown checkpoint", "GET", f"{path}/state/{uuid4()}")
    ask("update", "POST", f"{path}/state", {"values": {"log": ["edit"]}, "as_node": "two"})
    ask("time travel", "POST", f"{path}/runs/wait", run("steps", None, checkpoint=history[1]["checkpoint"]))
    ask("search", "POST", "/threads/search", {"metadata": {"k": 1}, "select": ["status", "values"]})
    ask("count", "POST", "/threads/count", {"metadata": {"k": 1}})
    copy = ask("copy", "POST", f"{path}/copy")
    ask("run on the copy", "POST", f"/threads/{copy['thread_id']}/runs/wait", run("steps"))
    ask("prune", "POST", "/threads/prune", {"thread_ids": [copy["thread_id"]]})
    ask("delete", "DELETE", path)
    ask("missing", "GET", path)


def runs(ask):
    thread = ask.thread()
    made = ask("create", "POST", f"{thread}/runs", run("steps", stream_resumable=True))
    path = f"{thread}/runs/{made['run_id']}"
    ask("join", "GET", f"{path}/join")
    ask("get", "GET", path)
    ask("list", "GET", f"{thread}/runs", params={"select": "status"})
    events = ask("replay", "GET", f"{path}/stream", headers={"Last-Event-ID": "-1"})
    ask("resume", "GET", f"{path}/stream", headers={"Last-Event-ID": events[-2]["id"]})
    ask("join when over", "GET", f"{path}/stream")
    ask("cancel when over", "POST", f"{path}/cancel")
    ask("delete", "DELETE", path)
    ask.keep("state after delete", {"values": ask.http.get(f"{thread}/state").json()["values"]})
    ask("stateless", "POST", "/runs/wait", run("steps"))
    ask("unknown assistant", "POST", "/runs/wait", run("nothing"))
    ask("unknown thread", "POST", f"/threads/{uuid4()}/runs/wait", run("steps"))
    ask("unknown field", "POST", "/runs/wait", run("steps", colour="red"))
    ask(
        "context and config",
        "POST",
        "/runs/wait",
        run("steps", context={"a": 1}, config={"configurable": {"b": 2}}),
    )
    ask("failure", "POST", f"{ask.thread()}/runs/wait", run("failing"))
    ask("failed thread", "POST", "/threads/search", {"status": "error", "select": ["status", "values"]})
    ask("failure streamed", "POST", "/runs/stream", run("failing"))


def streams(ask):
    for mode in ("values", "updates", "custom", "tasks", "checkpoints"):
        ask(mode, "POST", f"{ask.thread()}/runs/stream", run("steps", stream_mode=mode))
    for mode in ("messages", "messages-tuple"):
        ask(mode, "POST", f"{ask.thread()}/runs/stream", run("chat", HELLO, stream_mode=mode))
    ask("whole messages", "POST", "/runs/stream", run("tools", HELLO, stream_mode="messages"))
    ask("subgraphs", "POST", "/runs/stream", run("nested", stream_mode="updates", stream_subgraphs=True))
    for mode, kind in (("events", "event"), ("debug", "type")):
        events = ask(mode, "POST", f"{ask.thread()}/runs/stream", run("steps", stream_mode=mode))
        ask.keep(mode, {"kinds": [event["data"].get(kind) for event in events]})


def interrupts(ask):
    thread = ask.thread()
    ask("stream", "POST", f"{thread}/runs/stream", run("asking", stream_mode=["values", "updates"]))
    ask("thread", "GET", thread, params={"select": "status"})
    ask("state", "GET", f"{thread}/state")
    ask("resume", "POST", f"{thread}/runs/wait", run("asking", None, command={"resume": False}))
    ask("wait", "POST", f"{thread}/runs/wait", run("asking"))
    ask("breakpoint", "POST", "/runs/stream", run("steps", interrupt_before=["two"], stream_mode="updates"))


def busy_threads(ask):
    def occupied():
        thread = ask.thread()
        first = ask.http.post(f"{thread}/runs", json=run("slow", {"log": ["long"]})).json()
        ask.until(f"{thread}/state", lambda state: state["next"] == ["linger"])
        return thread, f"{thread}/runs/{first['run_id']}"

    def outcome(label, thread):
        statuses = [each["status"] for each in ask.http.get(f"{thread}/runs").json()]
        ask.keep(f"{label}: outcome", {"runs": statuses, "thread": ask.http.get(thread).json()["status"]})

    for strategy in ("interrupt", "rollback"):
        thread, _ = occupied()
        ask(
            strategy,
            "POST",
            f"{thread}/runs/wait",
            run("slow", {"log": ["short"]}, multitask_strategy=strategy),
        )
        outcome(strategy, thread)
        thread, first = occupied()
        ask("reject", "POST", f"{thread}/runs", run("slow", multitask_strategy="reject"))
        ask("update", "POST", f"{thread}/state", {"values": EMPTY})
        ask(f"cancel by {strategy}", "POST", f"{first}/cancel", params={"wait": 1, "action": strategy})
        ask.until(thread, lambda thread: thread["status"] != "busy")
        outcome(f"cancel by {strategy}", thread)


def store(ask):
    item = {"namespace": ["users", "ann"], "key": "likes"}
    query = {"namespace": "users.ann", "key": "likes"}
    ask("put", "PUT", "/store/items", {**item, "value": {"tea": 2}})
    ask("get", "GET", "/store/items", params=query)
    ask(
        "search",
        "POST",
        "/store/items/search",
        {"namespace_prefix": ["users"], "filter": {"tea": {"$gt": 1}}},
    )
    ask("query with no index", "POST", "/store/items/search", {"namespace_prefix": ["other"], "query": "tea"})
    ask("namespaces", "POST", "/store/namespaces", {"max_depth": 1})
    ask("dotted label", "PUT", "/store/items", {"namespace": ["a.b"], "key": "k", "value": {}})
    ask("delete", "DELETE", "/store/items", item)
    ask("missing", "GET", "/store/items", params=query)


def crons(ask):
    made = ask("create", "POST", "/runs/crons", run("steps", schedule="0 0 1 1 *"))
    ask("bad schedule", "POST", "/runs/crons", run("steps", schedule="often"))
    ask("update", "PATCH", f"/runs/crons/{made['cron_id']}", {"enabled": False})
    ask("search", "POST", "/runs/crons/search", {"select": ["schedule", "enabled"]})
    ask("count", "POST", "/runs/crons/count", {})
    ask("delete", "DELETE", f"/runs/crons/{made['cron_id']}")


def newer_protocol(ask):
    channels = ["values", "updates", "messages", "tools", "lifecycle", "input", "custom"]
    for graph, given in (("chat", HELLO), ("tools", HELLO), ("failing", EMPTY), ("asking", EMPTY)):
        thread = f"/threads/{uuid4()}"
        ask.subscribe(graph, thread, channels, {"method": "run.start", "params": run(graph, given)})
    ask.until(thread, lambda thread: thread["status"] == "interrupted")
    (interrupt,) = ask.http.get(f"{thread}/state").json()["interrupts"]
    answer = {"interrupt_id": interrupt["id"], "namespace": [], "response": "yes"}
    ask.subscribe("respond", thread, channels, {"method": "input.respond", "params": answer})
    for label, method in (("answered twice", "input.respond"), ("unknown command", "state.get")):
        reply = ask.http.post(f"{thread}/commands", json={"id": 2, "method": method, "params": answer}).json()
        ask.keep(label, {"type": reply["type"], "error": reply.get("error")})


PARTS = [assistants, threads, runs, streams, interrupts, busy_threads, store, crons, newer_protocol]
