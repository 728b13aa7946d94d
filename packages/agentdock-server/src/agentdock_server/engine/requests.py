"""What a client may ask of a run."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..bodies import Body, Id
from ..encoding import Json

StreamMode = Literal[
    "values",
    "updates",
    "messages",
    "messages-tuple",
    "custom",
    "events",
    "tasks",
    "checkpoints",
    "debug",
    "tools",
    "lifecycle",
]
Strategy = Literal["reject", "interrupt", "rollback", "enqueue"]


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


def _config(config: Json) -> Json:
    kinds = {"configurable": dict, "metadata": dict, "tags": list, "recursion_limit": int, "run_name": str}
    kinds["max_concurrency"] = int
    config = {name: value for name, value in config.items() if value is not None}
    for name, value in config.items():
        if name not in kinds:
            raise ValueError(f"{name[:80]!r} isn't supported. Your own settings go under configurable")
        if type(value) is not kinds[name] or (isinstance(value, int) and value < 1):
            wanted = {dict: "an object", list: "an array", int: "a positive integer", str: "a string"}
            raise ValueError(f"{name} must be {wanted[kinds[name]]}")
    return config


Config = Annotated[Json, AfterValidator(_config)]
CheckpointId = Annotated[str, Field(max_length=100, pattern="^[ -~]*$")]
Nodes = list[str] | Literal["*"] | None


class Checkpoint(Body, frozen=True):
    """Names a checkpoint of the thread in the request's path."""

    thread_id: str | None = None
    """Clients send a checkpoint back as they got it. This never chooses the thread."""
    checkpoint_id: CheckpointId = ""
    checkpoint_ns: str = ""
    checkpoint_map: Json = {}

    def address(self, checkpoint_id: str = "") -> Json:
        named = self.model_dump(exclude={"thread_id"}) | {
            "checkpoint_id": checkpoint_id or self.checkpoint_id
        }
        return {name: value for name, value in named.items() if value}


class Send(Body, frozen=True):
    """Runs a node with its own input."""

    node: str
    input: Any = None


class Command(Body, frozen=True):
    """Answers an interrupt, edits the state, or jumps to nodes."""

    resume: Any = None
    update: Json | list[tuple[str, Any]] | None = None
    goto: Annotated[list[str | Send], Field(max_length=1000), BeforeValidator(_listed)] = []

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.resume is None and not self.update and not self.goto:
            raise ValueError("It needs one of resume, update and goto")
        return self


class RunRequest(Body, frozen=True):
    """The body that creates a run."""

    assistant_id: str
    input: Any = None
    command: Command | None = None
    config: Config = {}
    context: Json = {}
    metadata: Json = {}
    checkpoint: Checkpoint = Checkpoint()
    checkpoint_id: CheckpointId = ""
    interrupt_before: Nodes = None
    interrupt_after: Nodes = None
    stream_mode: Annotated[list[StreamMode], BeforeValidator(_listed)] = []
    stream_subgraphs: bool = False
    stream_resumable: bool = False
    """Recorded with the run. Every stream can be rejoined, as on LangGraph's own server."""
    multitask_strategy: Strategy = "enqueue"
    if_not_exists: Literal["reject", "create"] = "reject"
    on_disconnect: Literal["continue", "cancel"] = "continue"
    on_completion: Literal["delete", "keep"] | None = None
    """What becomes of a stateless run's thread, which by default is deleted."""
    durability: Literal["sync", "async", "exit"] | None = None
    checkpoint_during: bool | None = None
    after_seconds: float = Field(default=0, ge=0, le=10 * 365 * 86400)
    strict_resume: bool = False
    webhook: str | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.command and self.input not in (None, {}):
            raise ValueError("Send either input or command, not both")
        if self.durability and self.checkpoint_during is not None:
            raise ValueError("Send either durability or checkpoint_during, not both")
        return self


class BackgroundRequest(RunRequest, frozen=True):
    """For a run that has no connection to lose."""

    on_disconnect: Literal["continue"] = "continue"


class BatchItem(BackgroundRequest, frozen=True):
    """One of the runs in a batch."""

    thread_id: Id | None = None
