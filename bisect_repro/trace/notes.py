"""The notes of a capture that the diagnosis reads, as typed values. `shapes.py` has checked their form."""

import math
from collections.abc import Callable, Collection
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from bisect_repro.trace.definitions import decode_frame, decode_stack
from bisect_repro.trace.events import Frame, Missing, Seeding, Stack

Line = tuple[str, int]  # a file and a line in it


class WorkerDraw(NamedTuple):
    """A generator's state at its first draw from one line in one loader worker."""

    worker: str
    generator: str
    method: str
    state: int
    stack: Stack
    seeding: Seeding
    seeded_at: Stack
    seeded_in: Frame | None  # a library's line


class ThreadDraw(NamedTuple):
    """A line at which a thread other than the recorded one drew."""

    generator: str
    stream: int  # tells generators of one name apart
    thread: int
    stack: Stack
    also_in_recorded_thread: bool
    seeding: Seeding
    seeded_at: Stack
    seeded_in: Frame | None  # a library's line


class ThreadStart(NamedTuple):
    """Where the recorded thread was started."""

    stack: Stack
    after_event: int  # how many events the first thread of its process had recorded by then


class Distribution(NamedTuple):
    name: str
    version: str


class Reach(NamedTuple):
    """Where a value made at one line can go, as far as the names in its file tell."""

    lines: frozenset[int]  # get the value, or something computed from it
    weakly: frozenset[int]  # get only text made from it, or something that was passed along with it
    in_arguments: frozenset[int]  # compute an argument from it, which says nothing of the work inside that call
    leaves_file: bool  # it is handed to a caller that was not seen
    exported: bool  # it is stored where another file can read it
    returned: bool  # the function that makes it returns it


class ReachAcross(NamedTuple):
    """The lines that a value made in an imported file can reach in the file that imports it."""

    start: Line
    into: str
    lines: frozenset[int]


class SetOrder(NamedTuple):
    """A line that puts a set in order."""

    frame: Frame
    holds_text: bool  # as opposed to elements of unknown type


class Listing(NamedTuple):
    """One listing of a folder by the user's code."""

    stack: Stack
    size: int
    order: str  # a digest of the names as they were listed
    members: str  # and of the sorted names


class FinishingOrder(NamedTuple):
    """A call that gives a pool's results as they finish."""

    call: str
    stack: Stack


class ModeSwitch(NamedTuple):
    event: int  # how many events came before it
    step: int
    mode: str
    model: str | None
    stack: Stack


class Act(StrEnum):
    MODEL_LOADED = "model loaded"
    OPTIMIZER_LOADED = "optimizer loaded"
    SCHEDULE_BUILT = "schedule built"
    SCHEDULE_LOADED = "schedule loaded"


class Restoration(NamedTuple):
    """A line that loads part of a checkpoint, or that can undo the loading."""

    act: Act
    step: int
    stack: Stack
    rates: tuple[float, ...]  # the learning rates of an optimizer that has just been loaded


class Count(NamedTuple):
    """A whole number that an object of the user's holds."""

    name: str
    value: int
    file: str
    lines: range  # of its class's methods


class LeftoverFile(NamedTuple):
    """A file that this run read and an earlier run wrote."""

    path: str
    stack: Stack
    by_library: bool = False


class EntropyUse(NamedTuple):
    """A line of the user's that takes random bytes from the operating system."""

    call: str
    stack: Stack
    is_repeated: bool


class Stage(NamedTuple):
    """What one function returned while a sample was made."""

    sample: int  # its position in the batch
    name: str
    stack: Stack
    digest: int


class Fetch(NamedTuple):
    """How a loader made one batch."""

    batch: frozenset[int]  # the digests of its first tensors
    indices: list[int]  # empty where the data set has none
    samples: list[tuple[int, int]]  # the digest of each one's numbers, and of its text
    collator: str
    collator_at: Stack
    stages: list[Stage]


class MissingResult(NamedTuple):
    """Something that could hold a result, and was not observed."""

    reason: Missing
    stack: Stack


class SavedFile(NamedTuple):
    event: int
    file: int  # a digest of its name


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


