"""Tools that return numpy's and pandas' values."""

import json
import subprocess
import sys
from collections import deque
from typing import Any

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel

from agentdock import tool
from support.agents import call, codes

SALES = pd.DataFrame({"city": ["Oslo", "Rome", "Oslo"], "sold": [1, 2, 3]})


class Report(BaseModel):
    total: Any


@pytest.fixture
def returning(dock):
    async def run(value):
        return await dock([call("t"), "Done."], tool(lambda: value, name="t")).run("Go.", session_id="s")

    return run


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({"total": SALES.sold.sum(), "any": SALES.sold.any()}, {"total": 6, "any": True}),
        (Report(total=SALES.sold.sum()), {"total": 6}),
        ({np.int64(1): np.str_("a")}, {"1": "a"}),
        ([np.float32(0.1), np.longdouble(2), np.float64("nan")], [0.1, 2.0, None]),
        ([pd.NA, pd.NaT, np.datetime64("NaT"), np.timedelta64("NaT"), np.ma.masked], [None] * 5),
        ([np.array([[1, 2]]), np.array(3), np.array([0.1], "float32")], [[[1, 2]], 3, [0.1]]),
        (np.ma.array([1, 2], "float32", mask=[0, 1]), [1.0, None]),
        (np.array(["2027-03-01"], "datetime64[ns]"), ["2027-03-01T00:00:00.000000000"]),
        ([np.timedelta64(90 * 10**9, "ns"), pd.Timedelta(days=1)], ["PT1M30S", "P1D"]),
        ([pd.Timestamp("2027-03-01", tz="UTC"), pd.Period("2027-03")], ["2027-03-01T00:00:00Z", "2027-03"]),
        (np.array([(1, "a")], [("id", "i4"), ("name", "U1")]), [{"id": 1, "name": "a"}]),
        (SALES.head(1), [{"city": "Oslo", "sold": 1}]),
        (SALES.tail(1), [{"index": 2, "city": "Oslo", "sold": 3}]),
        (SALES.head(0), []),
        (SALES.groupby("city").sum(), [{"city": "Oslo", "sold": 4}, {"city": "Rome", "sold": 2}]),
        (SALES.city.value_counts(), {"Oslo": 2, "Rome": 1}),
        (SALES.iloc[::2].set_index("city").sold, [{"city": "Oslo", "sold": 1}, {"city": "Oslo", "sold": 3}]),
        (SALES.head(1).groupby(["city", "sold"]).size(), [{"city": "Oslo", "sold": 1, "value": 1}]),
        (SALES.head(1)[["sold", "sold"]], {"columns": ["sold", "sold"], "rows": [[1, 1]]}),
        ([SALES.sold, SALES.city.unique(), SALES.columns], [[1, 2, 3], ["Oslo", "Rome"], ["city", "sold"]]),
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (SALES[["sold"]].dtypes, {"sold": "int64"}),
        ([deque([1]), {"a": 1}.keys(), {"a": 1}.values()], [[1], ["a"], [1]]),
    ],
)
async def test_they_become_json_and_keep_their_labels(returning, value, stored):
    (result,) = (await returning(value)).tool_results
    assert json.dumps(result.output) == json.dumps(stored)


@pytest.mark.parametrize(
    "value", [np.complex64(1), np.clongdouble(1), np.array([b"a"]), SALES.groupby("city")]
)
async def test_one_with_no_json_form_fails_the_call(returning, value):
    assert codes(await returning(value)) == ["tool_output_invalid"]


def test_neither_library_is_imported():
    program = "import sys, agentdock_contracts as c; c.clean_json({(1,)}); sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
