"""Reads the forms that data takes: arrays, data frames, sparse matrices, and lists of numbers or text."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from xxhash import xxh3_64, xxh3_64_intdigest

from bisect_repro.recording.core.recorder import Reading
from bisect_repro.recording.objects.inert import built_in, classes_of, elements, is_a
from bisect_repro.recording.objects.named import array_reading
from bisect_repro.trace.arrays import Array, as_bytes
from bisect_repro.trace.events import Role, Slot

TEXT = "text"  # the dtype of an operand whose cells are no numbers
_NUMERIC = "biufc"
_CELLS = (str, bytes, int, float, type(None), np.generic)


def is_data(value: object) -> bool:
    return is_a(value, (np.ndarray, sparse.sparray, sparse.spmatrix, *_table_types()))


def is_cell(value: object) -> bool:
    return is_a(value, _CELLS)


def _table_types() -> list[type]:
    """Those of pandas and Polars, if the script has imported them."""
    names = {"pandas": ("DataFrame", "Series", "Index"), "polars": ("DataFrame", "Series")}
    found = (getattr(sys.modules.get(package), name, None) for package in names for name in names[package])
    return [kind for kind in found if kind is not None]


def read(name: str, value: Any) -> list[Reading] | None:
    """The operands for a piece of data. None if it holds objects that are neither numbers nor text."""
    if is_a(value, np.ndarray):
        return _read_array(name, value)
    if is_a(value, (sparse.sparray, sparse.spmatrix)):
        return [_read_sparse(name, value)]
    if is_a(value, (list, tuple)):
        return _read_list(name, elements(value))
    if any(base.__module__.startswith("polars") for base in type(value).__mro__):
        return _read_polars(name, value)
    return _read_pandas(name, value)


def digest_only(name: str, dtype: str, shape: tuple[int, ...], digest: int) -> Reading:
    return Reading(Slot(Role.OUTPUT, name, dtype, shape), digest)


def _read_array(name: str, value: Any) -> list[Reading] | None:
    array = np.ndarray.view(value, np.ndarray)
    if is_a(value, np.ma.MaskedArray):
        # What lies under the mask may never have been written.
        hidden = np.ma.getmaskarray(value)
        array = array[~hidden] if hidden.any() and not array.dtype.names else array
    if array.dtype.names:
        return [_read_records(name, array)]
    if array.dtype.kind in _NUMERIC:
        return [array_reading(name, array)]
    if array.dtype.kind in "Mm":
        return [array_reading(name, array.astype(np.int64))]
    cells = array.ravel().tolist()
    if array.dtype.kind == "O" and cells and not is_cell(cells[0]) and not _is_missing_or_date(cells[0]):
        return None
    return [_read_codes(name, codes_of(cells).reshape(array.shape))]


def _read_records(name: str, array: Array) -> Reading:
    """Field by field, since the bytes between fields have no fixed value."""
    hasher = xxh3_64()
    for field in array.dtype.names or ():
        column = array[field]
        hasher.update(as_bytes(codes_of(column.ravel().tolist()) if column.dtype.hasobject else column).data)
    return digest_only(name, "records", array.shape, hasher.intdigest())


def _read_sparse(name: str, matrix: Any) -> Reading:
    if matrix.format not in ("csr", "csc"):
        matrix = matrix.tocsr(copy=True)
    hasher = xxh3_64()
    for part in (matrix.data, matrix.indices, matrix.indptr):
        hasher.update(as_bytes(part).data)
    return digest_only(name, f"sparse {matrix.dtype.name}", tuple(map(int, matrix.shape)), hasher.intdigest())


def _are_rows_of_one_length(items: list[Any]) -> bool:
    return all(type(item) in (list, tuple) for item in items) and len(set(map(len, items))) == 1


def _read_list(name: str, items: list[Any]) -> list[Reading] | None:
    """A list of cells, or of rows of one length."""
    shape: tuple[int, ...] = (len(items),)
    if _are_rows_of_one_length(items):
        shape = len(items), len(items[0])
        items = [cell for row in items for cell in row]
    kinds = classes_of(items)
    if not all(issubclass(kind, _CELLS) for kind in kinds):
        return None
    if all(kind in (bool, int, float) or issubclass(kind, np.number | np.bool_) for kind in kinds):
        return _read_array(name, np.array(items).reshape(shape))
    return [_read_codes(name, codes_of(items).reshape(shape))]


def _read_pandas(name: str, table: Any) -> list[Reading]:
    """Read a data frame or a series, without calling a subclass's own methods."""
    pandas = sys.modules["pandas"]
    if not is_a(table, pandas.DataFrame):
        column = _column_of(pandas.Series(table, copy=False))
        return [_read_codes(name, column.codes) if isinstance(column, _Coded) else array_reading(name, column)]
    frame = table if type(table) is pandas.DataFrame else pandas.DataFrame(table, copy=False)
    names = _read_names(name, frame.columns.tolist())
    dtypes = set(frame.dtypes)
    if len(dtypes) == 1 and _is_numeric(dtypes.pop()):
        return [array_reading(name, frame.to_numpy()), names]
    return [_read_columns(name, len(frame), [_column_of(column) for _, column in frame.items()]), names]


