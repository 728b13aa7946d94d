"""The entries of a journal. These shapes are the stored format: a new kind of entry needs a new version."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from agentdock_contracts import (
    ApprovalRequest,
    FinishReason,
    Interrupt,
    Json,
    Message,
    Part,
    RecordedDecision,
    ToolCall,
    ToolResult,
    Usage,
)
from agentdock_models import DeltaKind


@dataclass(slots=True, kw_only=True)
class Timed:
    at: int = 0
    """Milliseconds since the epoch by the database's clock. The writer sets it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Effect:
    """A call that ran, and that an edit must not repeat."""

    key: str
    name: str
    fingerprints: list[str]
    result: ToolResult | int
    """Or the position of the run that has it."""
    summary: str | None = None
    """A line for the model. A child agent's call has none."""
    shown_in: str | None = None
    """The id of the message by which the conversation knows of it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Branch:
    """A run goes on from the run at `position`: from just `before` one of its messages, or from its end."""

    position: int
    before: str | None = None
    far: bool | None = None
    """The model no longer saw that point, so what it saw then has to be read from the journal."""
    effects: list[Effect]
    """All that the new branch doesn't show."""
    notice: tuple[str, str] | None = None


@dataclass(slots=True, kw_only=True)
class RunOpened(Timed):
    kind: Literal["run"] = "run"
    run_id: str
    uid: str
    """Random, and the stem of the run's message ids."""
    prompt: list[Part]
    options: dict[str, Json] | int
    """The stored options, or the position of an earlier run that has the same ones."""
    metadata: dict[str, Json] | None = None
    branch: Branch | None = None


@dataclass(slots=True, kw_only=True)
class PhaseOpened(Timed):
    kind: Literal["phase"] = "phase"
    phase_id: str
    first_sequence: int
    closing: bool = False
    """The phase only ends a run that was waiting or orphaned."""


@dataclass(slots=True, kw_only=True)
class ReplyOpened(Timed):
    kind: Literal["opened"] = "opened"


@dataclass(slots=True, kw_only=True)
class Deltas(Timed):
    """Consecutive deltas of one kind, with each one's length and its milliseconds after `at`."""

    kind: Literal["deltas"] = "deltas"
    part: DeltaKind
    text: str = ""
    lengths: list[int] = field(default_factory=list)
    delays: list[int] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class PartStreamed(Timed):
    """A whole part of a reply that goes on, such as a step of the provider's own tool."""

    kind: Literal["part"] = "part"
    part: Part


@dataclass(frozen=True, slots=True, kw_only=True)
class Sent:
    """What a model call held besides the messages."""

    model: str | None = None
    """Absent if a middleware answered in the model's place."""
    system_prompt: str | None = None
    tools: tuple[str, ...]


@dataclass(slots=True, kw_only=True)
class Replied(Timed):
    kind: Literal["reply"] = "reply"
    content: list[Part]
    status: Literal["complete", "incomplete", "discarded"] = "complete"
    finish_reason: FinishReason | None = None
    """Absent if the provider never finished."""
    usage: Usage
    context_tokens: int | None = None
    """The size of the request, if it isn't the input of `usage`."""
    overhead: int | None = None
    """Estimated tokens of the request's system prompt and tools, when summarization is on."""
    sent: Sent | None = None
    """Absent if it is the same as in the session's last finished reply."""
    not_offered: list[str] | None = None
    """The ids of calls whose tool the request didn't have."""


@dataclass(slots=True, kw_only=True)
class Corrected(Timed):
    """The model was told that its answer doesn't fit the output type."""

    kind: Literal["correction"] = "correction"
    text: str


@dataclass(slots=True, kw_only=True)
class Spent(Timed):
    """Usage of a child agent, or of a model call whose reply isn't stored, such as a summary's."""

    kind: Literal["spent"] = "spent"
    usage: Usage
    finished: bool
    """Whether the provider finished the call, and so had its chance to report every figure."""


@dataclass(slots=True, kw_only=True)
class CallStarted(Timed):
    kind: Literal["started"] = "started"
    call_id: str
    key: str
    fingerprints: list[str]
    """Of the tool and its input, and after an edit also of the input that the model gave."""
    read_only: bool | None = None


@dataclass(slots=True, kw_only=True)
class Delegated(Timed):
    """A child agent that works for the call `call_id` is starting a call, or knows its outcome."""

    kind: Literal["delegated"] = "delegated"
    call_id: str
    key: str
    fingerprints: list[str]
    settled: bool
    harmless: bool | None = None
    """The tool only reads, or has said that it did nothing."""
    result: ToolResult | None = None


@dataclass(slots=True, kw_only=True)
class CallProgressed(Timed):
    kind: Literal["progress"] = "progress"
    call_id: str
    text: str


@dataclass(slots=True, kw_only=True)
class CallSuspended(Timed):
    kind: Literal["suspended"] = "suspended"
    call_id: str
    requests: list[ApprovalRequest]
    elapsed: float
    """Seconds of its timeout that the call has used."""


@dataclass(slots=True, kw_only=True)
class CallAnswered(Timed):
    kind: Literal["answer"] = "answer"
    result: ToolResult
    shown: int | None = None
    """How many characters of it the model may see."""
    uncertain: bool | None = None
    """The result doesn't settle whether the call took effect."""


