"""The declaration of every note that a capture can hold. Importing this fills `DECLARED`."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Any, NamedTuple

from msgspec import UNSET, Struct, UnsetType, field

from bisect_repro.trace.declaring import BareNote, CaptureNote, Keeps, declare
from bisect_repro.trace.events import Frame, Missing, Seeding, Setting, Stack
from bisect_repro.trace.output import Maker

Line = tuple[str, int]  # a file and a line in it

_EMPTY: Mapping[str, Any] = MappingProxyType({})

# The run and its machine


@declare("run", Keeps.MERGED)
class RunNote(CaptureNote, frozen=True):
    """The options, the command and the process. It is written in parts, and a field that is unset is not stored."""

    scrubbed: int | bool | UnsetType = UNSET
    level: str | UnsetType = UNSET
    steps: Sequence[tuple[int, int | None]] | UnsetType = UNSET
    layers: object = UNSET  # these four are whatever a script passed to `capture`
    budget: object = UNSET
    kernels: object = UNSET
    inside: object = UNSET
    digest: str | UnsetType = UNSET
    tool: str | UnsetType = UNSET
    looks_at_results: bool | UnsetType = UNSET
    looks_at_output: bool | UnsetType = UNSET  # the launcher is to add what the command printed and wrote
    command: list[str] | UnsetType = UNSET
    folder: str | UnsetType = UNSET
    from_start: bool | UnsetType = UNSET
    process: int | UnsetType = UNSET
    rank: int | UnsetType = UNSET
    ranks: int | UnsetType = UNSET
    pool_worker: bool | UnsetType = UNSET
    trimmed: bool | UnsetType = UNSET
    masked: str | UnsetType | None = UNSET


@declare("environment", Keeps.MERGED)
class Environment(BareNote, frozen=True):
    facts: Mapping[str, Setting]


class Distribution(NamedTuple):
    name: str
    version: str


@declare("distributions", Keeps.MERGED)
class Distributions(BareNote, frozen=True):
    by_package: dict[str, Distribution]


@declare("times")
class Times(CaptureNote, frozen=True):
    started: float | UnsetType = UNSET
    ended: float | UnsetType = UNSET


@declare("end", Keeps.MERGED)
class End(CaptureNote, frozen=True):
    """How the recording ended."""

    status: str | UnsetType = UNSET
    reason: str | UnsetType = UNSET
    step: int | UnsetType = UNSET
    clock: int | UnsetType = UNSET
    other_processes: list[str] | UnsetType = UNSET  # the captures of the run's further training processes


@declare("memory")
class Memory(CaptureNote, frozen=True):
    """The most bytes that the process had reserved, whether or not it used them."""

    reserved: int


@declare("exit", Keeps.MERGED)
class Exit(CaptureNote, frozen=True):
    """How the process failed, which only the launcher sees."""

    status: int | UnsetType = UNSET
    reason: str | UnsetType = UNSET


@declare("thread", Keeps.ALL)
class ThreadStart(CaptureNote, frozen=True):
    """Where the recorded thread was started."""

    stack: Stack = field(name="started at")
    after_event: int  # how many events the first thread of its process had recorded by then


@declare("hookless step", Keeps.ALL)
class HooklessStep(CaptureNote, frozen=True, array_like=True):
    """A step that ran no optimizer or model in Python."""

    step: int
    clock: int


class HeapNote(CaptureNote, frozen=True):
    """Where in the heap something lies that was added once the run had ended."""

    offset: int
    size: int


@declare("output")
class OutputNote(HeapNote, frozen=True):
    """For what the command printed and wrote."""


@declare("statements")
class StatementsNote(HeapNote, frozen=True):
    """For the user's statements."""


class Tally(Struct, frozen=True, omit_defaults=True):
    """What a baseline keeps of one member of a file, or of all the lines from one place that have the same words."""

    wording: str  # a digest
    digest: str  # of all its values, in order
    lines: int = 1
    size: int = 0  # how many numbers it has
    sums: tuple[float, ...] = ()  # the numbers themselves if they are few, or else sums from which to estimate an error
    whole: str = ""  # a digest of the whole numbers, which the sums of many leave out
    last_digit: float = 0.0
    name: str = ""  # of a member


