"""numpy's and pandas' values as Python's own. Neither is imported: whoever has such a value has done that."""

import sys
from typing import Any


def from_data_library(value: object) -> object:
    """The value one step nearer to JSON, or `NotImplemented` if it belongs to neither library."""
    numpy: Any = sys.modules.get("numpy")
    if numpy is None:
        return NotImplemented
    if isinstance(value, numpy.generic):
        return _scalar(value)
    if isinstance(value, numpy.ndarray):
        return _array(numpy.asarray(value) if isinstance(value, numpy.matrix) else value)
    if isinstance(value, numpy.dtype):
        return str(value)
    pandas = sys.modules.get("pandas")
    return _from_pandas(value, pandas) if pandas else NotImplemented


def _scalar(value: Any) -> object:
    match value.dtype.kind:
        case "f":
            return float(str(value))  # A 32-bit 0.1 would otherwise be 0.10000000149011612.
        case "M":
            return None if value.item() is None else str(value)  # `item` gives nanoseconds as a bare number.
        case "m":
            return value.astype("timedelta64[us]").item()
        case "V" if value.dtype.names:
            return {name: value[name] for name in value.dtype.names}
        case "b" | "i" | "u" | "U":
            return value.item()
    return NotImplemented


def _array(value: Any) -> object:
    if value.dtype.kind in "biuU" or value.dtype == "float64":
        return value.tolist()
    return list(value) if value.ndim else value[()]


def _from_pandas(value: Any, pandas: Any) -> object:
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.DataFrame):
        return _rows(value if _only_counts(value.index) else value.reset_index(allow_duplicates=True))
    if isinstance(value, pandas.Series):
        if _only_counts(value.index):
            return list(value.array)
        if value.index.is_unique and value.index.nlevels == 1:
            return dict(zip(value.index, value.array, strict=True))
        return value.to_frame("value" if value.name is None else value.name)
    extensions = pandas.api.extensions
    if isinstance(value, pandas.Index | extensions.ExtensionArray):
        return list(value)
    if isinstance(value, pandas.Period | pandas.Interval | extensions.ExtensionDtype):
        return str(value)
    return NotImplemented


def _only_counts(index: Any) -> bool:
    """Whether the labels are 0, 1, 2 and so on, which a list shows as well."""
    numbered = index.name is None and index.dtype.kind == "i"
    return len(index) == 0 or (numbered and list(index) == list(range(len(index))))


def _rows(frame: Any) -> object:
    columns = list(frame.columns)
    rows = zip(*(column.array for _, column in frame.items()), strict=True)
    if not frame.columns.is_unique:
        return {"columns": columns, "rows": list(rows)}
    return [dict(zip(columns, row, strict=True)) for row in rows]
