"""What a model or its optimizer calls a tensor."""

from typing import NamedTuple

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import Event, Holds, Kind, Look, Operand, Role
from bisect_repro.trace.reader import Reader


class NamedState(NamedTuple):
    name: str
    holds: Holds

    def __str__(self) -> str:
        if self.holds is Holds.GRADIENT:
            return f"the gradient of {self.name}"
        return f"the {self.holds} {self.name}"


def name_state(runs: Runs, root: Root, operands: Operands | None) -> NamedState | None:
    """The name of the tensor that differs at a root, if it belongs to the model or the optimizer."""
    if operands is None:
        return None
    slot = operands.a.slot
    if slot.holds:
        return NamedState(slot.name, slot.holds)
    is_read_here = root.pair.kind is Kind.ENTRY or root.fork or root.untraced
    if not is_read_here:
        return None
    return _name_in_looks(runs.a, root.pair.a, operands.a) or _name_in_looks(runs.b, root.pair.b, operands.b)


def _name_in_looks(run: Reader, reader: Event, operand: Operand) -> NamedState | None:
    """Finds the same values among the looks at state that go into this step."""
    for look in run.events(reader.step, Kind.STATE):
        if look.site.op not in (Look.MODEL, Look.GRADIENTS, Look.OPTIMIZER, Look.SCALER):
            continue
        for held in look.of_role(Role.OUTPUT):
            same_writer = held.source == operand.source or reader.site.kind is Kind.ENTRY
            if same_writer and (held.digest, held.slot.shape) == (operand.digest, operand.slot.shape):
                return NamedState(held.slot.name, held.slot.holds)
    return None


def differing_optimizer_state(look: Pair | None) -> NamedState | None:
    """A moment or counter that differs in a look at the optimizer, or that only one run has."""
    if look is None:
        return None
    missing = [operand.slot for _, operand in look.unmatched(Role.OUTPUT)]
    changed = [held.a.slot for held in look.differing(Role.OUTPUT)]
    for slot in (*missing, *changed):
        if slot.holds is Holds.OPTIMIZER:
            return NamedState(slot.name, slot.holds)
    return None
