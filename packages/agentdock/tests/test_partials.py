from functools import partial, partialmethod, update_wrapper, wraps

import pytest

from agentdock import tool
from agentdock_models import ScriptedModel
from support.agents import call, codes


def invoices(tenant: str, year: int, api_key: str) -> str:
    """List invoices.

    Args:
        tenant: Whose they are.
        year: When they were sent.
    """
    return f"{tenant} {year}"


def logged(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class Billing:
    def invoices(self, tenant: str, year: int, api_key: str) -> str:
        """List invoices."""
        return f"{tenant} {year}"

    ours = partialmethod(invoices, tenant="acme", api_key="sk-made-up")


@pytest.mark.parametrize(
    "bound",
    [
        partial(invoices, tenant="acme", api_key="sk-made-up"),
        partial(invoices, "acme", api_key="sk-made-up"),
        update_wrapper(partial(invoices, "acme", api_key="sk-made-up"), invoices),
        partial(logged(invoices), tenant="acme", api_key="sk-made-up"),
        logged(update_wrapper(partial(invoices, tenant="acme", api_key="sk-made-up"), invoices)),
        Billing().ours,
    ],
)
async def test_a_partial_is_its_function_without_the_bound_arguments(dock, bound):
    made = tool(bound)
    calls = [call("invoices", {"year": 2026, "tenant": "globex"}), call("invoices", {"year": 2026})]
    result = await dock(ScriptedModel([calls, "Done."]), made).run("Go.", session_id="s")

    assert (made.name, made.description) == ("invoices", "List invoices.")
    assert list(made.schema.parameters["properties"]) == ["year"]
    assert (codes(result), result.tool_results[0].output) == (["tool_input_invalid"], "acme 2026")
