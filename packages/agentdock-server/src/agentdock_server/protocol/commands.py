"""Commands. Each becomes an ordinary run."""

from typing import Any, Self

from pydantic import Field, model_validator

from ..bodies import Body, parse
from ..calls import Call
from ..encoding import Json
from ..engine.log import last_id
from ..engine.requests import RunRequest, Strategy
from ..errors import ApiError
from ..routes.access import thread_for

_MODES = ("values", "updates", "messages-tuple", "tools", "lifecycle", "checkpoints", "tasks", "custom")
"""A subscriber may come later and ask for any channel, so a run records them all."""
_CODES = {403: "permission_denied"} | dict.fromkeys((400, 404, 409, 422), "invalid_argument")


class ProtocolCommand(Body, frozen=True):
    id: int = Field(ge=0)
    method: str
    params: Json = {}


class Start(Body, frozen=True):
    assistant_id: str
    input: Any = None
    config: Json = {}
    context: Json = {}
    metadata: Json = {}
    multitask_strategy: Strategy | None = None
    camel_strategy: Strategy = Field(default="enqueue", alias="multitaskStrategy")


class Answer(Body, frozen=True):
    interrupt_id: str = ""
    response: Any = None
    namespace: list[str] = []
    """An interrupt's id is unique in its thread, so this adds nothing to it."""


class Respond(Answer, frozen=True):
    responses: list[Answer] = []
    update: Any = None
    goto: Any = None
    config: Json = {}
    context: Json = {}
    metadata: Json = {}
    strict_resume: bool = False

    @model_validator(mode="after")
    def _answers_one_way(self) -> Self:
        if bool(self.responses) == bool(self.interrupt_id):
            raise ValueError("Send either interrupt_id and response, or responses")
        return self


class _RefusedError(Exception):
    """Has the protocol's error code, and a message."""


async def command(call: Call) -> Json:
    """A refusal is an answer too, with status 200."""
    thread_id, body = call.id("thread_id"), await call.body(ProtocolCommand)
    try:
        if body.method == "run.start":
            request = _start(parse(Start, body.params))
        elif body.method == "input.respond":
            request = await _respond(call, parse(Respond, body.params))
        else:
            raise _RefusedError("unknown_command", "The commands are run.start and input.respond.")
        return {"type": "success", "id": body.id, **await _run(call, thread_id, request)}
    except _RefusedError as refusal:
        code, message = refusal.args
    except ApiError as error:
        if error.status not in _CODES:
            raise
        code, message = _CODES[error.status], error.detail
    return {"type": "error", "id": body.id, "error": code, "message": message}


def _start(params: Start) -> Json:
    request = params.model_dump(exclude={"camel_strategy"})
    strategy = params.multitask_strategy or params.camel_strategy
    return request | {"multitask_strategy": strategy, "if_not_exists": "create"}


async def _respond(call: Call, params: Respond) -> Json:
    thread = await thread_for(call, "read")
    resume = {answer.interrupt_id: answer.response for answer in params.responses or [params]}
    if unknown := resume.keys() - set(thread.interrupt_ids):
        raise _RefusedError("no_such_interrupt", f"The interrupt {min(unknown)[:80]!r} isn't waiting.")
    return params.model_dump(include={"config", "context", "metadata", "strict_resume"}) | {
        "assistant_id": thread.assistant_id or thread.graph_id,
        "command": {"resume": resume, "update": params.update, "goto": params.goto},
    }


async def _run(call: Call, thread_id: str, fields: Json) -> Json:
    server = call.server
    request = parse(RunRequest, fields | {"stream_subgraphs": True, "stream_resumable": True})
    assistant = await server.assistants.for_run(request.assistant_id, call.user)
    offered = getattr(server.graphs.get(assistant.graph_id), "stream_modes", _MODES)
    request = request.model_copy(update={"stream_mode": [mode for mode in _MODES if mode in offered]})
    prepared = await server.admission.prepare(
        request, thread_id=thread_id, user=call.user, configurable=call.configurable
    )
    run = await server.admission.admit(prepared, attached=True)
    return {"result": {"run_id": run.run_id}, "meta": {"applied_through_seq": last_id(prepared.thread.turns)}}