@declare("output place", Keeps.ALL)
class OutputPlace(CaptureNote, frozen=True):
    """What a baseline keeps of the text from one line, or of one file. No capture has this note."""

    name: str  # of the file, with * for what is made up. Empty if it was printed
    identity: str  # a digest that tells it from the other places
    stack: Stack
    maker: Maker
    step: int
    order: str  # a digest of the order of its wordings
    tallies: list[Tally]
    is_log: bool  # it only shows values that are compared elsewhere
    is_saved: bool


@declare("varying output", Keeps.ALL)
class VaryingOutput(BareNote, frozen=True):
    """The spots that an experiment showed to hold times, as a baseline keeps them."""

    spots: list[str]


# What the adapters say about their frameworks


class Influence(Struct, frozen=True, omit_defaults=True):
    """A setting that can change what some ops compute."""

    fact: str
    cause: str
    tags: Sequence[str] | None  # of the ops that it can change, or None for any op that rounds
    device: str
    fix: str  # {} and {!r} stand for the first run's value
    module: str = ""  # if given, the fix is code that can run once this module is imported
    imports: str = ""  # the line that this code needs
    chosen_by: str = field(default="", name="chosen by")  # an environment variable that decides it
    variable: str = ""  # an environment variable that sets it to the variable's own value
    values: Mapping[str, Setting] = _EMPTY  # what the fix calls each value, if not the same


