"""Requests that are too costly, or that ask for what wouldn't happen, are refused by name."""

import pytest

from support import graphs

RUN = {"assistant_id": "steps", "input": {"log": []}}
MANY = {"log": [1] * 1000}


@pytest.fixture
async def post(serve):
    """Posts to a path in which `{thread}` stands for a thread that has had a run."""
    client = await serve({"steps": graphs.steps()})
    thread = (await client.threads.create())["thread_id"]
    await client.runs.wait(thread, "steps", input={"log": []})
    return lambda path, body: client.http.client.post(path.format(thread=f"/threads/{thread}"), json=body)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/threads/search", {"values": MANY}, "values"),
        ("/threads/count", {"metadata": MANY}, "metadata"),
        ("/assistants/search", {"metadata": MANY}, "metadata"),
        ("/assistants/steps/versions", {"metadata": MANY}, "metadata"),
        ("/runs/crons/count", {"metadata": MANY}, "metadata"),
        ("/store/items/search", {"filter": MANY}, "filter"),
        ("{thread}/history", {"metadata": MANY}, "metadata"),
        ("{thread}/history", {"select": ["values"] * 1000}, "select"),
        ("{thread}/history", {"before": "\N{SNOWMAN}" * 100}, "before"),
        (
            "{thread}/state/checkpoint",
            {"checkpoint": {"checkpoint_id": "\N{SNOWMAN}" * 100}},
            "checkpoint_id",
        ),
        ("{thread}/runs", {**RUN, "checkpoint_id": "\N{SNOWMAN}" * 100}, "checkpoint_id"),
        ("{thread}/runs", {"assistant_id": "steps", "command": {"goto": ["one"] * 1001}}, "goto"),
        ("{thread}/runs", {**RUN, "on_disconnect": "cancel"}, "on_disconnect"),
        ("/runs/batch", [{**RUN, "on_disconnect": "cancel"}], "on_disconnect"),
        ("{thread}/runs/wait", {**RUN, "on_completion": "delete"}, "on_completion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_refusal_names_the_field(post, path, body, field):
    response = await post(path, body)
    assert response.status_code == 422
    assert field in response.json()["detail"]
