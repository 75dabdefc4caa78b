"""What differs first, and the questions that rules ask about it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from bisect_repro.comparison.inheritance import Inheritance
from bisect_repro.comparison.output.differences import Difference
from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.pieces.named import NamedRuns
from bisect_repro.comparison.pieces.runs import PieceRuns
from bisect_repro.comparison.ports import PortRuns
from bisect_repro.comparison.roots import Fork, Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.comparison.tolerance import Drift, Measurement
from bisect_repro.diagnosis.evidence.arguments import ChangedArguments
from bisect_repro.diagnosis.evidence.compiled_jumps import CompiledJump
from bisect_repro.diagnosis.evidence.departures import Departure
from bisect_repro.diagnosis.evidence.estimators import is_estimator_call
from bisect_repro.diagnosis.evidence.programs import ProgramDifference
from bisect_repro.diagnosis.evidence.size import Size
from bisect_repro.diagnosis.evidence.state import NamedState
from bisect_repro.diagnosis.evidence.work import event_of, is_extra
from bisect_repro.trace.advice import Advice
from bisect_repro.trace.events import RESULT_LOOKS, Event, Kind, Look, Phase, Role, Setting, Stack, Tag
from bisect_repro.trace.noted import Notes
from bisect_repro.trace.reader import Reader


class Shape(Enum):
    # Bits differ, and have been followed back to where that begins.
    SAME_INPUTS = auto()  # and another output
    OTHER_DRAW = auto()  # a generator is in another state
    OTHER_ARGUMENT = auto()
    FROM_OUTSIDE = auto()  # a value that no recorded work computed
    CARRIED_STATE = auto()  # a tensor that earlier work left
    OTHER_WORK = auto()  # other ops compute the tensor
    OTHER_PROGRAM = auto()  # a function was traced into another program
    BEFORE_RECORDING = auto()  # state that already differs when it is first seen
    UNTRACED = auto()  # the recording is too coarse to say what the work was given

    # Bits differ, and nothing leads back from them.
    IN_UNRECORDED_STEP = auto()
    OTHER_MODEL = auto()  # two programs build other weights, which need not be the same even where their names are

    # The events agree, and what the runs print or write does not.
    OTHER_OUTPUT = auto()

    # An error is beyond the limit of a tolerant comparison.
    OTHER_FIRST_WEIGHTS = auto()
    ERROR_GROWS = auto()
    ERROR_JUMPS = auto()

    # In a tolerant comparison, work is given another value, whatever the size of the error.
    CHANGED_VALUE = auto()


BEYOND_THE_LIMIT = (Shape.OTHER_FIRST_WEIGHTS, Shape.ERROR_GROWS, Shape.ERROR_JUMPS)
_WITHOUT_A_TRAIL = (Shape.IN_UNRECORDED_STEP, Shape.OTHER_MODEL, Shape.CHANGED_VALUE)
AT_A_ROOT = tuple(shape for shape in Shape if shape not in (*BEYOND_THE_LIMIT, *_WITHOUT_A_TRAIL, Shape.OTHER_OUTPUT))
THROUGH_PYTHON = (*AT_A_ROOT, Shape.OTHER_OUTPUT)  # a value from plain Python can be behind these


class Unlike(Enum):
    """Why the bits of two runs need not agree, so that their first difference says little."""

    PROGRAMS = auto()  # for one model
    BATCHES = auto()  # of the same rows


class OwnError(NamedTuple):
    """What is known of an error that a run makes though it is given the other's tensors."""

    host: str  # the letter of that run
    departure: Departure  # between the ops that lead from those tensors to this one
    weights: tuple[Measurement, ...]  # that those ops read, and that differ
    is_given: bool  # it is in an argument of the whole model


class Excess(NamedTuple):
    """The first error that is beyond the limit of a tolerant comparison."""

    measured: Measurement
    drift: Drift
    compiled: CompiledJump | None = None  # if it jumps, and just one of the runs is compiled there
    own: OwnError | None = None  # if grafts have shown it


