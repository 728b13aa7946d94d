"""What a run is to do. It travels as the prompt, so the provider keeps no state and both ends can check."""

import re
from dataclasses import asdict, dataclass

SYSTEM_PROMPT = "You work at a support desk. Look each order up before you answer."
_STAMP = re.compile(r"@(\d+)")


class WrongAnswerError(Exception):
    """A contender didn't do the work that it was timed for."""


def check(what, found, expected):
    if found != expected:
        raise WrongAnswerError(f"{what}: expected {expected!r:.200}, got {found!r:.200}")


@dataclass(frozen=True, kw_only=True)
class Script:
    """Some tool calls, then an answer in `deltas` pieces."""

    tools: int = 1
    together: int = 0
    """1 makes all the calls in one reply; 0 makes one in each."""
    result_bytes: int = 200
    deltas: int = 200
    pace_ms: int = 0
    """The time between deltas. A paced delta carries the time at which it was sent."""
    turn: int = 1
    """How many prompts the provider must find in the request. 0 is for a session with summaries."""

    @property
    def prompt(self):
        return " ".join(f"{name}={value}" for name, value in asdict(self).items())

    @classmethod
    def parse(cls, prompt):
        return cls(**{name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", prompt)})

    @property
    def answer(self):
        return "".join(f"w{number} " for number in range(self.deltas))

    def check(self, text):
        check("the answer", _STAMP.sub("", text), self.answer)


def stamps(text):
    """When each paced delta in the text left the provider, on the machine's monotonic clock."""
    return [int(stamp) / 1e6 for stamp in _STAMP.findall(text)]


def tool_result(order_id, size):
    return f"Order {order_id} has shipped".ljust(size, ".")


async def lookup(order_id: str, size: int) -> str:
    """Look an order up.

    Args:
        order_id: The order's id.
        size: The length of the report.
    """
    return tool_result(order_id, size)


def functions(count):
    """`lookup`, and others that the model never calls. Each runtime makes tools of them in its own way."""

    def spare(number):
        async def function(query: str, limit: int = 10, archived: bool = False) -> str:
            """Search one of the company's systems.

            Args:
                query: What to look for.
                limit: The most results to return.
                archived: Whether to include closed records.
            """
            raise WrongAnswerError("A tool that the model didn't call was run.")

        function.__name__ = function.__qualname__ = f"search_{number}"
        return function

    return [lookup, *map(spare, range(1, count))]