def _read_polars(name: str, table: Any) -> list[Reading] | None:
    if not is_a(table, sys.modules["polars"].DataFrame):
        return _read_array(name, table.to_numpy())
    columns = [_numbers_or_codes(column.to_numpy()) for column in table.get_columns()]
    return [_read_columns(name, table.height, columns), _read_names(name, table.columns)]


def _read_names(name: str, columns: list[Any]) -> Reading:
    return digest_only(f"{name}.columns", TEXT, (len(columns),), xxh3_64_intdigest(codes_of(columns).data))


class _Coded:
    """A column that holds no numbers, as a digest of each cell."""

    def __init__(self, codes: Array) -> None:
        self.codes = codes


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.itemsize <= 8


def _column_of(series: Any) -> "Array | _Coded":
    if isinstance(series.dtype, np.dtype):
        return _numbers_or_codes(series.to_numpy())
    try:
        positions, distinct = series.factorize(use_na_sentinel=False)
    except (TypeError, ValueError, NotImplementedError):  # its cells are lists or the like
        return _Coded(codes_of(series.tolist()))
    return _Coded(codes_of(distinct.tolist())[positions])


def _numbers_or_codes(column: Array) -> "Array | _Coded":
    if column.dtype.kind in "Mm":
        return column.astype(np.int64)
    return column if _is_numeric(column.dtype) and column.ndim == 1 else _Coded(codes_of(column.tolist()))


def _read_columns(name: str, rows: int, columns: "Sequence[Array | _Coded]") -> Reading:
    """Read the columns of a table as one tensor.

    The digest is exact. The values that are kept serve only to tell how rows and columns have moved.
    """
    hasher = xxh3_64()
    for column in columns:
        hasher.update(as_bytes(column.codes if isinstance(column, _Coded) else column).data)
    slot = Slot(Role.OUTPUT, name, "float64", (rows, len(columns)))
    return Reading(slot, hasher.intdigest(), array=partial(_as_matrix, rows, columns))


def _as_matrix(rows: int, columns: "Sequence[Array | _Coded]") -> Array:
    matrix = np.empty((rows, len(columns)))
    for position, column in enumerate(columns):
        matrix[:, position] = column.codes / 2.0**64 if isinstance(column, _Coded) else column
    return matrix


def _read_codes(name: str, codes: Array) -> Reading:
    slot = Slot(Role.OUTPUT, name, TEXT, codes.shape)
    return Reading(slot, xxh3_64_intdigest(as_bytes(codes).data), array=lambda: codes)


def codes_of(cells: list[Any]) -> Array:
    """A digest of each cell."""
    try:
        return np.fromiter(map(xxh3_64_intdigest, map(str.encode, cells)), np.uint64, len(cells))
    except (TypeError, UnicodeError):  # not all of them are plain text
        return np.fromiter(map(xxh3_64_intdigest, map(_cell_bytes, cells)), np.uint64, len(cells))


def _cell_bytes(cell: Any) -> bytes:
    if is_a(cell, str):
        return str.encode(cell, errors="surrogatepass")
    return b"\0" + _cell_text(cell).encode(errors="surrogatepass")


def _cell_text(cell: Any, depth: int = 0) -> str:
    cell = built_in(cell)
    if type(cell) in (str, bytes, int, float, bool) or is_a(cell, np.generic) or _is_missing_or_date(cell):
        return repr(cell)
    if is_a(cell, np.ndarray) and not cell.dtype.hasobject:
        return str(xxh3_64_intdigest(as_bytes(cell).data))
    if is_a(cell, (list, tuple)) and depth < 4:
        return ",".join(_cell_text(item, depth + 1) for item in elements(cell))
    return type(cell).__name__


def _is_missing_or_date(cell: object) -> bool:
    """Whether a cell is missing, a date or a decimal. A library's own code prints those, alike in every run."""
    return cell is None or type(cell).__module__.startswith(("datetime", "decimal", "pandas._libs", "pandas.api"))