class Notes:
    def __init__(self, named: Callable[[str], list[Any]]) -> None:
        self._named = named

    @cached_property
    def worker_draws(self) -> list[WorkerDraw]:
        return [_worker_draw(note) for note in self._named("worker draw")]

    @cached_property
    def distributions(self) -> dict[str, Distribution]:
        """By the name of each imported package."""
        return {name: Distribution(*fields) for note in self._named("distributions") for name, fields in note.items()}

    @cached_property
    def reaches(self) -> dict[Line, Reach]:
        return {(note["file"], note["line"]): _reach(note) for note in self._named("reach")}

    @cached_property
    def reaches_across(self) -> list[ReachAcross]:
        return [
            ReachAcross((note["file"], note["line"]), note["into"], frozenset(note["lines"]))
            for note in self._named("reach across")
        ]

    @cached_property
    def set_orders(self) -> list[SetOrder]:
        of_text = set(decode_stack(self._named("set of text")))
        return [SetOrder(frame, frame in of_text) for frame in decode_stack(self._named("set order"))]

    @cached_property
    def string_hashes(self) -> Stack:
        """The lines that call the built-in `hash` on what may be a string."""
        return decode_stack(self._named("string hash"))

    @cached_property
    def numba_draws(self) -> Stack:
        """The lines that draw from Numba's generator, in files that do not seed it."""
        return decode_stack(self._named("numba draw"))

    @cached_property
    def thread_draws(self) -> list[ThreadDraw]:
        return [_thread_draw(note) for note in self._named("thread draw")]

    @property
    def thread(self) -> ThreadStart | None:
        """None for the first thread of a process."""
        starts = [ThreadStart(decode_stack(note["started at"]), note["after event"]) for note in self._named("thread")]
        return next(iter(starts), None)

    @property
    def disturbed_from(self) -> int | None:
        """The first event from which hooks were at times off, because another thread ran compiled code."""
        return min((note["event"] for note in self._named("disturbed")), default=None)

    @cached_property
    def listings(self) -> list[Listing]:
        return [
            Listing(decode_stack(note["stack"]), note["count"], note["order"], note["members"])
            for note in self._named("listing")
        ]

    @cached_property
    def finishing_orders(self) -> list[FinishingOrder]:
        return [FinishingOrder(note["call"], decode_stack(note["stack"])) for note in self._named("finishing order")]

    @cached_property
    def mode_switches(self) -> list[ModeSwitch]:
        return [
            ModeSwitch(note["event"], note["step"], note["mode"], note["model"], decode_stack(note["stack"]))
            for note in self._named("mode switch")
        ]

    @cached_property
    def restorations(self) -> list[Restoration]:
        return [
            Restoration(Act(note["act"]), note["step"], decode_stack(note["stack"]), tuple(note["rates"]))
            for note in self._named("restoring")
            if note["act"] in list(Act)
        ]

    def counts(self, step: int) -> dict[str, Count]:
        """By name, as a step begins. They are noted only after a step that saves or loads a checkpoint."""
        listed = [count for note in self._named("counts") if note["step"] == step for count in note["counts"]]
        return {name: Count(name, value, file, range(first, last + 1)) for name, value, file, first, last in listed}

    def turned_on(self, fact: str) -> tuple[Stack, Frame | None]:
        """The last new line that turned a setting on, and the library's line beneath it."""
        notes = [note for note in self._named("turned on") if note["fact"] == fact]
        return (decode_stack(notes[-1]["stack"]), decode_frame(notes[-1]["library"])) if notes else ((), None)

    def files_left_by(self, other: "Notes") -> list[LeftoverFile]:
        """The files that this run read, and that were last written while the other was running."""
        times = {key: value for note in other._named("times") for key, value in note.items()}
        began, ended = times.get("started", math.inf), times.get("ended", math.inf)
        notes = [note for note in self._named("file read") if began <= note["written"] <= ended]
        notes += self._named("leftover file")  # as format 1 has them, already chosen
        return [
            LeftoverFile(note["path"], decode_stack(note["stack"]), note.get("by library", False)) for note in notes
        ]

    @cached_property
    def entropy_uses(self) -> list[EntropyUse]:
        uses = (EntropyUse(note["call"], decode_stack(note["stack"]), note["often"]) for note in self._named("entropy"))
        return list({use.stack: use for use in uses}.values())

    @cached_property
    def clocks(self) -> Stack:
        """The lines that read the time or the process's id."""
        return decode_stack(self._named("clock"))

    def fetch_of(self, digests: Collection[int]) -> Fetch | None:
        """How the batch whose tensors have these digests was made."""
        for note in self._named("samples"):
            if note["batch"] and all(digest in digests for digest in note["batch"]):
                return _fetch(note)
        return None

    @cached_property
    def missing_results(self) -> list[MissingResult]:
        notes = self._named("missing result")
        return [MissingResult(Missing(note["reason"]), decode_stack(note["stack"])) for note in notes]

    @cached_property
    def saves(self) -> list[SavedFile]:
        return [SavedFile(note["event"], note["file"]) for note in self._named("save")]

    @cached_property
    def blind_spots(self) -> list[str]:
        return list(dict.fromkeys(self._named("blind spot")))

    @property
    def unreadable_tensors(self) -> int:
        """How often a tensor could not be read."""
        return max((note["tensors"] for note in self._named("unseen")), default=0)

    @property
    def other_processes(self) -> list[str]:
        """The captures of the run's further training processes."""
        lists = [note["other processes"] for note in self._named("end") if "other processes" in note]
        return lists[-1] if lists else []

    def first_states(self, generator: str) -> set[int]:
        """The state of a generator when a stream first named it."""
        return {note["state"] for note in self._named("first state") if note["name"] == generator}

    @cached_property
    def estimators(self) -> dict[int, list[Estimator]]:
        """Those that take part in a call, by the number in its settings. The one that is called comes first."""
        return {
            note["number"]: [_estimator(*each) for each in note["estimators"]] for note in self._named("estimators")
        }

    def inner_op(self, op: str) -> Stack:
        """Where the user wrote an op that an adapter found inside a graph."""
        for note in self._named("inner op"):
            if note["op"] == op:
                return decode_stack(note["stack"])
        return ()


