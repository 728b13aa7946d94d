"""What makes one agent differ from another. A child agent's blueprint runs on its parent's runtime."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from agentdock_models import AgentDockModel

from .observer import Observer
from .output import OutputTypes
from .screening import Screen
from .summarization import Summarizer
from .tools.registry import ToolRegistry


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    model: AgentDockModel
    registry: ToolRegistry
    defaults: Mapping[str, object]
    summarizer: Summarizer | None
    observer: Observer
    screen: Screen
    outputs: OutputTypes = field(default_factory=OutputTypes)
