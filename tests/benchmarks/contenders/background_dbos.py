"""pydantic-ai with `DBOSDurability`, in a workflow on a DBOS queue. Each tool is a DBOS step."""

from contextlib import asynccontextmanager
from urllib.parse import parse_qs, urlsplit

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..script import SYSTEM_PROMPT, lookup
from . import API_KEY, MODEL

_DAY = 24 * 3600


class _Client:
    def __init__(self, workflow):
        self._workflow = workflow

    async def submit(self, prompt, key):
        with SetWorkflowID(key):
            await DBOS.enqueue_workflow_async("runs", self._workflow, prompt, key)

    async def signal(self, key):
        await DBOS.send_async(key, "paid")

    async def answer(self, key):
        return await (await DBOS.retrieve_workflow_async(key)).get_result()


def _waiting(marks):
    @DBOS.step()
    async def hold(key):
        await marks.hold(key)

    async def wait(kind: str) -> str:
        """Wait for a signal, for a day, or in this process."""
        key = DBOS.workflow_id
        if kind == "here":
            await hold(key)
            return "Over."
        # A DBOS workflow waits inside its run, so it gets this far and no further.
        marks.add("ended", key)
        if kind == "signal":
            await DBOS.recv_async(timeout_seconds=_DAY)
            marks.add("woken", key)
        else:
            await DBOS.sleep_async(_DAY)
        return "Over."

    async def script(messages, info):
        last = messages[-1].parts[-1]
        asked = last.part_kind == "user-prompt"
        return ModelResponse([ToolCallPart("wait", {"kind": last.content}) if asked else TextPart("Done.")])

    return {"model": FunctionModel(script), "tools": [wait]}


def _looking_up(setup):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=setup.base_url, api_key=API_KEY))
    return {"model": model, "tools": [DBOS.step()(lookup)], "instructions": SYSTEM_PROMPT}


@asynccontextmanager
async def open_client(setup, marks, *, works, waiting):
    """DBOS belongs to the whole process, so a process opens one client."""
    url = urlsplit(setup.database)
    config = {
        "name": "bench",
        "system_database_url": url._replace(query="").geturl(),
        "dbos_system_schema": parse_qs(url.query)["schema"][0],
        "application_version": "1",
        "executor_id": "worker" if works else "client",
        "log_level": "ERROR",
    }
    DBOS(config=config)
    options = _waiting(marks) if waiting else _looking_up(setup)
    agent = Agent(name="bench", capabilities=[DBOSDurability()], **options)

    @DBOS.workflow()
    async def run(prompt, key):
        marks.add("began", key)
        output = (await agent.run(prompt)).output
        marks.add("ended", key)
        return output

    DBOS.listen_queues(["runs"] if works else [])
    DBOS.launch()
    # By default it polls once a second. A workflow that waits keeps its place, so those get no limit.
    await DBOS.register_queue_async(
        "runs", worker_concurrency=None if waiting else 100, polling_interval_sec=0.1
    )
    yield _Client(run)
