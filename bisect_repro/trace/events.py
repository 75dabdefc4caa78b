"""The event model that every adapter writes and every analysis reads.

An event is a `Site` (everything that repeats from step to step) plus one digest and one source for each of its slots.
"""

import struct
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from bisect_repro.trace.arrays import Array

NO_EVENT = -1
LOGGED_LOSS = "result.loss"  # the slot of a loss that a compiled call reports. Keras's is a running mean

Setting = str | int | float | bool | None
Settings = tuple[tuple[str, Setting], ...]


class Kind(StrEnum):
    OP = "op"  # one framework op
    CALL = "call"  # a compiled call, seen from outside
    ENTRY = "entry"  # values that no recorded op wrote
    SEED = "seed"
    DRAW = "draw"  # a draw that is not an op: NumPy's, Python's, or any at a coarse level
    BATCH = "batch"  # what a data loader returned
    INPUT = "input"  # the arguments of an outermost model call
    LAYER = "layer"
    LOSS = "loss"
    GRADIENT = "gradient"  # the gradient of a layer's output
    STATE = "state"
    RECORD = "record"
    END = "end"  # of a program that did no framework's work
    OUTPUT = "output"  # printed text or a written file. These are stored apart, and become events only in a finding


class Phase(StrEnum):
    SETUP = "setup"
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    FIT = "fit"  # of an estimator, whose passes and updates are not seen apart
    USE = "use"  # of a fitted estimator, or of a metric


class Role(StrEnum):
    INPUT = "in"
    OUTPUT = "out"
    SCALAR = "scalar"
    GENERATOR = "generator"  # a generator's state before the event


class Note(StrEnum):
    """Why a slot's digest is not the plain digest of its values."""

    NONE = ""
    UNSEEN = "unseen"  # could not be read
    UNWRITTEN = "unwritten"  # holds memory that nothing has filled
    IGNORED = "ignored"  # about to be overwritten, used for its shape alone, or scratch space
    PERMUTED = "permuted"  # its axes are stored in another order, and it is digested as stored to avoid a copy


class Holds(StrEnum):
    """What a slot of a state event is."""

    NOTHING = ""
    PARAMETER = "parameter"
    BUFFER = "buffer"
    ATTRIBUTE = "attribute"
    GRADIENT = "gradient"
    OPTIMIZER = "optimizer state"
    HYPERPARAMETER = "hyperparameter"
    SCALER = "loss scale"
    KEY = "random key"  # a generator's state that is passed around as a value, or a number that one is made from
    FITTED = "fitted attribute"  # of an estimator
    SAVED = "saved tensor"
    COPY = "copy of a weight"  # or anything made from one, such as an average


class Look(StrEnum):
    """The `op` of a state event: the moment at which state was looked at."""

    MODEL = "model state"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer state"
    SCALER = "loss scale"
    UPDATE = "update"
    FITTED = "fitted state"
    FINAL = "final state"
    COPY = "final state of a copy"  # of a model, which itself never ran
    GLOBALS = "final copies of weights"  # in the script's global variables
    EXPORTED = "weights read out"  # into NumPy or Python
    SAVED = "saved tensors"


RESULT_LOOKS = (Look.FINAL, Look.COPY, Look.GLOBALS, Look.EXPORTED, Look.SAVED)


class Missing(StrEnum):
    """Why a result could not be compared. A capture notes the first four; the others show only in a comparison."""

    THREAD = "thread"
    WORKER = "worker"
    FREED = "freed"
    MODEL = "model"
    PROCESS = "process"
    POOL = "pool"
    STEPS = "steps"
    ONE_RUN = "one run"
    SAVE = "save"
    SIZE = "size"
    ROWS = "rows"
    LAYOUT = "layout"
    TOKENS = "tokens"
    TIE = "tie"
    NOISE = "rounding"
    PICKS = "picks"
    UNCLEAR = "time or result"
    UNREAD = "unread"


class Entry(StrEnum):
    """The `op` of an entry event."""

    NEW = "from outside"
    CHANGED = "changed in place"


class Seeding(StrEnum):
    """The `op` of a seed event."""

    SEEDED = "seeded"
    ENTROPY = "created from entropy"
    RESTORED = "restored"
    NEVER = "never seeded"
    UNKNOWN = "seeded before the capture"