@dataclass(frozen=True, kw_only=True)
class Symptom:
    runs: Runs
    scan: Scan
    root: Root
    shape: Shape
    operands: Operands | None  # the tensor whose difference is to be explained
    inheritance: Inheritance | None = None
    state: NamedState | None = None  # what the model or the optimizer calls that tensor
    arguments: ChangedArguments | None = None
    program: ProgramDifference | None = None
    size: Size | None = None  # None if no tensor that shows this difference alone was measured
    found_by_name: bool = False  # part of the way back to the root is known only from names in the source
    unlike: Unlike | None = None
    excess: Excess | None = None  # in a tolerant comparison, the error that this is or that it may explain

    output: Difference | None = None

    # What is the work that differs? Where the runs may answer differently, this is run A's answer.

    @property
    def pair(self) -> Pair:
        return self.root.pair

    @property
    def event(self) -> Event:
        return self.pair.a

    @property
    def events(self) -> tuple[Event, Event]:
        return self.pair.a, self.pair.b

    def event_in(self, side: str) -> Event:
        return event_of(self.pair, side)

    @property
    def kind(self) -> Kind:
        return self.event.site.kind

    @property
    def op(self) -> str:
        return self.event.site.op

    @property
    def phase(self) -> Phase:
        return self.event.site.phase

    @property
    def layer(self) -> str | None:
        return self.event.site.module

    @property
    def step(self) -> int:
        return self.event.step

    @property
    def stack(self) -> Stack:
        return self.event.site.stack

    def has_tag(self, tag: Tag) -> bool:
        return tag in self.event.site.tags

    def has_tag_in_both(self, tag: Tag) -> bool:
        return all(tag in event.site.tags for event in self.events)

    @property
    def by_hand(self) -> bool:
        return is_by_hand(self.root)

    @property
    def is_estimator_call(self) -> bool:
        return is_estimator_call(self.event)

    @property
    def in_result(self) -> bool:
        """Whether the runs first differ in what they print, save, read out or end with."""
        return self.kind is Kind.OUTPUT or (self.kind is Kind.STATE and self.op in RESULT_LOOKS)

    # What was it given?

    def setting(self, name: str) -> Setting:
        return self.event.setting(name)

    def differing_setting(self, name: str) -> tuple[Setting, Setting] | None:
        """Both values of a setting, if each run has one and they differ."""
        return self.pair.differing_setting(name)

    @property
    def differing_inputs(self) -> list[Operands]:
        return self.pair.differing(Role.INPUT)

    @property
    def untraced(self) -> Operands | None:
        """A tensor that differs here, though its recorded history does not."""
        return self.root.untraced

    @property
    def fork(self) -> Fork | None:
        """How the tensor came about, if each run got it from another writer."""
        return self.root.fork

    @property
    def writers(self) -> dict[str, Event]:
        """The writer of the tensor in each run, if they are not the same work."""
        return self.fork.writers if self.fork else {}

    @property
    def unpaired_work(self) -> list[tuple[str, Event]]:
        """The events behind those writers that the other run lacks, each with its run's letter."""
        return list(self.fork.events()) if self.fork else []

    def look(self, which: Look) -> Pair | None:
        """The last look of this sort in the root's step up to the root or, failing that, the first after it."""
        looks = [pair for pair in self.runs.pairs(self.step, Kind.STATE) if pair.a.site.op == which]
        before = [pair for pair in looks if pair.a.index <= self.event.index]
        if before:
            return before[-1]
        return next(iter(looks), None)

    # What are the runs like?

    def run(self, side: str = "A") -> Reader:
        return self.runs.side(side)

    @property
    def noted(self) -> Notes:
        return self.runs.a.noted

    @property
    def advice(self) -> Advice:
        return self.runs.a.advice

    def is_extra(self, side: str, event: Event) -> bool:
        """Whether only this run did the work."""
        return is_extra(self.runs, side, event)

    @property
    def has_ops(self) -> bool:
        """Whether single ops were compared, so that inputs lead back to their writers."""
        return self.runs.traced

    @property
    def same_command(self) -> bool:
        return self.runs.a.command == self.runs.b.command

    @property
    def resumed(self) -> str | None:
        """The letter of the run that was resumed from a checkpoint."""
        if not self.runs.offset:
            return None
        return "B" if self.runs.offset > 0 else "A"

    @property
    def in_first_step(self) -> bool:
        """Whether this is the first step that both runs have."""
        return self.step == self.runs.steps[0]

    @property
    def just_resumed(self) -> bool:
        """Whether this is one of the first two steps after a resume, where state that was not restored shows."""
        return self.resumed is not None and self.step <= self.runs.steps[0] + 1

    @property
    def port(self) -> PortRuns | None:
        """The runs, if they are two programs whose tensors are paired by name."""
        return self.runs if isinstance(self.runs, PortRuns) else None

    @property
    def rebatched(self) -> PieceRuns | None:
        """The runs, if they cut one computation differently: into other batches or calls, or over ranks."""
        return self.runs if isinstance(self.runs, PieceRuns) and not isinstance(self.runs, NamedRuns) else None

    @property
    def rank(self) -> int:
        """Of a tensor that was put together, the first rank of the copy that is furthest off."""
        if not (self.rebatched and self.operands and self.excess):
            return self.run().rank
        tensor = self.rebatched.tensor_behind(self.pair, self.operands)
        return max(tensor.piece(side).run.rank for side in "AB")


def is_by_hand(root: Root) -> bool:
    """Whether the script recorded this value itself, and no framework's op lies behind it."""
    events = [root.pair.a]
    if root.fork:
        events += root.fork.writers.values()
    return all(Tag.BY_HAND in event.site.tags for event in events)
