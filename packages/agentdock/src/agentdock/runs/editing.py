"""Going on from an earlier point of a conversation, without repeating what tools did after it."""

from collections.abc import Callable
from dataclasses import replace

from agentdock_checkpoint import Document, Store
from agentdock_contracts import ToolResult

from ..journal.branches import Node, find_target, path_to, read_run, read_runs, state_at, transcript
from ..journal.effects import left_behind, notice_of, result_in
from ..journal.entries import Branch, CallAnswered, Effect, Reused
from ..journal.run_state import CallState
from ..journal.session_state import SessionState
from ..sessions.catalog import SESSIONS
from ..sessions.lease import SessionLease
from .repeats import fingerprint_as_written
from .run import Run


async def plan_branch(run: Run, lease: SessionLease) -> tuple[Branch, SessionState | None]:
    """Where the run leaves the conversation, and for a `far` branch what the model saw at that point."""
    session, before = lease.state, run.settings.replacing
    store, journal = run.storage.store, replace(lease.held.document, length=session.position)

    def is_harmless(name: str) -> bool:
        return (tool := run.tools.get_tool(name)) is not None and tool.read_only

    # Nearly every edit is of a message that the model still sees, and then only what follows it is read.
    if (origin := session.origin_of(before)) is not None:
        nodes = await read_runs(store, journal, origin)
        if nodes[0].run.has_message(before) and not any(node.run.switched for node in nodes):
            return _branch(nodes, nodes[0], before, list(session.replaced.values()), is_harmless), None
    nodes = await read_runs(store, journal)
    target = find_target(nodes, before, run.settings.after_run)
    return replace(_branch(nodes, target, before, [], is_harmless), far=True), state_at(
        path_to(target, before)
    )


def _branch(
    nodes: list[Node],
    target: Node,
    before: str | None,
    known: list[Effect],
    is_harmless: Callable[[str], bool],
) -> Branch:
    kept = {message.message_id for message in transcript(path_to(target, before))}
    effects = left_behind([node.run for node in nodes], kept, known, is_harmless)
    return Branch(position=target.run.position, before=before, effects=effects, notice=notice_of(effects))


async def reuse(run: Run, state: CallState, fingerprint: str) -> bool:
    """If a replaced turn made this very call, answer it with the result of that one."""
    top = run.ancestors[-1] if run.ancestors else run
    if not top.writer.session.replaced:
        return False
    own = {fingerprint, fingerprint_as_written(state.call)}
    same = [each for each in top.writer.session.replaced.values() if own.intersection(each.fingerprints)]
    if not same:
        return False
    effect = next((each for each in same if each.key not in top.state.reused), same[-1])
    # The top run's call is the one whose result shows this effect from now on.
    parents = [each.parent[1] for each in (run, *run.ancestors) if each.parent]
    top.writer.add(Reused(call_id=(parents[-1] if parents else state).call.tool_call_id, effect=effect))
    journal = replace(top.writer.lease.held.document, length=top.writer.session.position)
    result = await stored_result(run.storage.store, journal, effect)
    result = result.model_copy(update={"tool_call_id": state.call.tool_call_id, "name": state.call.name})
    run.writer.add(CallAnswered(result=result, shown=run.settings.max_tool_result_chars))
    return True


async def stored_result(store: Store, journal: Document, effect: Effect) -> ToolResult:
    if not isinstance(effect.result, int):
        return effect.result
    return result_in(await read_run(store, journal, effect.result), effect.key)


def edit_warning(run: Run, name: str) -> str | None:
    top = run.ancestors[-1] if run.ancestors else run
    earlier = [each for each in top.writer.session.replaced.values() if each.name == name]
    if not earlier:
        return None
    warning = "This tool was already called, with other input, in a turn that was replaced."
    return f"{warning} {earlier[-1].summary}" if earlier[-1].summary else warning


async def check_target(run: Run) -> None:
    """For a run that starts later. Nothing is erased, so what is there now will be there then."""
    session = await run.storage.store.get(SESSIONS, run.address.key)
    nodes = await read_runs(run.storage.store, session) if session else []
    find_target(nodes, run.settings.replacing, run.settings.after_run)
