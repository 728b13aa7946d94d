"""What clients send about crons."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, Field, model_validator

from ..bodies import Body, Id
from ..encoding import Json, now
from ..search import Sorting, Wanted


def _schedule(text: str) -> str:
    try:
        next(CronSim(text, now()))
    except (CronSimError, ValueError) as error:
        raise ValueError(f"{error}. A schedule looks like '30 8 * * mon-fri'") from None
    except StopIteration:
        raise ValueError("That time never comes") from None
    return text


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, OSError, ValueError):
        raise ValueError("It must be an IANA name, such as Europe/Paris") from None
    return name


Schedule = Annotated[str, Field(max_length=500), AfterValidator(_schedule)]
Zone = Annotated[str, Field(max_length=100), AfterValidator(_zone)]
Moment = Annotated[datetime, AfterValidator(lambda time: time.replace(tzinfo=time.tzinfo or UTC))]
SortField = Literal[
    "cron_id", "assistant_id", "thread_id", "created_at", "updated_at", "next_run_date", "end_time"
]
OtherField = Literal[
    "schedule", "timezone", "user_id", "payload", "metadata", "now", "on_run_completed", "enabled"
]


class Update(Body, frozen=True, extra="allow"):
    """Any further field is one of a run's, and is checked as such."""

    schedule: Schedule | None = None
    timezone: Zone | None = None
    end_time: Moment | None = None
    enabled: bool = True
    on_run_completed: Literal["delete", "keep"] | None = None
    metadata: Json = Field(default_factory=dict)

    nullable = ("end_time",)

    @model_validator(mode="after")
    def _suits_a_cron(self) -> Self:
        if unfit := self.payload.keys() & {"on_completion", "on_disconnect"}:
            raise ValueError(f"{min(unfit)} isn't an option of a cron")
        return self

    @property
    def payload(self) -> Json:
        return dict(self.model_extra or {})


class Create(Update, frozen=True):
    schedule: Schedule


class Count(Body, frozen=True):
    assistant_id: str | None = None
    thread_id: Id | None = None
    enabled: bool | None = None
    metadata: Wanted = Field(default_factory=dict)


class Search(Count, Sorting, frozen=True):
    sort_by: SortField = "created_at"
    select: list[Literal[SortField, OtherField]] = Field(default_factory=list)
