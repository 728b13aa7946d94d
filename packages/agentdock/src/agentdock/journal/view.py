"""The messages that the model sees: one branch of the transcript, less what was summarized or refused."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from agentdock_contracts import Message, Part, TextPart, ToolResult
from agentdock_models import Conversation

from ..values import as_text

SUMMARY_ID = "summary"
_EDIT_NOTICE = "-edited"
_LEFT_OUT = "Its result is left out, because a request that held it was refused."
_MAX_COPIED_RESULT_CHARS = 100_000


class Anchor(NamedTuple):
    """The provider's count for a request that held the first `messages` of the conversation."""

    tokens: int
    messages: int
    overhead: int


class ModelView:
    def __init__(self) -> None:
        self.conversation = Conversation()
        self.origins: list[int] = []
        """For each message of the conversation, the position of its run."""
        self.anchor: Anchor | None = None
        self.cautions: dict[str, str] = {}
        """By call id, what the model must know of a result even if it can't be shown the result."""

    def show(self, message: Message, origin: int) -> None:
        self.conversation.append(message)
        self.origins.append(origin)

    def show_copied(self, messages: Sequence[Message], origin: int) -> None:
        """A transcript has a message for each result, and the model gets one for all of a reply's."""
        for is_result, group in groupby(messages, lambda message: message.role == "tool"):
            same = list(group)
            if is_result:
                results = [part for each in same for part in each.content if part.type == "tool-result"]
                content = [as_shown(result, _MAX_COPIED_RESULT_CHARS) for result in results]
                same = [same[-1].model_copy(update={"content": content})]
            for message in same:
                # Providers refuse an assistant message that has only reasoning.
                if any(part.type != "reasoning" for part in message.content):
                    self.show(message, origin)

    def show_edit_notice(self, notice: tuple[str, str] | None, uid: str, origin: int) -> None:
        if notice:
            content: list[Part] = [TextPart(text=text) for text in notice if text]
            self.show(Message(message_id=uid + _EDIT_NOTICE, role="system", content=content), origin)

    def show_only(self, messages: Sequence[Message]) -> None:
        """A message that no run here has, such as a summary, counts as the first run's."""
        origins = dict(
            zip([each.message_id for each in self.conversation.messages], self.origins, strict=True)
        )
        self._replace(messages, [origins.get(each.message_id, 0) for each in messages])

    def origin_of(self, message_id: str | None) -> int | None:
        """The position of the run that added the message, if the model still sees it."""
        index = self._index_of(message_id)
        return None if index is None else self.origins[index]

    def cut_before(self, message_id: str | None) -> None:
        # Read from a later base, the message isn't here, and a summary follows.
        count = self._index_of(message_id) or 0
        while count and self.conversation.messages[count - 1].message_id.endswith(_EDIT_NOTICE):
            count -= 1
        self.conversation, self.origins, self.anchor = (
            self.conversation.first(count),
            self.origins[:count],
            None,
        )

    def summarize(self, text: str, first_kept: str | None, origin: int) -> None:
        # Read from a later base, an early summary names a message that isn't here; the later one follows.
        cut = self._index_of(first_kept) or 0 if first_kept else len(self.origins)
        text = f"A summary of the earlier conversation, which it replaces:\n\n{text}"
        summary = Message(message_id=SUMMARY_ID, role="user", content=[TextPart(text=text)])
        self.conversation = Conversation([summary, *self.conversation.messages[cut:]])
        self.origins, self.anchor = [origin, *self.origins[cut:]], None
        self.cautions = {
            key: each for key, each in self.cautions.items() if key in self.conversation.call_ids
        }

    def leave_out_refused(self, blocked: Message | None) -> None:
        """Take out all that came after the last reply that a provider let pass. Any of it may be why."""
        shown = list(zip(self.conversation.messages, self.origins, strict=True))
        if shown and shown[-1][0] is blocked:
            shown.pop()
        kept: list[tuple[Message, int]] = []
        while shown and shown[-1][0].role != "assistant" and shown[-1][0].message_id != SUMMARY_ID:
            message, origin = shown.pop()
            # The model must still know what was done, or it may do it again.
            if message.role == "tool":
                content: list[Part] = [
                    self._left_out(part) for part in message.content if part.type == "tool-result"
                ]
            elif message.role == "system":
                content = [*message.content[:-1][:1], TextPart(text=f"[{_LEFT_OUT}]")]
            else:
                continue
            kept.insert(0, (message.model_copy(update={"content": content}), origin))
        self._replace([message for message, _ in shown + kept], [origin for _, origin in shown + kept])

    def _replace(self, messages: Sequence[Message], origins: list[int]) -> None:
        call_ids, self.conversation = self.conversation.call_ids, Conversation(messages)
        self.conversation.call_ids |= call_ids
        self.origins, self.anchor = origins, None

    def _index_of(self, message_id: str | None) -> int | None:
        messages = self.conversation.messages
        return next((n for n in reversed(range(len(messages))) if messages[n].message_id == message_id), None)

    def _left_out(self, result: ToolResult) -> ToolResult:
        outcome = f"failed with {result.error_code}" if result.error_code else "succeeded"
        outcome = "goes on in the background" if result.in_background else outcome
        text = f"[The call {outcome}{self.cautions.get(result.tool_call_id, '')}. {_LEFT_OUT}]"
        return result.model_copy(update={"output": text, "media": []})


def as_shown(result: ToolResult, limit: int | None, note: str = "") -> ToolResult:
    text = as_text(result.output)
    if limit is not None and len(text) > limit:
        text = f"{text[:limit]}\n[Cut here: {limit:,} of {len(text):,} characters are shown.]"
    text = f"{note}\n{text}" if note else text
    return result if text is result.output else result.model_copy(update={"output": text})
