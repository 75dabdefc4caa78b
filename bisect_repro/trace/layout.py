"""The tables of a capture file. docs/contributing/format.md describes them."""

from enum import IntEnum

import numpy as np

MAGIC = "bisect-repro"
FORMAT_VERSION = 2
DIGEST = "xxh3-64"
DEVICE_DIGEST = "row-sums-64"

TABLES: dict[str, np.dtype[np.generic]] = {
    "metadata": np.dtype("u1"),
    "events": np.dtype([("site", "<u4"), ("operands", "<u8"), ("link", "<i8")]),
    "operands": np.dtype([("digest", "<u8"), ("source", "<i8")]),
    "steps": np.dtype([("step", "<u4"), ("clock", "u1"), ("end", "<u8"), ("digest", "<u8")]),
    "values": np.dtype([("event", "<u8"), ("slot", "<u4"), ("form", "u1"), ("offset", "<u8"), ("size", "<u8")]),
    "heap": np.dtype("u1"),
}
COMMIT = np.dtype([*((name, "<u8") for name in TABLES), ("checksum", "<u8")])
CHUNK_BYTES = {"heap": 2**18, "operands": 2**16, "events": 2**16, "metadata": 2**16}
SMALL_CHUNK_BYTES = 2**12


class Form(IntEnum):
    """What a row of `values` points to in the heap."""

    FULL = 0
    SKETCH = 1
    ROWS = 2
    KERNELS = 3
    FOLD = 4


class Clock(IntEnum):
    """What counted the steps."""

    MODEL_CALLS = 0
    UPDATES = 1
