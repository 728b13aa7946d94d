"""Asks for prompt caching, which Claude does only up to the blocks of a request that are marked."""

from pydantic_core import to_json

from agentdock_contracts import InvalidArgumentError

from .options import RequestOptions


def cache_control(options: RequestOptions, *, default: bool = True) -> dict[str, str] | None:
    """The mark that the option `prompt_cache` stands for."""
    wanted = options.get("prompt_cache")
    if wanted is False or (wanted is None and not default):
        return None
    return {"type": "ephemeral", "ttl": "1h"} if wanted == "1h" else {"type": "ephemeral"}


def refuse_cache_settings(options: RequestOptions, name: str) -> None:
    """For a model whose provider isn't asked, where `False` or `"1h"` would do nothing."""
    if options.get("prompt_cache") in (False, "1h"):
        raise InvalidArgumentError(
            f"The provider of {name} decides what it caches, so leave out prompt_cache."
        )


def mark_messages(messages: list[bytes], control: dict[str, str]) -> None:
    """Mark the end of this request, and the end of the one before it.

    Claude looks only twenty blocks back from a mark, and a step with ten calls adds more than that. Each
    message must be JSON that begins with its role, and all but the assistant's must end in a list of blocks.
    """
    ending = b',"cache_control":%b}]}' % to_json(control)
    last = len(messages) - 1
    replies = (at for at in range(last, 0, -1) if messages[at].startswith(b'{"role":"assistant"'))
    for at in (last, next(replies, 0) - 1):
        if at >= 0:
            messages[at] = messages[at].removesuffix(b"}]}") + ending
