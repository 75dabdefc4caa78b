"""How far rounding alone moves each tensor of a run, as the same run with fewer bits has shown."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import Kind, Operand, bare_path
from bisect_repro.trace.reader import Reader

# For each tensor, each step from which it moves further than before, with its relative error.
Figures = Mapping[str, Sequence[tuple[int, float]]]

_FEW_VALUES = 32
_STEPS_AHEAD = 2
MARGIN = 2  # times the noise is no rounding. One bit less already makes more noise than the type itself does


@dataclass(frozen=True)
class Noise:
    figures: Figures
    side: str  # the run that they are of
    least_share: float = 1.0  # of the fixed limit, below which no tensor's limit goes

    def limit(self, runs: Runs, pair: Pair, operands: Operands) -> float | None:
        """None for a tensor whose noise was not measured."""
        own, event = (operands.a, pair.a) if self.side == "A" else (operands.b, pair.b)
        noise = noise_at(self.figures, name_in(runs.side(self.side), own), event.step)
        return None if noise is None else MARGIN * noise


def has_few_values(tensor: Operand) -> bool:
    """One sample of the noise in so few may be small by chance."""
    return math.prod(tensor.slot.shape) < _FEW_VALUES


def noise_at(figures: Figures, name: str, step: int) -> float | None:
    """The next steps count too. A ReLU or a router that tips is a rare event, and the two runs have theirs apart."""
    return max((noise for since, noise in figures.get(name, ()) if since <= step + _STEPS_AHEAD), default=None)


def name_in(run: Reader, tensor: Operand) -> str:
    """A name that a tensor has in each step of its own run, whatever a comparison calls it."""
    site = run.event(tensor.event).site
    slot = site.slots[tensor.position]
    holder = bare_path(site.module) if site.kind in (Kind.LAYER, Kind.GRADIENT) else site.op
    return f"{site.kind}|{holder}|{slot.role}|{bare_path(slot.name)}"
