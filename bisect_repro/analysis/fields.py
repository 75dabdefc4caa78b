"""The parts of an outcome that go into a report's JSON as they are."""

from typing import Any, NotRequired, TypedDict

from bisect_repro.diagnosis.findings import FrameJson
from bisect_repro.trace.events import Setting


class RunSummary(TypedDict):
    path: str
    command: list[str]
    from_start: bool
    level: str
    steps: int
    rank: int
    ranks: int
    trimmed: bool
    events: int
    status: str
    baseline: NotRequired[bool]


class Compared(TypedDict):
    """How much was compared."""

    level: str
    steps: int
    ops: int
    layers: int
    step_offset: int
    ranks: int
    printed_lines: NotRequired[int]  # with those of text files
    files: NotRequired[int]
    processes: NotRequired[int]  # and threads, if there are several and all agree
    has_threads: NotRequired[bool]
    process: NotRequired[int]  # the one that differs, by its number in run A
    process_in_b: NotRequired[int]


class Harmless(TypedDict):
    """A difference that never reaches a result."""

    step: int
    op: str
    stack: list[FrameJson]
    text: str


class DifferingFact(TypedDict):
    name: str
    a: Setting
    b: Setting
    relevant: bool  # a finding rests on it


class NotCompared(TypedDict):
    """A result that could not be compared."""

    reason: str
    headline: str
    text: str
    stack: list[FrameJson]


class MeasuredError(TypedDict):
    step: int
    module: str | None
    tensor: str
    error: float | None
    estimated: bool
    not_finite: str | None  # the letter of the run that has NaN or infinity


class PairedNames(TypedDict):
    a: str
    b: str
    by: str
    columns: list[int] | None


class TokenGap(TypedDict):
    sequence: int
    position: int
    error: float | None  # relative, of all its scores. None for NaN or infinity in one run
    gap: float | None  # run B's log-probability of the next token, less run A's


class AddedError(TypedDict):
    """The error that a layer adds by itself."""

    layer: str
    phase: str
    error: float | None  # None if the shapes or whole numbers differ
    limit: float | None  # what rounding explains. None unless grafts have measured it
    too_large: bool


class ToleranceSummary(TypedDict):
    rtol: float | None
    atol: float | None
    names: dict[str, str] | None
    limit: float | None
    first_bit_difference: dict[str, Any] | None  # a finding
    first_too_large: MeasuredError | None
    first_not_finite: MeasuredError | None
    largest: MeasuredError | None
    pattern: str | None
    growth_per_step: float | None
    smallest_passing_rtol: float | None
    error_by_step: list[list[float | None]]
    tensors_measured: int
    tensors_estimated: int
    tensors_unmeasured: int
    pairs: NotRequired[list[PairedNames]]  # between two programs
    unpaired: NotRequired[dict[str, list[str]]]
    tokens: NotRequired[list[TokenGap]]
    only: NotRequired[list[str]]
    layers: NotRequired[list[AddedError]]  # the worst first
    layers_are_estimates: NotRequired[bool]  # from two plain runs, with no graft
    limits_are_measured: NotRequired[bool]  # each tensor's, by a run with fewer bits


class Experiment(TypedDict):
    what: str
    result: str
    seconds: float


class Reproducer(TypedDict):
    script: str
    inputs: str


class WrittenPatch(TypedDict):
    file: str
    folder: str | None  # where to apply it, if not in the working folder
    diff: str
    besides: list[str]


class CheckSummary(TypedDict):
    command: list[str]
    against: list[str] | None
    folder: str
    runs: int
    steps: int
    longest_run: int
    seconds: float
    summary: str
    experiments: list[Experiment]
    paste: list[str]
    environment: dict[str, str]
    edits: list[str]
    verified: bool
    reproducers: list[Reproducer]
    notes: list[str]
    stopped: str | None
    patch: WrittenPatch | None
