"""What differs first, in the terms that the rules reason about."""

from dataclasses import dataclass
from enum import Enum, auto

from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.roots import Fork, Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.diagnosis.evidence.arguments import ChangedArguments
from bisect_repro.diagnosis.evidence.programs import ProgramDifference
from bisect_repro.diagnosis.evidence.size import Size
from bisect_repro.diagnosis.evidence.state import NamedState
from bisect_repro.trace.advice import Advice
from bisect_repro.trace.events import RESULT_LOOKS, Kind, Look, Stack, Tag


class Shape(Enum):
    SAME_INPUTS = auto()  # and another output
    OTHER_DRAW = auto()  # a generator is in another state
    OTHER_ARGUMENT = auto()
    FROM_OUTSIDE = auto()  # a value that no recorded work computed
    CARRIED_STATE = auto()  # a tensor that earlier work left
    OTHER_WORK = auto()  # other ops compute the tensor
    OTHER_PROGRAM = auto()  # a function was traced into another program
    BEFORE_RECORDING = auto()  # state that already differs when it is first seen
    UNTRACED = auto()  # the recording is too coarse to say what the work was given


@dataclass(frozen=True, kw_only=True)
class Symptom:
    runs: Runs
    scan: Scan
    root: Root
    inheritance: Inheritance | None
    shape: Shape
    operands: Operands | None  # the tensor whose difference is to be explained
    state: NamedState | None  # what the model or the optimizer calls that tensor
    arguments: ChangedArguments | None
    program: ProgramDifference | None
    size: Size | None  # None if no tensor that shows this difference alone was measured
    found_by_name: bool  # part of the way back to the root is known only from names in the source

    @property
    def pair(self) -> Pair:
        return self.root.pair

    @property
    def fork(self) -> Fork | None:
        return self.root.fork

    @property
    def stack(self) -> Stack:
        return self.pair.a.site.stack

    @property
    def advice(self) -> Advice:
        return self.runs.a.advice

    @property
    def by_hand(self) -> bool:
        return is_by_hand(self.root)

    @property
    def in_result(self) -> bool:
        """Whether the runs first differ in what they save, read out or end with."""
        return self.pair.kind is Kind.STATE and self.pair.a.site.op in RESULT_LOOKS

    @property
    def resumed(self) -> str | None:
        """The letter of the run that was resumed from a checkpoint."""
        if not self.runs.offset:
            return None
        return "B" if self.runs.offset > 0 else "A"

    @property
    def just_resumed(self) -> bool:
        """Whether this is one of the first two steps after a resume, where state that was not restored shows."""
        return self.resumed is not None and self.pair.a.step <= self.runs.steps[0] + 1

    @property
    def same_command(self) -> bool:
        return self.runs.a.command == self.runs.b.command

    def look(self, which: Look) -> Pair | None:
        """The last look of this sort in the root's step up to the root or, failing that, the first after it."""
        looks = [pair for pair in self.runs.pairs(self.pair.a.step, Kind.STATE) if pair.a.site.op == which]
        before = [pair for pair in looks if pair.a.index <= self.pair.a.index]
        if before:
            return before[-1]
        return next(iter(looks), None)


def is_by_hand(root: Root) -> bool:
    """Whether the script recorded this value itself, and no framework's op lies behind it."""
    writers = root.fork.writers.values() if root.fork else ()
    return all(Tag.BY_HAND in event.site.tags for event in (root.pair.a, *writers))