@dataclass(slots=True, kw_only=True)
class Noted(Timed):
    """How far one of a call's steps or waits has come, so that entering the tool again doesn't repeat it."""

    kind: Literal["noted"] = "noted"
    call_id: str
    name: str
    outcome: Literal["started", "done", "failed", "timed_out"]
    value: Json = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Wait:
    """For a signal, a time, or whichever comes first."""

    name: str
    signal: str | None = None
    until: float | None = None


@dataclass(slots=True, kw_only=True)
class Backgrounded(Timed):
    """The call leaves its run. Its answer, which follows, only says so."""

    kind: Literal["background"] = "background"
    call_id: str
    wait: Wait
    elapsed: float


@dataclass(slots=True, kw_only=True)
class Woken(Timed):
    """This run has no prompt. It goes on with a call that was in the background."""

    kind: Literal["woken"] = "woken"
    call: ToolCall
    message_id: str
    cancelled: bool | None = None
    started: CallStarted | None = None
    """Its earlier start, so that this run has its outcome on record even if it isn't entered again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitingCall:
    """A call in the background, with all that a later run needs to go on with it."""

    call: ToolCall
    message_id: str
    run_id: str
    position: int
    """Of that run."""
    wait: Wait
    elapsed: float
    started: CallStarted
    notes: dict[str, Noted]
    decisions: list[RecordedDecision]
    delegated: dict[str, Delegated]
    route: tuple[str, ...] = ()
    """To the agent whose tool it is."""


@dataclass(slots=True, kw_only=True)
class Reused(Timed):
    """The call, or a child agent that works for it, was given the result of a call in a replaced turn."""

    kind: Literal["reused"] = "reused"
    call_id: str
    effect: Effect


@dataclass(slots=True, kw_only=True)
class Steered(Timed):
    """Another prompt for this run. It joins the conversation when it is `Heard`."""

    kind: Literal["steered"] = "steered"
    id: str
    prompt: list[Part]


@dataclass(slots=True, kw_only=True)
class Heard(Timed):
    """The oldest prompt that was waiting becomes a message."""

    kind: Literal["heard"] = "heard"


@dataclass(slots=True, kw_only=True)
class Switched(Timed):
    """Another agent takes the next step."""

    kind: Literal["switched"] = "switched"
    route: tuple[str, ...]
    """The names of the hand-off tools that lead to it from the session's first agent."""
    agent: str | None = None


@dataclass(slots=True, kw_only=True)
class Found(Timed):
    """These deferred tools are offered from now on."""

    kind: Literal["found"] = "found"
    names: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Carried:
    """What a fork takes along besides the transcript."""

    view: list[Message] | None = None
    """What the model saw, if that isn't simply the transcript."""
    replaced: list[Effect]
    notice: tuple[str, str] | None = None
    uncertain: dict[str, list[str]]
    route: tuple[str, ...]
    agent: str | None = None
    found: list[str]


@dataclass(slots=True, kw_only=True)
class Copied(Timed):
    """Messages that were imported or forked. Their calls have results, and never run."""

    kind: Literal["copied"] = "copied"
    messages: list[Message]
    effects: list[Effect] | None = None
    refused: Literal["request", "reply"] | None = None
    """What a provider refused at the end of the original run."""
    switched: Switched | None = None
    """The agent at the end of the original run, if it had a hand-off."""
    carried: Carried | None = None


@dataclass(slots=True, kw_only=True)
class HandedOver(Timed):
    """The process is closing, and leaves the run to another."""

    kind: Literal["handed_over"] = "handed_over"


@dataclass(slots=True, kw_only=True)
class Paused(Timed):
    kind: Literal["paused"] = "paused"
    interrupt: Interrupt
    call_ids: list[str]
    """The call that waits for each of the interrupt's requests."""
    next_sequence: int = 0


@dataclass(slots=True, kw_only=True)
class Resolved(Timed):
    kind: Literal["resolved"] = "resolved"
    interrupt_id: str
    decisions: list[RecordedDecision]
    """In the order of the requests. If only some calls' requests expired, the others are asked again."""


@dataclass(slots=True, kw_only=True)
class Summarized(Timed):
    """The model now sees `text` in place of everything before `first_kept`."""

    kind: Literal["summary"] = "summary"
    text: str
    first_kept: str | None = None
    base: int
    """The position from which the session's state can be rebuilt."""
    uncertain: dict[str, list[str]]
    """What the entries before `base` add to that state."""
    background: dict[str, WaitingCall] | None = None
    replaced: list[Effect] | None = None
    switched: Switched | None = None
    found: list[str] | None = None


@dataclass(slots=True, kw_only=True)
class Ended(Timed):
    kind: Literal["ended"] = "ended"
    status: Literal["completed", "failed", "cancelled"]
    code: str | None = None
    message: str | None = None
    output: Json = None
    refused: bool | None = None
    """The last request was turned down for what it held, so later ones leave out what was new in it."""


Entry: TypeAlias = (
    RunOpened
    | PhaseOpened
    | ReplyOpened
    | Deltas
    | PartStreamed
    | Replied
    | Corrected
    | Spent
    | CallStarted
    | Delegated
    | CallProgressed
    | CallSuspended
    | CallAnswered
    | Noted
    | Backgrounded
    | Woken
    | Reused
    | Steered
    | Heard
    | Switched
    | Found
    | Copied
    | HandedOver
    | Paused
    | Resolved
    | Summarized
    | Ended
)
