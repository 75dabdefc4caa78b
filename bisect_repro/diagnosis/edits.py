"""Changes to the user's source, as data. Each names the line where the change belongs."""

from dataclasses import dataclass

from bisect_repro.plan import Line


@dataclass(frozen=True)
class AddCode:
    """Add statements after a file's imports, and in any case before `line` runs."""

    line: Line
    code: str  # with its imports
    is_setting: bool = False  # then the script's own statements that make this setting are changed too
    takes_own_seed: bool = False  # a seeding goes beside the script's own, and takes the same seed


@dataclass(frozen=True)
class MoveSeed:
    """Move a seeding above the first draw."""

    line: Line
    draw: tuple[Line, ...]  # its stack


@dataclass(frozen=True)
class FixSeed:
    """Give a fixed seed to the call that makes or seeds a generator."""

    line: Line


@dataclass(frozen=True)
class PassArgument:
    """Pass a keyword argument to the calls of one name in a statement."""

    line: Line
    call: str
    keyword: str
    code: str  # empty for the script's own seed


@dataclass(frozen=True)
class CallEval:
    """Put the model that a line calls in eval mode first."""

    line: Line


@dataclass(frozen=True)
class PinResult:
    """Have a statement give in every run what it gave in the first. It is only ever an experiment."""

    line: Line
    changes: tuple[str, ...]  # the objects that it changes in place
    in_arguments: bool  # the difference is in what it passes to a function


@dataclass(frozen=True)
class SeedEnvironment:
    """Seed each gymnasium environment once, just after it is made."""

    line: Line


@dataclass(frozen=True)
class OwnGenerator:
    """Have the draws at a line take a seeded generator of their own, in place of a global one."""

    line: Line
    whole_function: bool = False


@dataclass(frozen=True)
class Isolate:
    """Put a statement inside a block that restores the generator afterwards."""

    line: Line
    block: str  # the expression after `with`, below its imports


@dataclass(frozen=True)
class RunBefore:
    """Add a statement just before another."""

    line: Line
    code: str  # with its imports


@dataclass(frozen=True)
class SortListing:
    line: Line


@dataclass(frozen=True)
class SortSet:
    line: Line


@dataclass(frozen=True)
class StableHash:
    """Replace the built-in `hash`."""

    line: Line


@dataclass(frozen=True)
class KeepOrder:
    """Take a pool's results in the order of its tasks."""

    line: Line


@dataclass(frozen=True)
class AllocateZeros:
    line: Line


Edit = (
    AddCode
    | MoveSeed
    | FixSeed
    | PassArgument
    | CallEval
    | PinResult
    | SeedEnvironment
    | OwnGenerator
    | Isolate
    | RunBefore
    | SortListing
    | SortSet
    | StableHash
    | KeepOrder
    | AllocateZeros
)
