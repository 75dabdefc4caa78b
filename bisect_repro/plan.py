"""What the launcher asks of the processes it starts. It travels as a file in a spool folder that they all share."""

import json
import os
import platform
import re
import zlib
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

from bisect_repro.options import GraftStep, Grain, Options

SPOOL_VARIABLE = "BISECT_REPRO_SPOOL"
VIEW_VARIABLE = "BISECT_REPRO_VIEW"  # the store, in a run that is to have a private view of the files
WORKER_SUFFIX = ".worker"  # marks the part of a worker that has run a model, and claims no output until it trains
SEED_REQUEST = "stream generator "  # with a name, the module of a snippet that a stream's writer applies itself

PIN = "__bisect_repro_pin__"  # the built-in name through which an edited copy of the source pins a result
PIN_STATE = "__bisect_repro_state__"  # and the one through which it takes the first run's state

STARTED = "started"  # a file in the spool, which the first Python process makes
STOP_REQUEST = "stop"  # a file in the spool, which asks for the run to end at its next step
STOPPED = "stopped"  # and one that says that it has
_KINDS = ("process", "thread")

Line = tuple[str, int]  # a file as frames name it, and a line in it


class Source(StrEnum):
    """What the system gives each run anew, and an experiment can hold still."""

    ENTROPY = "entropy"
    ADDRESSES = "addresses"
    CLOCK = "clock"
    NAMES = "names"  # those that `tempfile` makes up
    PROCESSORS = "processors"  # how many there are, and so which thread comes first
    UNFILLED = "unfilled"  # what newly allocated memory holds


class Clock(NamedTuple):
    """A clock that advances only when it is read."""

    start: float
    tick: float = 35 / 256  # seconds. A binary fraction, so that no duration depends on the start


class Snippet(NamedTuple):
    """Code to run as though it stood at the top of the script."""

    module: str  # it runs once this is imported
    code: str
    repeat: bool = False  # also at each step, to override the script's own setting


class StatePins(NamedTuple):
    """A whole run keeps its state at a step, and the run that resumes there takes it."""

    folder: str
    step: int
    is_resumed: bool
    paths: tuple[str, ...] | None  # of the pieces to take. None for all that differ
    with_settings: bool  # the numbers in objects that training does not change are taken too
    at_each_load: bool  # as opposed to where an edited copy of the source asks


class UndoneCall(NamedTuple):
    """The model calls from this line leave an attribute as it was or, if none is named, all but the weights."""

    line: Line
    attribute: str | None


class Point(NamedTuple):
    """One tensor at the edge of a layer, by a name that holds in every run of a program."""

    model: str | None
    layer: str | None
    call: int  # how many of that layer's calls have ended before, since the run began
    part: str  # an input, an output, or the gradient of an output
    name: str


class Graft(NamedTuple):
    """Another run's values, to be put in place of one tensor."""

    point: Point
    file: str
    is_apart: bool  # the tensor is also an earlier point's, and needs values of its own


INPUT, OUTPUT, GRADIENT = "input", "output", "gradient"


def grafts_path(folder: Path, rank: int) -> Path:
    return folder / f"grafts-{rank}.json"


def grafts_made_path(folder: Path, rank: int) -> Path:
    """The file in which a run lists the points that it has replaced, one to a line."""
    return folder / f"made-{rank}.jsonl"


class OpToSave(NamedTuple):
    step: int
    op: str
    occurrence: int  # among the ops of that name in the step
    folder: str
    rank: int = 0


class Claim(NamedTuple):
    """The name that one recording has taken."""

    first: str  # the output of its rank
    number: int
    order: tuple[int, ...]  # the id of its process, and then its thread's place in the order of starts

    @property
    def path(self) -> Path:
        return further_name(Path(self.first), "thread" if len(self.order) > 1 else "process", self.number)

    def save(self, file: Path, mode: str) -> None:
        with open(file, mode) as contents:
            json.dump(self, contents)

    @classmethod
    def load(cls, file: Path) -> Self | None:
        """None if its process was killed before it had written the claim."""
        text = file.read_text()
        return cls(*_tuples(json.loads(text))) if text else None


