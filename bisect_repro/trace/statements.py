"""The user's statements that ran, with digests of their variables, as a capture made with `--lines` holds them."""

from typing import Self

import msgspec
from msgspec import Struct

from bisect_repro.trace.events import Frame
from bisect_repro.trace.knobs import CHANCE, KNOBS, Turns

# Outputs that are no variables.
RESULT = "<result>"  # what a statement returns or yields
WRITTEN = "<written>"  # with a number, a file that a statement has written
A_FILE = ", a file"  # ends the kind of a path that stands for what its file holds
BRANCH = "<branch>"  # the way that a condition or a loop goes
_BUSY = 500_000  # nanoseconds


class Value(Struct, frozen=True, array_like=True):
    """What is kept of one variable at one moment."""

    digest: int
    kind: str  # its class, with its shape or length
    unordered: int = 0  # a digest that no order of items or rows changes
    without_floats: int = 0  # a digest of all but its floating-point numbers
    sketch: float = 0.0  # a sum of those, each with a fixed weight
    norm: float = 0.0
    identity: int = 0  # tells objects apart within one process
    holder: int = 0  # the same for `model`, if this is `model.weights`
    is_cut: bool = False  # it was too large to be read whole
    is_opaque: bool = False  # some of it cannot be read, as a connection cannot

    @property
    def is_a_file(self) -> bool:
        """Whether it is a path that stands for what the file holds."""
        return self.kind.endswith(A_FILE)

    @property
    def is_a_handle(self) -> bool:
        """Whether none of it can be read."""
        return self.is_opaque and not (self.without_floats or self.norm)


class Callee(Struct, frozen=True, omit_defaults=True):
    """A library's function or class that a statement calls."""

    name: str  # as the call spells it, without what stands before the last dot
    package: str
    knobs: dict[str, str] = {}  # its parameters that are in `KNOBS`, each with its value if that is plain, or else "?"
    seeders: tuple[str, ...] = ()  # the full names of the functions with which its package or class takes a seed
    draws_at: tuple[Frame, ...] = ()  # if it is the user's own function, compiled by the library: its lines that draw

    def draws_unseeded(self) -> bool:
        """As far as its name and its arguments tell."""
        seeds = [value for name, value in self.knobs.items() if name in KNOBS and KNOBS[name].turns is Turns.SEED]
        return CHANCE.search(self.name) is not None and set(seeds) <= {"None"}


class Statement(Struct, frozen=True, omit_defaults=True):
    frame: Frame
    last_line: int
    is_loop: bool = False  # a whole loop. Its head is a statement too
    has_calls: bool = False
    has_constants: bool = False  # it spells out a query or a number
    names_chance: bool = False  # a string in it speaks of sampling or of random numbers
    is_incidental: bool = (
        False  # it reads the clock, names the run or takes fresh space, and so differs in any two runs
    )
    callees: tuple[Callee, ...] = ()
    file_digest: int = 0  # of the whole text of its file


class Visit(Struct, array_like=True):
    """One execution of a statement."""

    number: int  # rises as visits begin
    statement: int
    parent: int | None  # the visit of the loop around it, or of the statement that called its function
    activation: int  # tells one call of its function from the others
    call: str  # if it has no parent: names that call in every run
    is_concurrent: bool  # in a thread or a worker
    began: int  # on the machine's monotonic clock
    inputs: dict[str, Value]
    outputs: dict[str, Value] = {}  # what it assigned or changed
    ended: int = 0
    passed_over: list[str] = []  # the functions of which some statements ran within it, and were not recorded
    others_time: int = 0  # the nanoseconds that other threads took meanwhile
    is_in_focus: bool = False  # it ran in or after the steps at which an experiment expects the difference
    events_before: int = 0  # how many the capture had as it began. 0 in a thread or a worker

    @property
    def others_ran(self) -> bool:
        return self.others_time > _BUSY

    @property
    def is_partial(self) -> bool:
        return bool(self.passed_over)


class Batch(Struct):
    """Visits of one process, with the statements that its earlier batches lack."""

    process: int
    rank: int
    statements: dict[int, Statement]  # by a digest of their text, which outlasts a move
    visits: list[Visit]


class StatementLog(Struct):
    batches: list[Batch]

    def statements(self) -> dict[int, Statement]:
        return {key: statement for batch in self.batches for key, statement in batch.statements.items()}

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: memoryview) -> Self:
        """Raises ValueError if the bytes are malformed."""
        try:
            log = msgspec.msgpack.decode(data, type=cls)
        except msgspec.MsgspecError as error:
            raise ValueError("its statements are malformed") from error
        known = log.statements()
        for visit in (visit for batch in log.batches for visit in batch.visits):
            if visit.statement not in known or (visit.parent is not None and visit.parent >= visit.number):
                raise ValueError("its statements are malformed")
        return log
