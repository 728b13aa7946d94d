"""From a request and its assistant to a run's record."""

from ..assistants import Assistant
from ..auth import User
from ..bodies import parse
from ..configurable import CHECKPOINT_KEYS, clients_part, vetted
from ..encoding import Json, dumps, now
from ..errors import ApiError
from .requests import Checkpoint, RunRequest
from .run import Run

_CONFIG_BYTES = 1024 * 1024


def kwargs_of(
    request: RunRequest, assistant: Assistant, user: User | None, *, temporary: bool, added: Json
) -> Json:
    """The run's options, with the request's config laid over the assistant's."""
    asked = request.config.get("configurable", {})
    if request.context and clients_part(asked):
        raise ApiError(400, "Send either context or config.configurable, not both.")
    shared = {**assistant.config.get("configurable", {}), **assistant.context, **asked, **request.context}
    configurable = vetted(clients_part(shared) | added, user)
    config = {**assistant.config, **request.config, "configurable": configurable}
    context = vetted(_context(request, assistant), user)
    # The thread's record keeps both, and a run couldn't end if they didn't fit.
    if max(len(dumps(config)), len(dumps(context))) > _CONFIG_BYTES:
        raise ApiError(413, f"config: With the context, it may take at most {_CONFIG_BYTES:,} bytes.")
    in_config = parse(Checkpoint, {name: asked.get(name) for name in CHECKPOINT_KEYS})
    during = {None: None, True: "sync", False: "exit"}[request.checkpoint_during]
    return {
        "input": None if request.command else request.input,
        "command": request.command.model_dump(mode="json") if request.command else None,
        "config": config,
        "context": context,
        "checkpoint": request.checkpoint.address(request.checkpoint_id) or in_config.address(),
        "stream_mode": list(dict.fromkeys(request.stream_mode)) or ["values"],
        "subgraphs": request.stream_subgraphs,
        "resumable": request.stream_resumable,
        "interrupt_before": request.interrupt_before,
        "interrupt_after": request.interrupt_after,
        "durability": request.durability or during,
        "strict_resume": request.strict_resume,
        "webhook": request.webhook,
        "temporary": temporary,
    }


def draft(value: Json, assistant: Assistant, user: User | None, *, run_id: str, thread_id: str) -> Run:
    """`value` is what the auth handler saw, and may have changed."""
    return Run(
        run_id=run_id,
        thread_id=thread_id,
        assistant_id=assistant.assistant_id,
        graph_id=assistant.graph_id,
        metadata={
            **value["metadata"],
            "graph_id": assistant.graph_id,
            "assistant_id": assistant.assistant_id,
        },
        kwargs=value["kwargs"],
        multitask_strategy=value["multitask_strategy"],
        user=user.to_json() if user else None,
        created_at=now(),
    )


def _context(request: RunRequest, assistant: Assistant) -> Json:
    if request.context:
        return {**assistant.context, **request.context}
    asked = request.config.get("configurable", {})
    return {
        **clients_part(assistant.config.get("configurable", {})),
        **assistant.context,
        **clients_part(asked),
    }