@dataclass(frozen=True, kw_only=True)
class Plan:
    output: str
    options: Options
    replace: bool = False  # the earlier captures at the output
    revision: str | None = None  # the git commit that the command starts from
    stop_after: int | None = None  # end the script once this many steps are done
    stop_at_updates: bool = False  # and not after that many model calls, before there is an optimizer
    may_be_stopped: bool = False  # by a request in the spool
    edited: tuple[tuple[str, str], ...] = ()  # source files, each with the file to run in its place
    snippets: tuple[Snippet, ...] = ()
    seed_at: tuple[Line, ...] = ()  # generators made or seeded on these lines get fixed seeds
    zero_at: tuple[Line, ...] = ()  # memory allocated on these lines is filled with zeros
    save_op: OpToSave | None = None
    low_at: tuple[Line, ...] = ()  # single numbers that are drawn on these lines come out low
    high_at: tuple[Line, ...] = ()
    state_pins: StatePins | None = None
    undone_calls: tuple[UndoneCall, ...] = ()
    steady_names: bool = False  # from `tempfile`
    steady_clock: Clock | None = None
    pinned_results: str | None = None  # the folder with what the pinned statements gave in the first run
    grafts: str | None = None  # the folder that lists them
    most_bits: int | None = None  # the model computes with a bit less than each type has, and with at most these

    def save(self, spool: Path) -> None:
        (spool / "plan.json").write_text(json.dumps(asdict(self)))

    def claim_output(
        self, spool: Path, part: Path, rank: int = 0, thread: tuple[int, ...] = (), process: int | None = None
    ) -> Path:
        """Move a capture to its rank's output or, if another has taken that, beside it. Returns its new path.

        `thread` is its thread's place in the order of starts, and empty for the first thread of a process.
        """
        first = _sibling(Path(self.output), f"rank{rank}") if rank else Path(self.output)
        number = 0
        while True:
            number += 1
            if any(os.path.lexists(further_name(first, kind, number)) for kind in _KINDS):
                continue
            claim = Claim(str(first), number, (process or os.getpid(), *thread))
            try:
                claim.save(spool / f"claim-{rank}-{number}", "x")
            except FileExistsError:
                continue
            os.replace(part, claim.path)
            return claim.path

    @classmethod
    def load(cls, spool: Path) -> Self:
        fields = {name: _tuples(value) for name, value in json.loads((spool / "plan.json").read_text()).items()}
        options = {name: _tuples(value) for name, value in fields["options"].items()}
        options["lines"] = options["lines"] and Grain._make(options["lines"])
        options["graft_step"] = options["graft_step"] and GraftStep._make(options["graft_step"])
        fields["options"] = Options(**options)
        fields["snippets"] = tuple(map(Snippet._make, fields["snippets"]))
        fields["steady_clock"] = fields["steady_clock"] and Clock._make(fields["steady_clock"])
        fields["save_op"] = fields["save_op"] and OpToSave._make(fields["save_op"])
        fields["state_pins"] = fields["state_pins"] and StatePins._make(fields["state_pins"])
        fields["undone_calls"] = tuple(map(UndoneCall._make, fields["undone_calls"]))
        return cls(**fields)


def process_name(process: int | None = None) -> str:
    """A name for one of this machine's processes, by default the caller. Nodes that share a disk reuse ids."""
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}-{os.getpid() if process is None else process}"


def worker_log_path(spool: Path, parent: int) -> Path:
    """The file in which the loader workers of a process leave their notes."""
    return spool / f"workers-{process_name(parent)}.jsonl"


def marks_path(spool: Path) -> Path:
    """The file in which this process marks what it prints and writes."""
    return spool / f"marks-{process_name()}.jsonl"


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def for_rank(output: Path, rank: int) -> Path:
    """Where a rank writes, unless the script has itself put the rank in the path."""
    return (
        output
        if not rank or re.search(rf"rank[_-]?0*{rank}(?![0-9])", str(output))
        else _sibling(output, f"rank{rank}")
    )


def further_name(first: Path, kind: str, number: int) -> Path:
    """The name of a rank's capture number 1, 2 and so on: a.h5, and then a.process2.h5 or a.thread2.h5."""
    return first if number == 1 else _sibling(first, f"{kind}{number}")


def _sibling(output: Path, label: str) -> Path:
    """Where a further training process of the same command writes: a.h5 has a.rank1.h5 beside it."""
    return output.with_name(f"{output.stem}.{label}{output.suffix}")