def _worker_draw(note: dict[str, Any]) -> WorkerDraw:
    return WorkerDraw(
        worker=note["worker"],
        generator=note["generator"],
        method=note["method"],
        state=note["state"],
        stack=decode_stack(note["stack"]),
        seeding=Seeding(note["seed"]["how"]),
        seeded_at=decode_stack(note["seed"]["stack"]),
        seeded_in=decode_frame(note["seed"].get("library")),
    )


def _thread_draw(note: dict[str, Any]) -> ThreadDraw:
    return ThreadDraw(
        generator=note["generator"],
        stream=note["stream"],
        thread=note["thread"],
        stack=decode_stack(note["stack"]),
        also_in_recorded_thread=note["shared"],
        seeding=Seeding(note["seed"]["how"]),
        seeded_at=decode_stack(note["seed"]["stack"]),
        seeded_in=decode_frame(note["seed"].get("library")),
    )


def _fetch(note: dict[str, Any]) -> Fetch:
    collator, collator_at = note["collator"]
    stages = [
        Stage(each["sample"], each["name"], decode_stack(each["stack"]), each["digest"]) for each in note["stages"]
    ]
    samples = [(numbers, text) for numbers, text in note["samples"]]
    return Fetch(frozenset(note["batch"]), note["indices"], samples, collator, decode_stack(collator_at), stages)


def _estimator(path: str, name: str, made_at: list[Any], seed: str, in_workers: bool) -> Estimator:
    return Estimator(path, name, decode_stack(made_at), OwnSeed(seed), in_workers)


def _reach(note: dict[str, Any]) -> Reach:
    lines, weakly = frozenset(note["lines"]), frozenset(note["weakly"])
    in_arguments = frozenset(note.get("in_arguments", ()))
    return Reach(lines, weakly, in_arguments, note["leaves_file"], note["exported"], note["returned"])
