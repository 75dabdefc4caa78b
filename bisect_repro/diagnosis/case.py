"""The evidence that a rule may use: one root, the two runs, and what the captures say about their framework."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.roots import Fork, Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan, counted_operands
from bisect_repro.trace.events import Event, Holds, Kind, Look, Note, Operand, Role
from bisect_repro.trace.reader import Reader

_GENERAL_FIXES = {
    "seed Python's random module": ["random.seed(0)"],
    "seed a private random.Random": ["random.Random(0)"],
    "seed NumPy's global generator": ["numpy.random.seed(0)"],
    "seed a private NumPy generator": ["numpy.random.default_rng(0)"],
    "restore Python's random module": ["Save random.getstate() in the checkpoint and pass it to random.setstate()."],
    "restore NumPy's global generator": ["Save numpy.random.get_state() in the checkpoint and pass it to set_state()."],
    "restore a private NumPy generator": [
        "Save the generator's bit_generator.state in the checkpoint and assign it back."
    ],
    "restore a private random.Random": ["Save the generator's getstate() in the checkpoint and pass it to setstate()."],
}


def fix_for(run: Reader, key: str) -> list[str]:
    return list((_GENERAL_FIXES | run.advice.get("fixes", {})).get(key, []))


class NamedState(NamedTuple):
    name: str
    holds: Holds

    def __str__(self) -> str:
        return f"the gradient of {self.name}" if self.holds is Holds.GRADIENT else f"the {self.holds} {self.name}"


@dataclass(frozen=True)
class Case:
    runs: Runs
    root: Root
    scan: Scan
    inheritance: Inheritance | None = None

    @property
    def pair(self) -> Pair:
        return self.root.pair

    @property
    def fork(self) -> Fork | None:
        return self.root.fork

    @property
    def resumed(self) -> str | None:
        """The run that was resumed from a checkpoint."""
        return None if not self.runs.offset else "B" if self.runs.offset > 0 else "A"

    def about(self, root: Root) -> "Case":
        return replace(self, root=root)

    def fix(self, key: str) -> list[str]:
        return fix_for(self.runs.a, key)

    @cached_property
    def operands(self) -> Operands | None:
        """The tensor whose difference is to be explained."""
        if self.fork:
            return self.fork.operands
        return self.root.untraced or next(iter(counted_operands(self.pair) or self.pair.differing(Role.OUTPUT)), None)

    @property
    def same_inputs(self) -> bool:
        """Whether this is work that was given the same tensors in both runs and returned different ones."""
        is_work = self.pair.kind in (Kind.OP, Kind.CALL, Kind.LAYER)
        equal = not (
            self.fork or self.root.untraced or self.pair.differing(Role.INPUT) or self.pair.unmatched(Role.INPUT)
        )
        return is_work and equal

    @property
    def unseen_inputs(self) -> list[str]:
        return [given.name for given in self.pair.of_role(Role.INPUT) if given.a.slot.note is Note.UNSEEN]

    @cached_property
    def state(self) -> NamedState | None:
        """What the model or optimizer calls the tensor to be explained, if it is theirs."""
        if self.operands is None:
            return None
        if self.operands.a.slot.holds:
            return NamedState(self.operands.a.slot.name, self.operands.a.slot.holds)
        if self.pair.kind is not Kind.ENTRY and not self.fork and not self.root.untraced:
            return None
        sides = (("A", self.pair.a, self.operands.a), ("B", self.pair.b, self.operands.b))
        return next(filter(None, (self._named(*side) for side in sides)), None)

    def _named(self, side: str, event: Event, operand: Operand) -> NamedState | None:
        for look in self.runs.side(side).events(event.step, Kind.STATE):
            if look.site.op in (Look.UPDATE, Look.FINAL):
                continue
            for held in look.of_role(Role.OUTPUT):
                same_writer = held.source == operand.source or event.site.kind is Kind.ENTRY
                if same_writer and (held.digest, held.slot.shape) == (operand.digest, operand.slot.shape):
                    return NamedState(held.slot.name, held.slot.holds)
        return None

    def look(self, which: Look) -> Pair | None:
        """The last look of this sort in the root's step, up to the root or, failing that, after it."""
        looks = [pair for pair in self.runs.pairs(self.pair.a.step, Kind.STATE) if pair.a.site.op == which]
        before = [pair for pair in looks if pair.a.index <= self.pair.a.index]
        return before[-1] if before else next(iter(looks), None)
