"""A set of tools, by name."""

from collections.abc import Iterable, Mapping
from copy import copy

from agentdock_contracts import InvalidArgumentError
from agentdock_models import ToolSchema

from .definition import Tool


class ToolRegistry:
    """Tools that one or several agents offer. One registered during a run is offered from its next step."""

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self._tools: dict[str, Tool] = {}
        self._schemas: tuple[ToolSchema, ...] = ()
        self.has_deferred = False
        self.register_tools(tools)

    def register(self, tool: Tool) -> None:
        """Add a tool. A name that is taken is an error."""
        self.register_tools([tool])

    def register_tools(self, tools: Iterable[Tool]) -> None:
        """Add all of the tools, or none if one is refused."""
        if isinstance(tools, Mapping) or not isinstance(tools, Iterable):
            raise InvalidArgumentError(
                "Tools are given as a list, such as tools=[find_order], or as a function of a RunContext."
            )
        updated = dict(self._tools)
        for tool in tools:
            if not isinstance(tool, Tool):
                raise InvalidArgumentError(
                    f"{getattr(tool, '__name__', type(tool).__name__)} is not a tool. Decorate a function "
                    "with agentdock's @tool, or use define_tool."
                )
            if tool.name in updated:
                raise InvalidArgumentError(f"A tool named {tool.name!r} is already registered.")
            updated[tool.name] = tool
        deferred = any(tool.deferred for tool in updated.values())
        if deferred and "search_tools" in updated:
            raise InvalidArgumentError("The name search_tools is taken by the search for deferred tools.")
        self.has_deferred = deferred
        self._tools, self._schemas = updated, tuple(tool.schema for tool in updated.values())

    def _with(self, tool: Tool) -> "ToolRegistry":
        """A copy that has one of the runtime's own tools too."""
        copied = copy(self)
        copied._tools = {**self._tools, tool.name: tool}
        return copied

    def get_tool(self, name: str) -> Tool | None:
        """The tool with that name, if there is one."""
        return self._tools.get(name)

    def get_tools(self) -> list[Tool]:
        """The tools, in the order of their registration."""
        return list(self._tools.values())

    def get_tool_schemas(self) -> tuple[ToolSchema, ...]:
        """The name, description and parameters that the model sees of each tool."""
        return self._schemas
