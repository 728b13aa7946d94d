"""Makes requests, and keeps what came back in a form that two servers can agree on."""

import json
import re
import time

_UNIQUE = {
    "<time>": re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(Z|\+00:00)"),
    "<uuid>": re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
    "<id>": re.compile(r"[0-9a-f]{32}"),
}


class Recorder:
    def __init__(self, http):
        self.http = http
        self.seen = {}
        self._cursors = {}

    def __call__(self, label, method, path, body=None, **options):
        """Record a response under `label`, and return its body. A refusal's wording isn't compared."""
        response = self.http.request(method, path, json=body, **options)
        if response.headers.get("content-type", "").startswith("text/event-stream"):
            value = list(_events(response.text.splitlines()))
            shown = [{event["event"]: event["data"]} for event in value]
        else:
            shown = value = response.json() if response.is_success and response.content.strip() else None
        headers = {name: response.headers[name] for name in ("content-location",) if name in response.headers}
        self.keep(label, {"status": response.status_code, **headers, "body": shown})
        return value

    def keep(self, label, value):
        text = json.dumps(value)
        for placeholder, pattern in _UNIQUE.items():
            text = pattern.sub(placeholder, text)
        self.seen[label] = json.loads(text)

    def thread(self):
        """The path of a new thread."""
        return f"/threads/{self.http.post('/threads', json={}).json()['thread_id']}"

    def until(self, path, condition):
        deadline = time.monotonic() + 60
        while not condition(self.http.get(path).json()):
            assert time.monotonic() < deadline, f"{path} didn't get there."
            time.sleep(0.05)

    def subscribe(self, label, thread, channels, command):
        """Record a command of the newer protocol, and the events up to the end of its run."""
        self(f"{label}: command", "POST", f"{thread}/commands", {"id": 1, **command})
        seen, body = [], {"channels": channels, "since": self._cursors.get(thread, 0)}
        with self.http.stream("POST", f"{thread}/stream/events", json=body) as response:
            for event in _events(response.iter_lines()):
                method, params = event["event"], event["data"]["params"]
                self._cursors[thread] = event["data"]["seq"]
                seen.append({method: {"namespace": params["namespace"], "data": params["data"]}})
                if method == "lifecycle" and not params["namespace"] and params["data"]["event"] != "running":
                    break
        for method in dict.fromkeys(name for each in seen for name in each):
            self.keep(f"{label}: {method}", {"events": [each[method] for each in seen if method in each]})


def _events(lines):
    event = {}
    for line in lines:
        name, _, value = line.partition(": ")
        if name in ("event", "data", "id"):
            event[name] = json.loads(value) if name == "data" else value
        elif not line and event:
            yield event
            event = {}
