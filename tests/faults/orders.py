"""Submitted runs, and the comparison of what became of them with what was accepted."""

from dataclasses import dataclass

from .shop import NAP, STEPS, answer

_ENDED = ("completed", "failed", "cancelled")
_OUTCOMES = {"sell": "=>first", "lapse": "=>unpaid", "remind": "=>slept"}


@dataclass(kw_only=True)
class Order:
    """A submitted run. The first signal for one that sells says "first"."""

    id: str
    plan: str
    not_before: float | None = None
    paid: bool = False

    @property
    def prompt(self):
        return f"{self.id} {self.plan}"


async def is_over(agent, orders, *, session_id, session_namespace=None):
    for order in reversed(orders):
        run = await agent.get_run(order.id, session_namespace=session_namespace)
        if run and run.status not in _ENDED:
            return False
    session = await agent.get_session(session_id, session_namespace=session_namespace)
    return session is None or not (session.open_run_id or session.background_calls)


async def audit_session(agent, ledger, orders, counts, *, session_id, session_namespace=None):
    """The violations of each kind, for the orders of one session in the order of their acceptance."""
    session = await agent.get_session(session_id, session_namespace=session_namespace)
    messages = session.messages if session else []
    prompts = [each.text for each in messages if each.role == "user"]
    at_once = [order.prompt for order in orders if not order.not_before and order.prompt in prompts]
    over = await is_over(agent, orders, session_id=session_id, session_namespace=session_namespace)
    found = {
        "stuck sessions": [] if over else [session_id],
        "sessions out of order": [session_id] if sorted(at_once, key=prompts.index) != at_once else [],
        "lost runs": [],
        "runs done twice": [order.id for order in orders if prompts.count(order.prompt) > 1],
        "wrong results": [],
        "timers that fired early": [],
    }
    for order in orders:
        run = await agent.get_run(order.id, session_namespace=session_namespace)
        counts[f"runs {run and (run.error_code or run.status)}".replace("run_", "")] += 1
        effects = {line["what"]: line["at"] for line in ledger.lines(order.id)}
        counts["steps"] += sum(step in effects for steps in STEPS.values() for step in steps)
        if _is_early(order, effects):
            found["timers that fired early"].append(order.id)
        if run and run.error_code == "run_crashed":
            continue
        if not (run and run.status == "completed" and answer(order.id) in [each.text for each in messages]):
            found["lost runs"].append(f"{order.id}: {run and (run.error_code or run.status)}")
        elif fault := _check_result(order, messages, effects, counts):
            found["wrong results"].append(f"{order.prompt}: {fault}")
    return found


def _is_early(order, effects):
    """A wait is timed from just after its first step, by a clock that may lag a little."""
    waits = [STEPS["lapse"], STEPS["remind"]]
    return any(at < (order.not_before or 0) for at in effects.values()) or any(
        effects[second] - effects[first] < NAP / 2 for first, second in waits if second in effects
    )


def _check_result(order, messages, effects, counts):
    """A call that waits gets one result. Unless a crash left that unknown, both of its steps were taken."""
    name = next((name for name in STEPS if name in order.plan), None)
    if name is None:
        return None
    called = "delegate" if "delegate" in order.plan else name
    results = _results(order, called, messages)
    if len(results) != 1:
        return f"the model was told {results}"
    if "unknown" in results[0] or "may have taken effect" in results[0]:
        counts["outcomes unknown"] += 1
        return None
    if not results[0].endswith(answer(order.id) if called == "delegate" else _OUTCOMES[name]):
        return f"the model was told {results}"
    # A child that is told of an unknown outcome answers all the same.
    missing = [step for step in STEPS[name] if step not in effects and called != "delegate"]
    return missing and f"{missing} never happened"


def _results(order, name, messages):
    parts = [part for message in messages for part in message.content]
    ids = [
        part.tool_call_id
        for part in parts
        if part.type == "tool-call"
        and part.name == name
        and next(iter(part.input.values())).split()[0] == order.id
    ]
    in_run = [
        part.output
        for part in parts
        if part.type == "tool-result" and part.tool_call_id in ids and not part.in_background
    ]
    names_it = (f'"{order.id}"', f'"{order.id} ')
    return in_run + [
        each.text
        for each in messages
        if each.role == "system" and any(text in each.content[0].text for text in names_it)
    ]