class Recipe(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Code that removes a cause when it is pasted at the top of a script."""

    name: str = ""
    module: str
    paste: str
    sets: tuple[str, Setting] | None = None  # the setting and value that show that it took effect
    device: str = ""  # the only kind of device whose work it can change
    narrowing: str = ""  # runs in experiments only, so that the code cannot hide another cause
    variable: tuple[str, str] | None = None  # to start the program with, in place of any code


@declare("advice", Keeps.ALL)
class AdviceNote(CaptureNote, frozen=True, omit_defaults=True):
    module: str | None = None
    has_ops: bool = True
    looks_inside: bool = False
    saves_ops: bool = False
    takes_grafts: bool = False  # and can compute with fewer bits
    influences: Sequence[Influence] = ()
    fixes: Mapping[str, Sequence[str]] = _EMPTY  # by topic
    implementation_options: Sequence[str] = ()  # of optimizers: they choose how an update is computed, not what it is
    statistics: Sequence[str] = ()  # the parts of a buffer's name that mark it as a running statistic
    remedies: Mapping[str, Sequence[Recipe]] = _EMPTY  # by cause or topic
    remedies_for: Mapping[str, Sequence[Recipe]] = _EMPTY  # these override `remedies`, from whichever adapter
    seeds: Mapping[str, Recipe] = _EMPTY  # by generator


@declare("rounding", Keeps.LAST)
class RoundingNote(BareNote, frozen=True):
    """For each tensor, how far rounding alone moves it: each step from which that is further, with the figure."""

    by_tensor: Mapping[str, Sequence[tuple[int, float]]]


@declare("made not finite")
class MadeNotFinite(CaptureNote, frozen=True):
    """An op whose result has a NaN, or else an infinity, and whose inputs have none."""

    event: int
    is_nan: bool


# What was not observed


@declare("blind spot", Keeps.SORTED)
class BlindSpot(BareNote, frozen=True):
    text: str


@declare("unseen", Keeps.LAST)
class Unseen(CaptureNote, frozen=True):
    tensors: int  # how often one could not be read so far


@declare("disturbed", Keeps.ALL)
class Disturbed(CaptureNote, frozen=True):
    """From this event on, hooks were at times off, because another thread ran compiled code."""

    event: int


@declare("missing result", Keeps.ALL)
class MissingResult(CaptureNote, frozen=True):
    """Something that could hold a result, and was not observed."""

    reason: Missing
    stack: Stack

    def __post_init__(self) -> None:
        if self.reason not in (Missing.THREAD, Missing.WORKER, Missing.FREED, Missing.MODEL):
            raise ValueError("only a comparison can find this reason")


# Generators


class LastSeed(Struct, frozen=True, kw_only=True):
    """How a generator was last seeded."""

    how: Seeding
    stack: Stack
    value: int | None = None
    via: str = ""
    state_before: int | None = None
    library: Frame | None = None


class _SeededDraw(CaptureNote, frozen=True, kw_only=True):
    seed: LastSeed

    @property
    def seeding(self) -> Seeding:
        return self.seed.how

    @property
    def seeded_at(self) -> Stack:
        return self.seed.stack

    @property
    def seeded_in(self) -> Frame | None:
        """A library's line."""
        return self.seed.library


@declare("worker draw", Keeps.SORTED)
class WorkerDraw(_SeededDraw, frozen=True):
    """A generator's state at its first draw from one line in one loader worker."""

    worker: str
    generator: str
    method: str
    state: int
    stack: Stack
    via: str = ""
    moved_to: int | None = field(default=None, name="moved_to")
    library: Frame | None = None


@declare("thread draw", Keeps.SORTED)
class ThreadDraw(_SeededDraw, frozen=True):
    """A line at which a thread other than the recorded one drew."""

    generator: str
    stream: int  # tells generators of one name apart
    thread: int
    stack: Stack
    also_in_recorded_thread: bool = field(name="shared")


@declare("first state", Keeps.ALL)
class FirstState(CaptureNote, frozen=True):
    """The state of a generator when a stream first named it."""

    name: str
    state: int


# What the user's code takes from outside


@declare("entropy", Keeps.ALL)
class EntropyUse(CaptureNote, frozen=True):
    """A line of the user's that takes random bytes from the operating system."""

    call: str
    stack: Stack
    is_repeated: bool = field(name="often")


@declare("listing", Keeps.ALL)
class Listing(CaptureNote, frozen=True):
    """One listing of a folder by the user's code."""

    stack: Stack
    size: int = field(name="count")
    order: str  # a digest of the names as they were listed
    members: str  # and of the sorted names


@declare("finishing order", Keeps.ALL)
class FinishingOrder(CaptureNote, frozen=True):
    """A call that gives a pool's results as they finish."""

    call: str
    stack: Stack


@declare("file read")
class FileRead(CaptureNote, frozen=True):
    """A file that the run read, and that was written not long before."""

    path: str
    stack: Stack
    written: float
    by_library: bool


@declare("leftover file")
class LeftoverFile(CaptureNote, frozen=True):
    """A file that this run read and an earlier run wrote. Only format 1 stores it."""

    path: str
    stack: Stack
    by_library: bool = False


class Stage(Struct, frozen=True):
    """What one function returned while a sample was made."""

    sample: int  # its position in the batch
    name: str
    stack: Stack
    digest: int


@declare("samples")
class Fetch(CaptureNote, frozen=True):
    """How a loader made one batch."""

    batch: list[int]  # the digests of its first tensors
    indices: list[int]  # empty where the data set has none
    samples: list[tuple[int, int]]  # the digest of each one's numbers, and of its text
    collated_by: tuple[str, Stack] = field(name="collator")
    stages: list[Stage]

    @property
    def collator(self) -> str:
        return self.collated_by[0]

    @property
    def collator_at(self) -> Stack:
        return self.collated_by[1]


# The user's source


class SourceNote(CaptureNote, frozen=True):
    """Something read from the user's source. Its numbers of lines hold only until the file is edited."""


@declare("reach", Keeps.SORTED)
class Reach(SourceNote, frozen=True, kw_only=True):
    """Where a value made at one line can go, as far as the names in its file tell."""

    set_order = "deterministic"

    file: str = ""
    line: int = 0
    lines: frozenset[int]  # get the value, or something computed from it
    weakly: frozenset[int]  # get only text made from it, or something that was passed along with it
    # These compute an argument from it, which says nothing of the work inside that call.
    in_arguments: frozenset[int] = field(default=frozenset(), name="in_arguments")
    shown: frozenset[int] = frozenset()  # print or log it
    leaves_file: bool = field(name="leaves_file")  # it is handed to a caller that was not seen
    exported: bool  # it is stored where another file can read it
    returned: bool  # the function that makes it returns it


class LineNote(BareNote, SourceNote, frozen=True):
    frame: Frame


@declare("set order", Keeps.SORTED)
class OrdersASet(LineNote, frozen=True):
    """A line that may put a set in order."""


@declare("string hash", Keeps.SORTED)
class HashesAString(LineNote, frozen=True):
    """A line that calls the built-in `hash` on what may be a string."""


@declare("clock", Keeps.SORTED)
class ReadsAClock(LineNote, frozen=True):
    """A line that reads the time or the process's id."""


@declare("argument made")
class ArgumentMade(SourceNote, frozen=True):
    """A line at which a library drew, and the line that made the argument of that call."""

    call: Frame
    made_at: Frame


# Models, settings and checkpoints


@declare("mode switch", Keeps.ALL)
class ModeSwitch(CaptureNote, frozen=True):
    event: int  # how many events came before it
    step: int
    mode: str
    model: str | None
    stack: Stack


@declare("turned on", Keeps.ALL)
class TurnedOn(CaptureNote, frozen=True):
    """A line that turned a setting on, and the library's line beneath it."""

    fact: str
    stack: Stack
    library: Frame | None


class Act(StrEnum):
    MODEL_LOADED = "model loaded"
    OPTIMIZER_LOADED = "optimizer loaded"
    SCHEDULE_LOADED = "schedule loaded"
    UNKNOWN = "unknown"  # stands for any that another release notes

    @classmethod
    def _missing_(cls, value: object) -> "Act":
        return cls.UNKNOWN


@declare("restoring", Keeps.ALL)
class Restoration(CaptureNote, frozen=True):
    """A line that loads part of a checkpoint."""

    act: Act
    step: int
    stack: Stack
    missing: Mapping[str, tuple[int, ...]] = _EMPTY  # the shapes of a model's tensors that the checkpoint lacks
    unexpected: Mapping[str, tuple[int, ...]] = _EMPTY  # and of the checkpoint's that the model lacks


@declare("save", Keeps.ALL)
class SavedFile(CaptureNote, frozen=True):
    event: int
    file: int  # a digest of its name


class Held(NamedTuple):
    """One piece of the program's state."""

    path: str  # from one of the user's variables
    shown: str  # a number, or what kind of thing it is
    at_first: str  # the same after the run's first step. Empty if it was not there
    digests: tuple[int, ...]  # of its first tensors
    named_in: tuple[str, ...]  # the methods of its holder that mention it
    last_used: Stack  # the last line so far that reads its variable


@declare("snapshot")
class Snapshot(CaptureNote, frozen=True):
    """State at a save, or as a step begins that is a power of two after a save or a load."""

    step: int
    pieces: list[Held]
    saved_at: Stack | None


@declare("overwritten")
class Overwritten(CaptureNote, frozen=True):
    """A number in the program's state that changed after a load, and before the first use."""

    path: str
    loaded: str
    then: str
    stack: Stack  # the first line after the load that mentions it


class AttributeChange(NamedTuple):
    path: str  # within the model
    before: str  # a number, a word, or what kind of thing it is
    after: str
    assigned_at: tuple[Frame, ...]  # in the methods of its holder


class ChangedBy(StrEnum):
    CALL = "call"
    OTHER_CODE = "other code"  # since the model was last looked at
    EARLIER_WORK = "earlier work"  # before the recording began


MOST_ATTRIBUTE_NOTES = 5000


@declare("attributes")
class AttributesChanged(CaptureNote, frozen=True):
    """Plain attributes of a model that its methods read, and that have changed."""

    model: str
    event: int  # the next to be recorded
    by: ChangedBy
    changes: list[AttributeChange]


class OwnSeed(StrEnum):
    """What an estimator's `random_state` means for its results."""

    GIVEN = "given"  # or it takes none
    MISSING = "missing"
    UNUSED = "unused"  # with its other parameters. It may draw all the same


class Estimator(NamedTuple):
    """An estimator, a splitter or a function that takes part in a call."""

    path: str  # as `set_params` spells it; empty for the one that is called
    name: str
    made_at: Stack
    seed: OwnSeed
    in_workers: bool


@declare("estimators", Keeps.ALL)
class Estimators(CaptureNote, frozen=True):
    number: int  # as the settings of a call have it
    estimators: list[Estimator]  # the one that is called comes first


# Compiled work and replays


@declare("program", Keeps.ALL)
class ProgramOutline(CaptureNote, frozen=True):
    digest: str
    stacks: list[Stack]
    equations: list[list[Any]]  # the fields of `Equation` in comparison/outlines.py, with a stack's number for it


@declare("inner op", Keeps.ALL)
class InnerOp(CaptureNote, frozen=True):
    """Where the user wrote an op that an adapter found inside a graph."""

    op: str
    stack: Stack


@declare("saved op")
class SavedOp(CaptureNote, frozen=True):
    """Either the Python that can replay an op whose inputs were saved, or why they were not."""

    python: str | UnsetType = UNSET
    problem: str | UnsetType = UNSET
