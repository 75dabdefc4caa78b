"""How one variable differs between the runs."""

from enum import Enum, auto

from bisect_repro.comparison.statements.pairing import Both

_ROUNDING = 1e-4  # of the value's norm


class Differs(Enum):
    IN_ORDER = auto()
    IN_ROUNDING = auto()
    IN_SIZE = auto()
    IN_VALUES = auto()


def how_it_differs(value: Both) -> Differs:
    a, b = value.a, value.b
    if a.kind != b.kind:
        return Differs.IN_SIZE
    if a.unordered == b.unordered != 0 and not a.is_cut:
        return Differs.IN_ORDER
    has_floats = a.norm > 0 and a.without_floats == b.without_floats
    is_close = abs(a.sketch - b.sketch) <= _ROUNDING * a.norm and abs(a.norm - b.norm) <= _ROUNDING * a.norm
    return Differs.IN_ROUNDING if has_floats and is_close else Differs.IN_VALUES
