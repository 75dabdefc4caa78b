"""Pairs a layer's tensor in a compiled graph with the same layer's in another run."""

import math
from dataclasses import replace

from bisect_repro.comparison.pairs import Pair
from bisect_repro.trace.events import Role


def as_in_the_model(pair: Pair) -> Pair:
    """Give a compiled layer's output the name and the shape of the eager one, so that they compare.

    A kernel's buffer has no name among the layer's outputs, and may have its leading axes merged.

    Where the shapes are otherwise unlike, the compiler has rearranged the tensor, and nothing is compared.
    """
    outputs = pair.a.of_role(Role.OUTPUT), pair.b.of_role(Role.OUTPUT)
    nothing = Pair(replace(pair.a, operands=()), replace(pair.b, operands=()))
    if any(len(each) != 1 for each in outputs):
        return nothing
    (a,), (b,) = outputs
    flat, full = sorted((a.slot.shape, b.slot.shape), key=len)
    merged = len(full) - len(flat) + 1
    if flat != full and flat != (math.prod(full[:merged]), *full[merged:]):
        return nothing
    a, b = (replace(each, slot=each.slot._replace(name="output", shape=full)) for each in (a, b))
    return Pair(replace(pair.a, operands=(a,)), replace(pair.b, operands=(b,)))
