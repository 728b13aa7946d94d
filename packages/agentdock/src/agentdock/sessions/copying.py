"""Starting a session from messages: those of another session, or those of another application."""

from collections.abc import Callable
from dataclasses import replace
from secrets import token_hex, token_urlsafe

from agentdock_checkpoint import Content, Document, make_key
from agentdock_contracts import Message, SessionExistsError, SessionInfo, SessionNotFoundError

from ..journal.branches import Node, find_target, messages_before, path_to, read_runs, state_at
from ..journal.codec import encode_commit
from ..journal.effects import effects_of, left_behind, notice_of, result_in
from ..journal.entries import Carried, Copied, Effect, Ended, Entry, RunOpened, Switched
from ..journal.session_state import SessionState
from .catalog import SESSIONS, Address, Head, belongs_tag, check_owner, head_of, title_of, with_owner
from .deletion import remind
from .details import describe, details_in
from .kept import KEPT
from .lease import taken_over
from .storage import SessionStorage

_NOT_COMING = "\nCalls that are in the background go on in the session that this one was copied from."


async def import_session(
    storage: SessionStorage,
    address: Address,
    messages: list[Message],
    effects: list[Effect],
    owner: str | None,
) -> SessionInfo:
    """Each message of the user begins a run, so that a page of messages reads no more than it needs."""
    turns: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not turns:
            turns.append([])
        turns[-1].append(message)
    stem = f"import_{token_hex(8)}"
    runs: list[tuple[str, Copied]] = []
    by_message = {effect.shown_in: effect for effect in effects}
    for number, turn in enumerate(turns):
        made = [by_message[each.message_id] for each in turn if each.message_id in by_message]
        runs.append((f"{stem}_{number}", Copied(messages=turn, effects=made or None)))
    title = title_of(next((message.content for message in messages if message.role == "user"), []))
    return await _create(storage, address, runs, owner or "", title, None)


async def fork_session(
    storage: SessionStorage,
    source: Address,
    address: Address,
    before: str | None,
    principal: str | None,
    is_harmless: Callable[[str], bool],
) -> SessionInfo:
    store = storage.store
    session = await store.get(SESSIONS, source.key)
    if principal:
        await check_owner(store, session, principal)
    if session is None or (head := head_of(session)) is None:
        raise SessionNotFoundError(f"There is no session {source.session_id!r}.")
    head, nodes = await with_owner(store, session, head), await read_runs(store, session)
    path = path_to(find_target(nodes, before, None), before) if before else nodes[-1].path()
    if path[-1][0].run.ended is None and not before:  # A run that is open stays with the original.
        path.pop()
    runs = [(node.run.opened.run_id, _copy_of(node, cut, nodes)) for node, cut in path]
    runs = [(run_id, copied) for run_id, copied in runs if copied.messages] or [
        (f"fork_{token_hex(8)}", Copied(messages=[]))
    ]
    runs[-1][1].carried = _carried(nodes, path, [copied for _, copied in runs], is_harmless)
    return await _create(storage, address, runs, head.principal or "", head.title or "", session)


def _copy_of(node: Node, before: str | None, nodes: list[Node]) -> Copied:
    messages = messages_before(node.run.messages(), before)
    ids = {message.message_id for message in messages}
    effects = [_with_result(each, nodes) for each in effects_of(node.run) if each.shown_in in ids]
    copied = Copied(messages=messages, effects=effects or None)
    if node.run.switched:
        state = state_at(path_to(node, before))
        copied.switched = Switched(route=state.route, agent=state.agent)
    for entry in node.entries if before is None else ():
        if entry.kind == "copied":
            copied.refused = entry.refused
        elif entry.kind == "ended" and entry.refused:
            copied.refused = "reply" if node.run.answered else "request"
    return copied


def _carried(
    nodes: list[Node],
    path: list[tuple[Node, str | None]],
    copies: list[Copied],
    is_harmless: Callable[[str], bool],
) -> Carried:
    """What the original knows beyond its transcript."""
    seen, whole, plain = state_at(path), state_at([(node, None) for node in nodes]), SessionState("", 0)
    kept = {message.message_id for copied in copies for message in copied.messages}
    effects = left_behind([node.run for node in nodes], kept, [], is_harmless)
    notice = notice_of(effects)
    if whole.background:
        notice = (notice[0] if notice else "", (notice[1] if notice else "") + _NOT_COMING)
    for copied in copies:
        plain.show_copied(copied.messages, 0)
    view = seen.conversation.messages
    same = [each.content for each in view] == [each.content for each in plain.conversation.messages]
    return Carried(
        view=None if same else view,
        replaced=[replace(_with_result(each, nodes), shown_in=None) for each in effects],
        notice=notice,
        uncertain=whole.uncertain,
        route=seen.route,
        agent=seen.agent,
        found=list(whole.found),
    )


def _with_result(effect: Effect, nodes: list[Node]) -> Effect:
    if not isinstance(effect.result, int):
        return effect
    run = next(node.run for node in nodes if node.run.position == effect.result)
    return replace(effect, result=result_in(run, effect.key))


async def _create(
    storage: SessionStorage,
    address: Address,
    runs: list[tuple[str, Copied]],
    owner: str,
    title: str,
    source: Document | None,
) -> SessionInfo:
    """The whole journal is one append, so the session appears whole or not at all."""
    store = storage.store
    async with storage.lease(address) as lease:
        if isinstance(lease, Document) or lease.head or await storage.lines.get(address.key):
            raise SessionExistsError(f"There is a session {address.session_id!r} already.")
        now, records = lease.held.now(), list[bytes]()
        for run_id, copied in runs:
            opened = RunOpened(run_id=run_id, uid=token_urlsafe(9), prompt=[], options={})
            entries: list[Entry] = [opened, copied, Ended(status="completed")]
            for entry in entries:
                entry.at = int(now * 1000)
            records += encode_commit(entries, len(records))
        if source or storage.session_ttl:
            # If this process dies before the append, a sweep removes what was copied.
            await remind(storage, lease.held.document, now + (storage.session_ttl or 3600))
        if source:
            await _copy_belongings(storage, source.incarnation, lease.state.incarnation)
        head = Head(address=address, created_at=now, updated_at=now, principal=owner, title=title)
        if not await store.append(
            lease.held.lease, 0, records, content=head.content(storage.session_ttl), release=True
        ):
            raise taken_over()
        lease.kept = True
        lease.held.forget()
    session = await store.get(SESSIONS, address.key)
    if session is None or (info := (await describe(store, [session]))[0]) is None:
        raise SessionNotFoundError(f"Session {address.session_id!r} was deleted as it was made.")
    return info


async def _copy_belongings(storage: SessionStorage, source: str, target: str) -> None:
    store, prefix = storage.store, make_key(source, "")
    async for value in store.scan(KEPT, belongs_tag(source)):
        if value.key.startswith(prefix):
            content = Content(body=value.body, tags=(belongs_tag(target),))
            await store.put(
                KEPT, make_key(target, "") + value.key.removeprefix(prefix), content, expected=None
            )
    if details := await details_in(store).get(source):
        await details_in(store).put(target, replace(details, incarnation=target))
