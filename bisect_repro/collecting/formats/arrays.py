"""Files of arrays and tables: NumPy's, safetensors, HDF5, Arrow's and SQLite's."""

import contextlib
import io
import json
import math
import sqlite3
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.lib import format as npy

from bisect_repro.collecting.formats.members import Members, joined
from bisect_repro.collecting.formats.pickles import Unpickler, plain
from bisect_repro.trace.arrays import numpy_dtype

_LONGEST_HEADER = 2**16
_BYTES_AT_ONCE = 2**26
_SAFETENSORS_TYPES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
_ROWS_AT_ONCE = 2**16


def read_npy(data: memoryview, path: str, members: Members) -> None:
    header = io.BytesIO(data[:_LONGEST_HEADER])
    read_header = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(header)
    body = data[header.tell() :]
    if dtype.hasobject:
        members.add(path, plain(Unpickler(io.BytesIO(body)).load()))
        return
    values = np.frombuffer(body, dtype, math.prod(shape))
    members.add_array(path, values.reshape(shape, order="F" if is_fortran else "C"))
    if len(body) > values.nbytes:  # several arrays were saved to one open file
        read_npy(body[values.nbytes :], joined(path, "next"), members)


def read_safetensors(data: memoryview, path: str, members: Members) -> None:
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8:start]))
    members.add(joined(path, "metadata"), header.pop("__metadata__", {}))
    for name, tensor in sorted(header.items()):
        first, last = tensor["data_offsets"]
        letters = tensor["dtype"].rstrip("0123456789")
        dtype = numpy_dtype(_SAFETENSORS_TYPES.get(letters, "") + tensor["dtype"].removeprefix(letters))
        values = np.frombuffer(data[start + first : start + last], dtype or np.uint8)
        members.add_array(joined(path, name), values.reshape(tensor["shape"]) if dtype else values)


def read_hdf5(source: Path | io.BytesIO, path: str, members: Members) -> None:
    def add(name: str, item: Any) -> None:
        place = joined(path, name.replace("/", ".")) if name else path
        for key in sorted(item.attrs):
            members.add(joined(place, key), _as_text(item.attrs[key]))
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            _add_dataset(item, place, members)

    with h5py.File(source, "r", locking=False) as file:
        add("", file)
        file.visititems(add)  # it follows no link to another file


def _add_dataset(dataset: h5py.Dataset, path: str, members: Members) -> None:
    if dataset.nbytes <= _BYTES_AT_ONCE:
        members.add(path, _as_text(dataset[()]))
        return
    rows = max(_BYTES_AT_ONCE * len(dataset) // dataset.nbytes, 1)
    for start in range(0, len(dataset), rows):
        members.add(f"{path}[{start}:{start + rows}]", _as_text(dataset[start : start + rows]))


def _as_text(value: Any) -> Any:
    """h5py gives strings as bytes."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return list(map(_as_text, value.ravel()))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def read_arrow(data: memoryview, path: str, members: Members) -> None:
    """Raises ImportError without pyarrow. Most programs that write such a file have it."""
    import pyarrow
    import pyarrow.parquet

    source = pyarrow.BufferReader(data)
    if bytes(data[:4]) == b"PAR1":
        batches = pyarrow.parquet.ParquetFile(source).iter_batches(_ROWS_AT_ONCE)
    else:
        batches = pyarrow.ipc.open_file(source).read_all().combine_chunks().to_batches(_ROWS_AT_ONCE)
    for number, batch in enumerate(batches):
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            _add_column(_with_rows(joined(path, name), number), column.to_pylist(), members)


def read_sqlite(file: Path, path: str, members: Members) -> None:
    """Opened as immutable, so that nothing is written beside the user's file."""
    with contextlib.closing(sqlite3.connect(f"{file.absolute().as_uri()}?immutable=1", uri=True)) as database:
        tables = database.execute("select name from sqlite_master where type = 'table' order by name").fetchall()
        for (table,) in tables:
            rows = database.execute('select * from "{}"'.format(table.replace('"', '""')))
            for number, batch in enumerate(iter(lambda rows=rows: rows.fetchmany(_ROWS_AT_ONCE), [])):  # type: ignore[misc]
                for (name, *_), column in zip(rows.description, zip(*batch, strict=True), strict=True):
                    _add_column(_with_rows(joined(joined(path, table), name), number), list(column), members)


def _with_rows(path: str, batch: int) -> str:
    return f"{path}[{batch * _ROWS_AT_ONCE}:]" if batch else path


def _add_column(path: str, values: list[Any], members: Members) -> None:
    if all(type(value) in (int, float, bool) for value in values):
        members.add_array(path, np.array(values))
    else:
        members.add_text(path, "\n".join(map(str, values)))
