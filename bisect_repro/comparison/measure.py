"""How far apart two tensors are: exactly where values were kept, and estimated where only sketches were."""

import math
from dataclasses import dataclass

import numpy as np

from bisect_repro.comparison.pairs import Operands
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.arrays import Array, as_real, is_inexact
from bisect_repro.trace.events import Kind, Look, Operand
from bisect_repro.trace.reader import Reader

_MUCH_OF_THE_DISTANCE = 0.3
_FEWEST_IN_BRIEF = 2**14
_LEAST_IN_BRIEF = 1e-12  # float32 still holds the squares of such a tensor's larger values


@dataclass(frozen=True)
class Gap:
    size: int
    distance: float  # the L2 norm of the difference, over the values that are finite in both runs
    norm: float  # the larger of the two L2 norms
    estimated: bool
    not_finite: str = ""  # "A" or "B" if that run has a NaN or infinity where the other has not
    differing: int | None = None
    max_abs: float | None = None
    max_ulp: int | None = None
    gated: int = 0  # how many values are zero in just one run, if nearly all of the distance is in them

    @property
    def relative(self) -> float:
        return self.distance / self.norm if self.norm else 0.0

    @property
    def is_concentrated(self) -> bool:
        """Whether a few values hold much of the distance, as the outliers of a language model do."""
        return self.max_abs is not None and self.max_abs > _MUCH_OF_THE_DISTANCE * self.distance


def measure(runs: Runs, operands: Operands, *, in_brief: bool = False) -> Gap | None:
    """With `in_brief`, a large tensor gets its distance and its norm alone, which is many times faster."""
    if operands.a.slot.shape != operands.b.slot.shape:
        return None
    a, b = runs.a.value(operands.a), runs.b.value(operands.b)
    if a is not None and b is not None:
        a, b = _without_loss_scales(runs, operands, a, b)
        return (in_brief and _brief_gap(a, b)) or gap_between(a, b)
    a, b = runs.a.sketch(operands.a), runs.b.sketch(operands.b)
    if a is None or b is None or _say_nothing(a, b):
        return None
    return gap_between_sketches(*_without_loss_scales(runs, operands, a, b), math.prod(operands.a.slot.shape))


def _without_loss_scales(runs: Runs, operands: Operands, a: Array, b: Array) -> tuple[Array, Array]:
    scale_a, scale_b = loss_scale(runs.a, operands.a), loss_scale(runs.b, operands.b)
    if scale_a == scale_b:
        return a, b
    return a.astype(np.float64) / scale_a, b.astype(np.float64) / scale_b


def loss_scale(run: Reader, tensor: Operand) -> float:
    """The factor that a loss, and the gradients of layers that follow from it, were given to keep them in range."""
    if not run.scales_its_loss or tensor.part is not None:
        return 1.0
    event = run.event(tensor.event)
    if event.site.kind not in (Kind.LOSS, Kind.GRADIENT):
        return 1.0
    scales = (run.value(look.operands[0]) for look in run.looks(event.step, Look.SCALER) if look.index < event.index)
    return next((float(scale.item()) for scale in scales if scale is not None and scale.item()), 1.0)


def _brief_gap(a: Array, b: Array) -> Gap | None:
    """None for a small tensor, and for one whose sums are not finite or may have vanished."""
    if a.size < _FEWEST_IN_BRIEF or "c" in (a.dtype.kind, b.dtype.kind):
        return None
    x, y = as_real(a), as_real(b)
    with np.errstate(all="ignore"):
        change = np.abs(x - y)
        distance, *norms = (math.sqrt(np.dot(values, values)) for values in (change, x, y))
    if not all(_LEAST_IN_BRIEF < length < math.inf for length in (distance, *norms)):
        return None
    return Gap(a.size, distance, max(norms), estimated=False, max_abs=float(change.max()))


def is_drowned(runs: Runs, operands: Operands) -> bool:
    """Whether NaNs or infinities in both runs, as in masked logits, hide all other values from the sketches."""
    a, b = runs.a.sketch(operands.a), runs.b.sketch(operands.b)
    return a is not None and b is not None and _say_nothing(a, b)


def _say_nothing(a: Array, b: Array) -> bool:
    return not (np.isfinite(a).any() or np.isfinite(b).any())


def gap_between(a: Array, b: Array) -> Gap:
    with np.errstate(all="ignore"):
        if a.dtype.kind != b.dtype.kind and "c" in (a.dtype.kind, b.dtype.kind):
            a, b = a.astype(np.complex128), b.astype(np.complex128)
        x, y = as_real(a).astype(np.float64), as_real(b).astype(np.float64)
        finite = np.isfinite(x) & np.isfinite(y)
        unequal = ~((x == y) & (np.signbit(x) == np.signbit(y))) & ~(np.isnan(x) & np.isnan(y))
        if a.dtype == b.dtype and a.dtype.kind in "iu":
            unequal = (a != b).reshape(-1)  # float64 cannot tell large integers apart
        odd = unequal & ~finite
        change = np.abs(x[finite] - y[finite])
        distance = _norm(change)
        gates = ((x == 0) != (y == 0))[finite]
        return Gap(
            size=len(x),
            distance=distance,
            norm=max(_norm(x[finite]), _norm(y[finite])),
            estimated=False,
            not_finite="" if not odd.any() else "B" if np.isfinite(x[odd]).any() else "A",
            differing=int(unequal.sum()),
            max_abs=min(float(change.max(initial=0)), np.finfo(np.float64).max),
            max_ulp=_max_ulp(a, b, finite),
            gated=int(gates.sum()) if gates.any() and _norm(change[~gates]) < distance / 3 else 0,
        )


def gap_between_sketches(a: Array, b: Array, size: int) -> Gap:
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    finite = finite_a & finite_b
    not_finite = "" if (finite_a == finite_b).all() else "B" if (finite_a & ~finite_b).any() else "A"
    with np.errstate(all="ignore"):
        return Gap(size, _norm(a[finite] - b[finite]), max(_norm(a[finite]), _norm(b[finite])), True, not_finite)


def _norm(values: Array) -> float:
    """The Euclidean norm. The values are scaled first, since the squares of large ones overflow."""
    largest = float(np.abs(values).max(initial=0))
    if not 0 < largest < math.inf:
        return min(largest, float(np.finfo(np.float64).max))
    return min(largest * math.sqrt(float(np.square(values / largest).sum())), float(np.finfo(np.float64).max))


def _max_ulp(a: Array, b: Array, finite: Array) -> int | None:
    if a.dtype != b.dtype or not is_inexact(a.dtype.name) or a.dtype.kind == "c":
        return None
    sign = np.uint64(1 << (8 * a.dtype.itemsize - 1))

    def ordered(values: Array) -> Array:
        bits = np.ascontiguousarray(values).reshape(-1).view(f"u{a.dtype.itemsize}")[finite].astype(np.uint64)
        return np.where(bits & sign, sign - (bits ^ sign), sign + bits)

    x, y = ordered(a), ordered(b)
    return int((np.maximum(x, y) - np.minimum(x, y)).max(initial=0))