class Tag(StrEnum):
    """What an adapter knows about an op."""

    VIEW = "view"
    COPY = "copy"  # same values, perhaps in another layout, dtype or device
    EXACT = "exact"  # moves or selects values, so no rounding is possible
    ALLOCATION = "allocation"
    PARTIAL = "partial"  # writes only part of a larger block
    PADDED = "padded"  # may leave rows of its result unfilled
    CUSTOM = "custom kernel"  # writes through a pointer, with no op
    PRESUMED = "presumed"  # of a custom kernel: no op filled this fresh memory, so a kernel is taken to have
    RANDOM = "random"
    RACING = "racing"
    REDUCTION = "reduction"
    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    RNN = "rnn"
    ATTENTION = "attention"
    CUDNN = "cudnn"
    ONEDNN = "onednn"
    TRANSPOSED = "transposed"  # a convolution that runs on the kernels of a backward pass
    COLLECTIVE = "collective"
    SENDS = "sends"  # a collective between two ranks, on the rank that gives
    RECEIVES = "receives"
    RESULT = "result"  # what a collective left, digested when the program first read it
    REPLICATED = "replicated"  # a look at parameters that every rank should hold alike
    LEAVES = "leaves"  # its result goes on into plain Python or NumPy
    POLLED = "polled"  # a draw noticed afterwards, so its stack is where it was noticed
    BY_HAND = "by hand"  # described by the script, so it may have inputs that were not named
    DATA = "data"  # the script says that these values come from outside
    SNAPSHOT = "snapshot"  # draws known only by the state that they left, which is the operand
    SHADOW = "shadow"  # from inside a compiled call or a rerun of it; it locates a difference and never decides one
    COMPILED = "compiled"  # a shadow from the real run: a kernel, or a layer's tensor that a kernel wrote
    OPENED = "opened"  # a compiled call whose kernels are recorded just before it
    ON_WEIGHTS = "on weights"  # work on weights outside the model and the optimizer; every level records it
    EXPORTED = "exported"  # of a graph that a runtime executes. Its exporter may have merged layers under one name
    ESTIMATOR = "estimator"  # of a call in scikit-learn's interface; every level records it, with its sources


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


Stack = tuple[Frame, ...]


def is_frame(item: object) -> bool:
    """Whether part of a note is a frame: a file, a line, a function and the line's text."""
    return isinstance(item, list | tuple) and len(item) == 4 and list(map(type, item)) == [str, int, str, str]


class Slot(NamedTuple):
    role: Role
    name: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    device: str = ""
    note: Note = Note.NONE
    holds: Holds = Holds.NOTHING
    digest: str = ""  # the name of its digest, if that is not the capture's usual one


class Site(NamedTuple):
    kind: Kind
    op: str
    phase: Phase
    slots: tuple[Slot, ...] = ()
    stack: Stack = ()
    module: str | None = None
    model: str | None = None
    via: str = ""  # the library function that issued the op
    arguments: Settings = ()  # those that are not numbers
    settings: Settings = ()
    tags: frozenset[str] = frozenset()
    derived: bool = False  # computed from the model
    library: Frame | None = None  # the innermost line of a library beneath the user's, the frameworks aside

    def writes_in_place(self) -> bool:
        """Whether this is an op that puts its result into one of its arguments."""
        given = {slot.name for slot in self.slots if slot.role is Role.INPUT}
        return self.kind is Kind.OP and any(slot.role is Role.OUTPUT and slot.name in given for slot in self.slots)


@dataclass(frozen=True, slots=True)
class Operand:
    event: int
    position: int
    slot: Slot
    digest: int
    source: int
    axes: tuple[int, ...] = ()  # if given, the slot has the shape of the stored values with their axes in this order
    part: "Array | None" = field(default=None, compare=False)  # if given, it stands for these of the stored values
    is_estimate: bool = False  # its part is no values, but sums of them

    @property
    def number(self) -> int | float:
        """The value of a scalar slot."""
        value: int | float = struct.unpack("<d" if self.slot.dtype == "float" else "<q", _BITS.pack(self.digest))[0]
        return value


@dataclass(frozen=True, slots=True)
class Event:
    index: int
    step: int
    site: Site
    operands: tuple[Operand, ...]
    link: int  # a backward op's forward op, or the last event that touched memory found changed

    def of_role(self, role: Role) -> list[Operand]:
        return [operand for operand in self.operands if operand.slot.role == role]

    def setting(self, name: str) -> Setting:
        return dict(self.site.settings).get(name)


_BITS = struct.Struct("<Q")
_FLOAT = struct.Struct("<d")


def scalar_digest(value: int | float) -> int:
    """A scalar's digest is its own 64 bits, so a report can show the value."""
    if isinstance(value, float):
        bits: int = _BITS.unpack(_FLOAT.pack(value))[0]
        return bits
    return value & 0xFFFF_FFFF_FFFF_FFFF


def scalar_slot(name: str, value: int | float, holds: Holds = Holds.NOTHING) -> Slot:
    return Slot(Role.SCALAR, name, "float" if isinstance(value, float) else "int", holds=holds)


@lru_cache(maxsize=2**14)
def bare_path(path: str | None) -> str | None:
    """A module path without the segments that wrappers add, which say nothing about the model."""
    if not path:
        return path
    return ".".join(part for part in path.split(".") if part not in _WRAPPER_SEGMENTS)


_WRAPPER_SEGMENTS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
)
