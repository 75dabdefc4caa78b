"""What a baseline holds, once it is in memory."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bisect_repro.comparison.noise import Figures
from bisect_repro.options import Options
from bisect_repro.trace.events import Site
from bisect_repro.trace.notes import RoundingNote, VaryingOutput
from bisect_repro.trace.secrets.scrubber import SCRUBBING

Notes = dict[str, list[Any]]  # by name, as JSON
_EVERY_STEP = (0, None)


class Events(NamedTuple):
    """Every event of one recording, as columns."""

    sites: list[int]  # for each event
    links: list[int]
    digests: list[int]  # for each operand of each event
    sources: list[int]
    summaries: dict[int, NDArray[np.float64]]  # by the number of the operand, in order


@dataclass(frozen=True)
class Part:
    """The recording of one rank, process or thread."""

    label: str  # what its capture has after the first one's name, such as ".rank1" or ".thread2"
    sites: list[Site]
    notes: Notes
    step_ends: list[tuple[int, int]]  # each step, with the number of events up to its end
    counts_updates: bool
    events: Events

    def note(self, name: str) -> dict[str, Any]:
        """A note of which a baseline keeps one, merged from all."""
        return dict(*self.notes.get(name, []))


@dataclass(frozen=True)
class Baseline:
    parts: list[Part]
    line_digests: dict[str, list[int]]  # for each of the user's files, one for each line
    line_values: dict[str, dict[int, list[str]]] = field(default_factory=dict)  # the numbers in each, by its line

    @property
    def command(self) -> list[str]:
        return list(self.parts[0].note("run").get("command", []))

    def lines_shown(self, file: str) -> dict[int, str]:
        """The text of those lines of a file that ran recorded work."""
        frames = (frame for part in self.parts for site in part.sites for frame in site.stack)
        return {frame.line: frame.source for frame in frames if frame.file == file and frame.source}

    @property
    def is_scrubbed_as_today(self) -> bool:
        return self.parts[0].note("run").get("scrubbed") == SCRUBBING

    @property
    def varying(self) -> list[str]:
        """The spots in its output that an experiment showed to hold times."""
        return [spot for spots in self.parts[0].notes.get(VaryingOutput.stored_name, []) for spot in spots]

    @property
    def rounding(self) -> Figures:
        """How far rounding alone moves each tensor, if that was measured."""
        return RoundingNote.from_stored(self.parts[0].note(RoundingNote.stored_name)).by_tensor

    @property
    def options(self) -> Options:
        """How to record a run that is to be compared with this one."""
        run = self.parts[0].note("run")
        steps = tuple((start, stop) for start, stop in run.get("steps", ()))
        return recording_options(Options(level=run.get("level", "ops"), steps=steps, inside=bool(run.get("inside"))))


def recording_options(chosen: Options) -> Options:
    """The options with which a baseline, or a run to compare with one, is recorded.

    Values are not kept, and only digests made on the host compare between a CPU and a GPU.
    """
    steps = () if _EVERY_STEP in chosen.steps else chosen.steps
    return Options(level=chosen.level, steps=steps, inside=chosen.inside, budget=0, digest="host")
