"""Compares tensors that were digested in different ways, as when one run is on a CPU and the other on a GPU."""

from dataclasses import replace

import numpy as np

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.trace.arrays import as_bytes
from bisect_repro.trace.events import Note
from bisect_repro.trace.reader import Reader

# Two devices round the sums of a sketch differently.
_SKETCH_ROUNDING = {"float64": 1e-13, "complex128": 1e-13}
_USUAL_SKETCH_ROUNDING = 1e-6


def are_mixed(a: Reader, b: Reader) -> bool:
    return _device_digests(a) != _device_digests(b)


def digested_on_device(run: Reader) -> bool:
    return bool(_device_digests(run))


def _device_digests(run: Reader) -> set[str]:
    return {slot.digest for site in run.sites for slot in site.slots if slot.digest}


def reconcile(a: Reader, b: Reader, pair: Pair) -> Pair:
    """Give run B's operands digests of run A's kind, wherever values or sketches settle whether they are equal."""
    operands = list(pair.b.operands)
    for both in pair.operands:
        if both.a.slot.digest != both.b.slot.digest and (equal := _equal(a, b, both)) is not None:
            slot = both.b.slot._replace(digest=both.a.slot.digest)
            operands[both.b.position] = replace(both.b, slot=slot, digest=both.a.digest ^ (not equal))
    return Pair(pair.a, replace(pair.b, operands=tuple(operands)))


def _equal(a: Reader, b: Reader, both: Operands) -> bool | None:
    if both.differ or {both.a.slot.note, both.b.slot.note} != {Note.NONE}:
        return None
    values_a, values_b = a.value(both.a), b.value(both.b)
    if values_a is not None and values_b is not None:
        return np.array_equal(as_bytes(values_a), as_bytes(values_b))
    x, y = a.sketch(both.a), b.sketch(both.b)
    if x is None or y is None:
        return None
    finite = np.isfinite(x)
    if (finite != np.isfinite(y)).any():
        return False
    limit = _SKETCH_ROUNDING.get(both.a.slot.dtype, _USUAL_SKETCH_ROUNDING)
    with np.errstate(all="ignore"):
        far_apart = np.abs(x - y)[finite].max(initial=0) > limit * np.abs(x[finite]).max(initial=0)
    return False if far_apart else None
