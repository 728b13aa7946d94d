import pytest

from agentdock import FilePart, ImagePart, InvalidArgumentError, Middleware, ToolError, tool
from agentdock_models import ScriptedModel
from agentdock_toolkit.advanced import Guardrails, Reflection, content_guard, custom_guard, length_guard
from support.agents import approve, call, collect

KEY = "sk-" + "a1B2" * 8
IMAGE = ImagePart(data=b"png", media_type="image/png")


@pytest.fixture
def fetch(dock, sqlite):
    """Runs a tool that returns or raises `value`, and checks that the key got nowhere."""

    async def fetch(value, *guards, middleware=()):
        @tool
        def get() -> object:
            """Get it."""
            if isinstance(value, Exception):
                raise value
            return value

        model = ScriptedModel([call("get"), "Done."])
        options = Guardrails(tool_results=guards).options(middleware=middleware)
        agent = dock(model, get, checkpoint=sqlite.open(), **options)
        run = await agent.stream("Go.", session_id="s")
        events, result = await collect(run), await run.result()
        assert result.text == "Done."
        assert "a1B2" not in repr([events, result, await agent.get_session("s"), model.requests])
        assert not any(
            b"a1B2" in file.read_bytes() for file in sqlite.path.parent.glob(f"{sqlite.path.name}*")
        )
        return [*result.tool_results, *result.tool_errors][0]

    return fetch


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (f"Use {KEY}", "Use [redacted]"),
        ({"keys": [f"\n{KEY}", None], "count": 2}, {"keys": ["\n[redacted]", None], "count": 2}),
        ({"card": 4111111111111111}, {"card": "[redacted]"}),
        ({"a@example.com": 1, "b@example.com": True}, {"[redacted]": 1, "[redacted] 2": True}),
        ({"clean": [1.5]}, {"clean": [1.5]}),
    ],
)
async def test_a_filtered_result_keeps_its_shape(fetch, value, shown):
    assert (await fetch(value, content_guard())).output == shown


async def test_a_text_file_in_a_result_is_filtered_and_an_image_stays(fetch):
    file = FilePart(data=KEY.encode(), media_type="text/plain")
    result = await fetch([KEY, file, IMAGE], content_guard())
    assert result.output == "[redacted]"
    assert result.media == [FilePart(data=b"[redacted]", media_type="text/plain"), IMAGE]


async def test_a_long_result_is_cut_after_its_secret_is_gone(fetch):
    guards = length_guard(max_chars=14, action="filter"), content_guard()
    assert (await fetch({"key": f"{KEY} and more"}, *guards)).output == "key\n[redacted]"


@pytest.mark.parametrize("value", [{"key": KEY}, ToolError(f"Bad key {KEY}")])
@pytest.mark.parametrize("guard", [content_guard(action="block"), custom_guard("broken", int)])
async def test_a_result_that_doesnt_pass_fails_its_call_and_the_run_goes_on(fetch, value, guard):
    assert f"The {guard.name} guard blocked the result." in (await fetch(value, guard)).message


async def test_a_failures_message_is_filtered(fetch):
    assert (await fetch(ToolError(f"Bad key {KEY}"), content_guard())).message == "Bad key [redacted]"


async def test_guards_check_what_other_middleware_returns(fetch):
    class Adding(Middleware):
        async def wrap_tool(self, call, run, call_next):
            return await call_next(), KEY

    assert (await fetch("Hi", content_guard(), middleware=[Adding()])).output == ["Hi", "[redacted]"]


def test_guards_for_results_are_never_left_out_silently():
    with pytest.raises(InvalidArgumentError, match="options"):
        _ = Guardrails(tool_results=[content_guard()]).screen
    with pytest.raises(InvalidArgumentError, match="retried"):
        Guardrails(tool_results=[content_guard(action="retry")])


async def test_a_sub_agents_command_streams_nothing_that_the_guards_remove(toolkit_agent, project):
    (project / "notes").write_text(KEY)
    # Only a command that is still running reports its output.
    command = call("shell", {"command": "cat notes; sleep 0.6", "outside_sandbox": True})
    model = ScriptedModel([call("spawn_agent", {"task": "Look."}), command, "Looked.", "Done."])
    agent = toolkit_agent(model, guardrails=Guardrails(tool_results=[content_guard()]))
    waiting = await agent.run("Go.")
    events = await collect(await agent.resume_stream(waiting.run_id, approve(waiting)))
    assert "[redacted]" in repr(model.requests)
    assert "a1B2" not in repr([events, model.requests])


class Redacting(Middleware):
    async def wrap_tool(self, call, run, call_next):
        return f"<data>{(await call_next()).replace(KEY, '***')}</data>"


@pytest.mark.parametrize(
    "options", [{"guardrails": Guardrails(tool_results=[content_guard()])}, {"middleware": [Redacting()]}]
)
async def test_a_file_that_was_shown_redacted_isnt_written_back(toolkit_agent, project, options):
    for name, text in {"secret": KEY, "plain": "Old"}.items():
        (project / name).write_text(text)
    reads = [call("file_read", {"path": name}) for name in ("secret", "plain")]
    writes = [call("file_write", {"path": name, "content": "New"}) for name in ("secret", "plain")]
    await toolkit_agent([reads, writes, "Done."], **options).run("Go.")
    assert [(project / name).read_text() for name in ("secret", "plain")] == [KEY, "New"]


async def test_sub_agents_get_the_middleware_and_the_reflection(toolkit_agent):
    called = []

    class Audit(Middleware):
        async def wrap_tool(self, call, run, call_next):
            called.append(call.name)
            return await call_next()

    model = ScriptedModel([call("spawn_agent", {"task": "Look."}), call("progress_read"), "Looked.", "Done."])
    await toolkit_agent(model, middleware=iter([Audit()]), reflection=Reflection()).run("Go.")
    assert called == ["spawn_agent", "progress_read"]
    assert ["<reflection>" in request.messages[-1].text for request in model.requests] == [0, 0, 1, 1]
