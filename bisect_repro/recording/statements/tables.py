"""The columns of a data frame, whose insides say little of its rows."""

from collections.abc import Callable
from typing import Any

Columns = list[tuple[str, Any]]  # each as an array


def _of_pandas(table: Any, stride: int) -> Columns:
    rows = table.iloc[::stride]
    if rows.ndim == 1:
        return [("", rows.index.to_numpy()), ("", rows.to_numpy())]
    columns = [(str(name), rows.iloc[:, place].to_numpy()) for place, name in enumerate(rows.columns)]
    return [("", rows.index.to_numpy()), *columns]


def _of_polars(table: Any, stride: int) -> Columns:
    rows = table if stride == 1 else table.gather_every(stride)
    columns = rows.get_columns() if len(rows.shape) == 2 else [rows]
    return [(column.name, column.to_numpy()) for column in columns]


def _of_arrow(table: Any, stride: int) -> Columns:
    rows = table[::stride]
    columns = zip(rows.column_names, rows.columns, strict=True)
    return [(name, column.to_numpy(zero_copy_only=False)) for name, column in columns]


def _of_one_array(values: Any, stride: int) -> Columns:
    return [("", values[::stride].to_numpy())]


# None of these is lazy, so reading one computes nothing that the script would compute later.
_READERS: dict[tuple[str, str], Callable[[Any, int], Columns]] = {
    ("pandas", "DataFrame"): _of_pandas,
    ("pandas", "Series"): _of_pandas,
    ("pandas", "Index"): _of_one_array,
    ("polars", "DataFrame"): _of_polars,
    ("polars", "Series"): _of_polars,
    ("pyarrow", "Table"): _of_arrow,
    ("pyarrow", "RecordBatch"): _of_arrow,
    ("pyarrow", "ChunkedArray"): _of_one_array,
}


def reader_of(kind: type) -> Callable[[Any, int], Columns] | None:
    """The function that gives every so many rows of a table of this class. None if it is no table."""
    names = ((package_of(base), base.__name__) for base in kind.__mro__)
    return next((_READERS[name] for name in names if name in _READERS), None)


def package_of(kind: Any) -> str:
    """Of a class or a function."""
    return str(getattr(kind, "__module__", None) or "").partition(".")[0]
