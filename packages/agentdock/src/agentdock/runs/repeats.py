"""Recognizing a call that repeats one which may already have taken effect, so that it gets the same key.

A child agent's calls are noted in the journals above it too. If the child is cut off, a call that its parent
or another child makes later is then known for a repeat.
"""

import json
from collections.abc import Iterator
from decimal import Decimal
from hashlib import sha256
from secrets import token_hex

from pydantic import Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from agentdock_contracts import Json, ToolCall, ToolResult

from ..journal.entries import CallStarted, Delegated
from ..journal.run_state import CallState
from ..tools.definition import Tool
from .run import Run, StoppedError


def fingerprint(tool: Tool, parsed: object) -> str:
    """Equal for inputs that mean the same, whatever their keys' order or their numbers' spelling."""
    return _digest(tool.name, tool.shape.dump(parsed, minimal=True))


def fingerprint_as_written(call: ToolCall) -> str:
    """For an imported call, whose tool may not be known yet."""
    return _digest("as written", call.name, call.input)


def earlier_keys(run: Run, fingerprint: str) -> list[str]:
    """The keys of the calls that this one would repeat, oldest first."""
    own = run.writer.session.uncertain
    retried = {key for _, call in _callers(run) for key in call.delegated if key not in own}
    return [
        key
        for member in [run, *run.ancestors]
        for key, fingerprints in member.writer.session.uncertain.items()
        if fingerprint in fingerprints and key not in retried
    ]


def choose_key(run: Run, earlier: list[str]) -> str:
    """An earlier key goes to one call of a turn, since two calls mean two effects."""
    taken = {state.started.key for state in run.state.turn.values() if state.started} if earlier else ()
    return next((key for key in earlier if key not in taken), None) or token_hex(16)


async def note_start(run: Run, started: CallStarted) -> None:
    """Stored under the callers' leases, so a child whose parent was taken over starts nothing."""
    for caller, call in _callers(run):
        if not _note(caller, call, started, None):
            raise StoppedError("The parent's call has ended.")
        await caller.writer.commit()


def note_settled(run: Run, started: CallStarted, result: ToolResult) -> None:
    for caller, call in _callers(run):
        _note(caller, call, started, result)


def _note(caller: Run, call: CallState, started: CallStarted, result: ToolResult | None) -> bool:
    if caller.writer.sealed or call.answer:
        return False
    harmless = started.read_only or (result is not None and result.error_code is not None)
    entry = Delegated(
        call_id=call.call.tool_call_id,
        key=started.key,
        fingerprints=started.fingerprints,
        settled=result is not None,
        harmless=harmless or None,
        result=None if harmless else result,
    )
    caller.writer.add(entry)
    return True


def _callers(run: Run) -> Iterator[tuple[Run, CallState]]:
    return (member.parent for member in [run, *run.ancestors] if member.parent)


def _digest(*values: object) -> str:
    return sha256(json.dumps(_canonical(values), sort_keys=True).encode()).hexdigest()[:16]


def _canonical(value: object) -> Json:
    match value:
        case str() | int() | None:
            return value
        case dict():
            return {str(key): _canonical(item) for key, item in value.items()}
        case list() | tuple():
            return [_canonical(item) for item in value]
        case set() | frozenset():
            return sorted((_canonical(item) for item in value), key=repr)
        case float():
            return int(value) if value.is_integer() else value
        case Decimal():
            return str(value.normalize())
        case Secret() | SecretStr() | SecretBytes():
            return _canonical(value.get_secret_value())
    return to_jsonable_python(value, bytes_mode="hex", fallback=str)
