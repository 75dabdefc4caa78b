"""What our hooks in another language send. Both ends ship together, so this is no stored format.

A process appends to one file, NAME.feed, in the folder that BISECT_REPRO_FEEDS names. Each message is a line of JSON.
The hooks report facts, and leave it to Python to tie them together. They read these variables:

    BISECT_REPRO_LEVEL    ops, layers or steps
    BISECT_REPRO_STEPS    the updates to record, as in "0:1 20:". Empty for all. To send others too only costs time
    BISECT_REPRO_SEED     the names of generators to seed at the start, one to a line
    BISECT_REPRO_SEED_AT  each "file:line" at which a generator that has no seed is to get a fixed one
    BISECT_REPRO_UNDO_AT  each "file:line" whose model calls are to leave the model's state as it was

After each step they look at two files. The size of NAME.read is how much has been read, and they wait while that is
more than 32 MiB behind. If NAME.stop is there, they end the process at once.
"""

from typing import Literal

from msgspec import Struct

from bisect_repro.trace.events import Holds, Kind, Phase, Seeding, Setting


class Place(Struct, array_like=True):
    """Where a tensor lies: in which allocation, and from which byte to which."""

    block: str
    start: int
    end: int


class Tensor(Struct):
    """One with no digest could not be read."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: int | None = None  # 64 bits, perhaps signed. An op's follows the order in memory, and others' row-major
    sent: bool = False  # its bytes are those of the thread's oldest `Bytes` that no tensor has taken
    holds: Holds = Holds.NOTHING
    strides: tuple[int, ...] = ()
    place: Place | None = None


class _Message(Struct, tag=str.lower, kw_only=True, forbid_unknown_fields=True):
    thread: int = 0  # numbered in the order of their starts


class Start(_Message):
    """The first message. Its thread is the one that runs the program."""

    hooks: Literal["dl4j", "julia"]
    process: int
    command: list[str]
    folder: str
    sources: str  # the folder below which to look for a file that a frame names only by the end of its path
    digest: str  # the name of the hooks' method


class Began(_Message):
    """A thread, or a task of a pool, sends events from now on. The first to do so need not say it."""

    stack: int | None = None  # that started it
    is_task: bool = False


class Finished(_Message):
    """The thread or the task has ended."""


class Frames(_Message):
    """The user's frames, innermost first, each with file, line and function. Later messages give only its number."""

    number: int
    frames: list[tuple[str, int, str]]


class Facts(_Message):
    """Versions and settings of the process, as far as they are new."""

    values: dict[str, Setting]


class Bytes(_Message):
    """This many bytes follow the line: a tensor's values, little-endian and in row-major order."""

    size: int


class Scope(_Message):
    """The part of the program that the thread is in from now on. Outside every model, all are left out."""

    phase: Phase | None = None
    model: str | None = None
    module: str | None = None  # "" for the whole model
    mode: str | None = None


class Event(_Message):
    kind: Kind
    op: str  # of a layer its class, and of a state event a `Look`
    stack: int
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    arguments: dict[str, Setting] = {}
    family: str = ""  # the framework's own name for this sort of op


class Allocated(_Message):
    """A block of memory that nothing has filled."""

    block: str


class Seeded(_Message):
    """How a generator got its state. It comes before the generator's first draw, and again at each seeding."""

    generator: int
    name: str
    how: Seeding
    stack: int | None = None
    value: int | None = None
    via: str = ""  # what did the seeding, as the advice names it


class Drew(_Message):
    generator: int
    method: str
    state: int  # before the draw
    stack: int
    via: str = ""  # the library's function that the user's line called, unless that is the draw itself
    moved_to: int | None = None  # for draws that were noticed only afterwards
    in_op: bool = False  # the thread's next op makes it
    recorded: bool = True  # False in a thread that sends no events


class Step(_Message):
    """A model call has ended, an update is about to be made, or one has ended."""

    at: Literal["call", "optimizer", "update"]


class Unseen(_Message):
    """Something that a report should say was not observed."""

    text: str


class Withdrawn(_Message):
    """The program records itself through a client, so all that the hooks have sent is void."""


class End(_Message):
    error: str = ""


_OfAThread = Began | Finished | Bytes | Scope | Event | Allocated | Seeded | Drew | Step | Unseen
Message = Start | Frames | Facts | Withdrawn | End | _OfAThread
