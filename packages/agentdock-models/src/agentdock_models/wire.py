"""What the drivers that write their own JSON share."""

import mimetypes
import zlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import ClassVar
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from agentdock_contracts import (
    FilePart,
    InvalidArgumentError,
    Json,
    MediaPart,
    Part,
    Role,
    clean_text,
)

from .assembler import Assembler
from .caching import mark_messages
from .catalog import CatalogEntry
from .driver import Driver
from .exchange import ModelError, ModelRequest, ToolSchema
from .history import History
from .http import Endpoint
from .options import RequestOptions, ToolChoice, call_options
from .schemas import function_schema
from .tool_choice import choice_for
from .values import plain

_RESERVED = ("model", "messages", "input", "stream")
_NEED_TOOLS = ("tool_choice", "parallel_tool_calls")


class WireDriver(Driver):
    """Builds each request by joining JSON that was written once for each message and tool."""

    messages_key = "messages"
    media_in_results = False
    defaults: Mapping[str, Json] = {}
    """Fields of the body that `params` may override."""
    _tools: ClassVar[WeakKeyDictionary[ToolSchema, bytes]]

    def __init_subclass__(cls) -> None:
        # A tool's JSON depends on the protocol alone, so models that are made for each run share it.
        cls._tools = WeakKeyDictionary()

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        provider: str,
        name: str,
        params: Mapping[str, Json],
        options: RequestOptions,
        catalog: CatalogEntry,
        cache_control: dict[str, str] | None = None,
    ) -> None:
        super().__init__(provider=provider, name=name, secrets=endpoint.secrets, **call_options(options))
        self._catalog = catalog
        if provider == "openai-compatible":
            # These servers differ in what they take back. Their addresses stay out of the session.
            self.origin += f"{zlib.crc32(str(endpoint.url.host).encode()):08x}"
        else:
            self.origin += endpoint.url.name
        if reserved := [key for key in _RESERVED if key in params]:
            raise InvalidArgumentError(f"params can't set {reserved[0]!r}, which Agentdock writes itself.")
        try:
            self.params = {
                key: value for key, value in plain({**self.defaults, **params}).items() if value is not None
            }
        except ValueError as error:
            raise InvalidArgumentError(f"The model's parameters must be JSON: {error}.") from None
        self._own_tools = [to_json(tool) for tool in self.params.pop("tools", ())]
        self._endpoint = endpoint
        self._tool_choice = options.get("tool_choice")
        # With the provider's own field, the application has taken the caching over.
        self.cache_control = None if "cache_control" in self.params else cache_control
        self.variant: Hashable = self.cache_control is not None
        """Whatever else than the class and the origin changes the result of `messages`."""

    @abstractmethod
    def takes(self, part: MediaPart) -> bool:
        """Whether the protocol has a place for this media."""

    @abstractmethod
    def messages(self, role: Role, parts: list[Part]) -> list[dict[str, Json]]:
        """One turn in the protocol's form."""

    def tool(self, tool: ToolSchema) -> dict[str, Json]:
        """One tool in the protocol's form."""
        return function_schema(tool)

    def extra(self, request: ModelRequest) -> dict[str, Json]:
        """Fields of the body that depend on the request."""
        return {}

    def choice(self, choice: ToolChoice) -> Json:
        """`tool_choice` in the protocol's form."""
        return {"type": "function", "function": choice} if isinstance(choice, dict) else choice

    def system(self, prompt: str, control: dict[str, str] | None) -> bytes | None:
        """The system prompt as the first message. `None` if the protocol has it in `extra`."""
        content = [{"type": "text", "text": prompt, "cache_control": control}] if control else prompt
        return to_json({"role": "system", "content": content})

    async def post(
        self,
        request: ModelRequest,
        reply: Assembler,
        read: Callable[[Json], None],
        *,
        begun: Sequence[Json] = (),
        fields: Mapping[str, Json] = {},
    ) -> bool:
        """Send the request, and return whether `[DONE]` ended the stream.

        `begun` and `fields` are more messages and fields, for going on with a reply that was paused.
        """
        try:
            return await self._endpoint.post(self._body(request, begun, fields), read)
        except ModelError as error:
            # A connection that drops after the finish signal takes only the usage with it.
            if error.code != "model_stream_cut" or reply.finish_reason is None:
                raise
            return False

    async def close(self) -> None:
        await self._endpoint.close()

    def _encode(self, role: Role, parts: list[Part]) -> list[bytes]:
        return [to_json(message) for message in self.messages(role, parts)]

    def _body(self, request: ModelRequest, begun: Sequence[Json], more: Mapping[str, Json]) -> bytes:
        # Kept as an attribute, it would refer back to the model, which would outlive its run.
        history = History(
            self._encode,
            key=(type(self), self.variant),
            origin=self.origin,
            takes=self.takes,
            media_in_results=self.media_in_results,
        )
        messages = history.encode(request.conversation)
        if control := self.cache_control if request.cacheable else None:
            mark_messages(messages, control)
        if request.system_prompt and (system := self.system(clean_text(request.system_prompt), control)):
            messages.insert(0, system)
        messages += map(to_json, begun)
        tools = [self._tools.get(tool) or self._remember(tool) for tool in request.tools] + self._own_tools
        fields = {"model": self.name, "stream": True, **self.params, **self.extra(request), **more}
        if self._tool_choice and (choice := choice_for(request, self._tool_choice)):
            fields["tool_choice"] = self.choice(choice)
        head = to_json(fields if tools else without_tool_settings(fields))[:-1]
        tail = b',"tools":[%b]' % b",".join(tools) if tools else b""
        return b'%b,"%b":[%b]%b}' % (head, self.messages_key.encode(), b",".join(messages), tail)

    def _remember(self, tool: ToolSchema) -> bytes:
        self._tools[tool] = to_json(self.tool(tool))
        return self._tools[tool]


def without_tool_settings(fields: Mapping[str, Json]) -> dict[str, Json]:
    """OpenAI refuses these settings in a request with no tools, such as one for a summary."""
    return {key: value for key, value in fields.items() if key not in _NEED_TOOLS}


def joined_text(parts: list[Part]) -> str:
    """The text parts as paragraphs of one string, since some servers take no list."""
    return "\n\n".join([part.text for part in parts if part.type == "text"])


def as_url(part: MediaPart) -> str:
    """The media's URL, or its data as one."""
    return part.url or f"data:{part.media_type};base64,{part.data}"


def filename(part: FilePart) -> str:
    """The file's name. OpenAI needs one, and tells the format by it."""
    return part.filename or "file" + (mimetypes.guess_extension(part.media_type or "") or "")


def inline(part: MediaPart) -> tuple[str, str] | None:
    """The media's type and its base64 data, unless it is at a URL. Agentdock fetches none."""
    if part.url is None:
        return (part.media_type or "").lower(), part.data or ""
    head, _, data = part.url.partition(";base64,")
    return (head.removeprefix("data:").lower(), data) if data and head.startswith("data:") else None


def without_last_reasoning(parts: list[Part]) -> list[Part]:
    """OpenAI and Anthropic refuse reasoning that leads to nothing, as in a reply that was cut."""
    while parts and parts[-1].type == "reasoning":
        parts = parts[:-1]
    return parts
