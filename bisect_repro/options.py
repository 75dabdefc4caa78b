"""What to record. Shared by the launcher and the recorded process, so it uses the standard library alone."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from bisect_repro.errors import UsageError

LEVELS = ("steps", "layers", "ops")  # from coarse to fine
DEFAULT_BUDGET = 128 * 2**20
GRAFT_BUDGET = 4 * 2**30
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}

StepRanges = tuple[tuple[int, int | None], ...]


class Grain(NamedTuple):
    """How closely statements are recorded."""

    scale: int = 1  # multiplies how much of a large value is read
    functions: tuple[str, ...] = ()  # in these, it also multiplies how many visits of each statement are recorded
    steps: tuple[int, ...] = ()  # as each of these begins, every statement gets more visits


class GraftStep(NamedTuple):
    """The step in which layers keep the values of their inputs too, from a budget of their own."""

    number: int
    budget: int
    depth: int | None = None  # how many parts the path of such a layer has at most

    def covers(self, step: int, layer: str | None) -> bool:
        return step == self.number and (self.depth is None or depth_of(layer) <= self.depth)


def depth_of(layer: str | None) -> int:
    return layer.count(".") + 1 if layer else 0


@dataclass(frozen=True, kw_only=True)
class Options:
    level: str = "ops"
    steps: StepRanges = ()
    layers: tuple[str, ...] = ()
    budget: int = DEFAULT_BUDGET
    kernels: bool = False
    inside: bool = False  # look inside compiled calls, which is slow
    digest: str = "auto"  # where tensors are digested
    lines: Grain | None = None  # record the user's statements too
    graft_step: GraftStep | None = None

    def __post_init__(self) -> None:
        if self.level not in LEVELS:
            raise UsageError(f"Unknown level {self.level!r}. Choose ops, layers or steps.")
        if self.digest not in ("auto", "host", "device"):
            raise UsageError(f"Unknown digest {self.digest!r}. Choose auto, host or device.")
        if self.kernels and self.level != "ops":
            raise UsageError("Kernel names are recorded per op, so they need the ops level.")

    def wants_step(self, step: int) -> bool:
        return not self.steps or any(start <= step and (stop is None or step < stop) for start, stop in self.steps)

    def wants_layer(self, path: str) -> bool:
        """A pattern selects the layers it matches and everything inside them."""
        return not self.layers or any(
            fnmatchcase(path, pattern) or fnmatchcase(path, pattern + ".*") for pattern in self.layers
        )


def parse_steps(steps: str | int | range | None) -> StepRanges:
    """Read `3`, `10:20`, `:5`, `100:` or a comma-separated list of them. A range leaves out its end."""
    if steps is None:
        return ()
    if isinstance(steps, range):
        steps = f"{steps.start}:{steps.stop}" if steps.step == 1 else ",".join(map(str, steps))
    return tuple(_parse_range(part.strip()) for part in str(steps).split(","))


def _parse_range(text: str) -> tuple[int, int | None]:
    if re.fullmatch(r"[0-9]+", text):
        return int(text), int(text) + 1
    match = re.fullmatch(r"([0-9]*):([0-9]*)", text)
    if not match:
        raise UsageError(f"Cannot read {text!r} as steps. Write a step (3), a range (10:20) or a list (0,10:20).")
    start, stop = int(match[1] or 0), int(match[2]) if match[2] else None
    if stop is not None and stop <= start:
        raise UsageError(f"The range {text!r} holds no step. A range leaves out its end, so 3:4 is step 3.")
    return start, stop


def parse_size(size: str | int) -> int:
    """Read a number of bytes such as `0`, `500kB` or `1.5GB`."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])i?)?b?", str(size).strip().lower())
    if not match:
        raise UsageError(f"Cannot read {size!r} as a size. Write bytes (0) or use a unit (128MB, 2GB).")
    return int(float(match[1]) * _UNITS[match[2] or ""])
