"""A call that repeats one of uncertain outcome gets its key, and a warning for the reviewer."""

import asyncio
from decimal import Decimal

import pytest
from pydantic import SecretStr

from agentdock import ToolContext, ToolError, tool
from agentdock_models import ModelError
from support.agents import approve, call

DELEGATE = call("billing", {"task": "Pay."})
REWORDED = call("billing", {"task": "Please try the payment again."})


class Bank:
    """A gated tool whose calls end as `faults` says, in turn, and succeed after that."""

    def __init__(self, *faults):
        self.keys, self.warnings, faults = [], [], list(faults)

        @tool(requires_approval=True, timeout=None)
        async def pay(
            amount: Decimal, ctx: ToolContext, iban: SecretStr | None = None, tags: set[str] | None = None
        ) -> str:
            self.keys.append(ctx.idempotency_key)
            if (fault := faults.pop(0) if faults else None) == "hang":
                await asyncio.sleep(60)
            elif fault:
                raise fault
            return "paid"

        self.tool = pay

    async def approve_all(self, agent, edit=None, **options):
        """Runs a prompt to its end, and gives the keys as numbers in the order of their first use."""
        result = await agent.run("Pay.", session_id="s", **options)
        while result.approval_requests:
            self.warnings += [bool(request.warning) for request in result.approval_requests]
            result = await agent.resume(result.run_id, approve(result, input=edit), session_id="s")
            edit = None
        assert result.status == "completed"
        return [list(dict.fromkeys(self.keys)).index(key) for key in self.keys]


def pay(amount=25, **more):
    return call("pay", {"amount": amount, **more})


@pytest.mark.parametrize(
    ("fault", "repeats"),
    [
        (TimeoutError(), True),
        (ToolError("No reply.", outcome_unknown=True), True),
        (ToolError("Declined."), False),
    ],
)
async def test_only_the_tool_itself_can_say_that_a_call_had_no_effect(dock, fault, repeats):
    bank = Bank(fault)
    assert await bank.approve_all(dock([pay(), pay(), "Done."], bank.tool)) == [0, 0 if repeats else 1]
    assert bank.warnings == [False, repeats]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (pay("25.00"), pay(25), True),
        (pay(tags=["a", "b", "c"]), pay(tags=["c", "b", "a"]), True),
        (pay(iban="DE01"), pay(iban="DE01"), True),
        (pay(iban="DE01"), pay(iban="DE02"), False),
        (pay("25.01"), pay(25), False),
    ],
)
async def test_inputs_are_compared_by_what_they_mean(dock, first, second, same):
    bank = Bank(TimeoutError())
    assert await bank.approve_all(dock([first, second, "Done."], bank.tool)) == [0, 0 if same else 1]


@pytest.mark.parametrize("amount", [25, 20])
async def test_an_edited_call_is_repeated_by_either_input(dock, amount):
    bank = Bank(TimeoutError())
    assert await bank.approve_all(dock([pay(25), pay(amount), "Done."], bank.tool), {"amount": 20}) == [0, 0]
    assert bank.warnings == [False, True]


@pytest.mark.parametrize(
    ("lost", "turns", "keys"),
    [(2, [[pay(), pay()], pay(), pay(), pay()], [0, 1, 0, 1, 2]), (1, [pay(), [pay(), pay()]], [0, 0, 1])],
)
async def test_each_lost_call_has_one_repeat(dock, lost, turns, keys):
    bank = Bank(*[TimeoutError()] * lost)
    assert await bank.approve_all(dock([*turns, "Done."], bank.tool), max_concurrent_tools=1) == keys


@pytest.mark.parametrize(
    ("faults", "first_child", "repeats"),
    [
        ([], [pay(), ModelError("Down.")], True),
        ([TimeoutError()], [pay(), "It may have failed."], True),
        (["hang"], [pay()], True),
        ([], [pay(), "Paid."], False),
        ([ToolError("Declined.")], [pay(), "Declined."], False),
    ],
    ids=["child fails", "call times out", "child times out", "child succeeds", "call is declined"],
)
async def test_a_later_child_repeats_what_an_earlier_one_left_in_doubt(dock, faults, first_child, repeats):
    bank = Bank(*faults)
    child = dock([*first_child, pay(), pay(), "Paid twice."], bank.tool)
    billing = child.as_tool(name="billing", description="", timeout=2)

    keys = await bank.approve_all(dock([DELEGATE, REWORDED, "Done."], billing))

    assert keys == ([0, 0, 1] if repeats else [0, 1, 2])
    assert bank.warnings == [False, repeats, False]


async def test_a_parent_repeats_what_its_child_left_in_doubt(dock):
    bank = Bank()
    billing = dock([pay(), ModelError("Down.")], bank.tool).as_tool(name="billing", description="")
    assert await bank.approve_all(dock([DELEGATE, pay(), "Done."], billing, bank.tool)) == [0, 0]
