"""Writes chosen tensors to a NumPy .npz file."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bisect_repro.errors import UsageError
from bisect_repro.outputs import check_output, drafting
from bisect_repro.reports.phrases import plural
from bisect_repro.reports.show.inventory import Tensor
from bisect_repro.trace.layout import Form
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.tensors import MissingTensorError


def check_export_path(path: Path) -> None:
    if path.suffix.lower() != ".npz":
        raise UsageError(f"Tensors are exported in NumPy's format, so the name {path} must end with .npz.")
    check_output(path)


def export(run: Reader, tensors: Sequence[Tensor], path: Path) -> str:
    """Write tensors to a file, with one in memory at a time. Returns a sentence that says what was written."""
    if all(run.stored(each.operand.event, each.operand.position, Form.FULL) is None for each in tensors):
        raise MissingTensorError(
            f"{run.path} does not hold the values of these tensors. "
            "Capture again with a larger --budget, or with fewer steps or layers."
        )
    keys: set[str] = set()
    widened = 0
    with drafting(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for tensor in tensors:
            values = run.value(tensor.operand)
            if values is None:
                continue
            if values.dtype.type.__module__ != "numpy":  # such as bfloat16, which .npy cannot name
                values, widened = values.astype(np.float32), widened + 1
            key = _key(tensor, keys)
            keys.add(key)
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, values, allow_pickle=False)
    remarks = [
        *([f"{widened:,} widened to float32"] if widened else []),
        *([f"the values of {len(tensors) - len(keys):,} more were not kept"] if len(keys) < len(tensors) else []),
    ]
    return "; ".join([f"wrote {plural(len(keys), 'tensor')} to {path}", *remarks])


def _key(tensor: Tensor, taken: set[str]) -> str:
    """A new key for a tensor. It is also a file name in the archive, so a layer's name must not make it a path."""
    group, _, name = tensor.name.partition("/")
    key = f"{tensor.step}/{group}/" + re.sub(r"[^\w.:#-]", "_", name)
    while key in taken:
        key += "_"
    return key
