"""The types in which a run computes, and the fixed limit on the error of each."""

from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import Kind, Role, Setting, Site
from bisect_repro.trace.precision import FRACTION_BITS
from bisect_repro.trace.reader import Reader

# The relative L2 error that rounding can reach over a deep model.
LIMITS = {"float64": 1e-10, "complex128": 1e-10, "float32": 1e-4, "complex64": 1e-4, "tf32": 1e-2, "float16": 1e-2}
LIMITS |= {"bfloat16": 5e-2}
_FLOAT8_LIMIT = 0.25
_STAND_INS: dict[Setting, str] = {"tf32": "tf32", "bf16": "bfloat16"}


def limit_of(site: Site) -> float:
    """The relative error that rounding can reach in the coarsest type that a site computes in."""
    types = [slot.dtype for slot in site.slots if slot.role is not Role.SCALAR and is_inexact(slot.dtype)]
    if "float32" in types and site.tags:
        types += _stand_ins_for_float32(site)
    return max((LIMITS.get(dtype, _FLOAT8_LIMIT) for dtype in types), default=0.0)


def coarsest_type(run: Reader) -> str:
    """The type with the fewest bits in which a run computes its layers, or lets its device compute them."""
    types = {slot.dtype for site in run.sites if site.kind is Kind.LAYER or site.derived for slot in site.slots}
    if "float32" in types:
        types.update(stand_ins_in(run))
    return min(sorted(types & FRACTION_BITS.keys()), key=FRACTION_BITS.__getitem__, default="float32")


def limit_of_settings(run: Reader) -> float:
    """The error that a run's settings allow float32 work to have. Its ops say so, where its layers may not."""
    return max((LIMITS[kind] for kind in stand_ins_in(run)), default=0.0)


def stand_ins_in(run: Reader) -> set[str]:
    in_float32 = (site for site in run.sites if site.tags and any(slot.dtype == "float32" for slot in site.slots))
    return {kind for site in in_float32 for kind in _stand_ins_for_float32(site)}


def _stand_ins_for_float32(site: Site) -> list[str]:
    """The coarser types in which a site's settings let its device do the work on float32 tensors."""
    on_gpu = any(slot.device.startswith("cuda") for slot in site.slots)
    types = []
    for name, value in site.settings:
        applies = name.endswith("precision") and (on_gpu or name.startswith("CPU"))
        if applies and value in _STAND_INS:
            types.append(_STAND_INS[value])
    return types
