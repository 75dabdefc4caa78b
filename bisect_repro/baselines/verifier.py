"""One use of a baseline, from the checks before the run to the verdict after it."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from bisect_repro.analysis.outcome import Progress
from bisect_repro.baselines import storage, updating
from bisect_repro.baselines.comparing import compare_run
from bisect_repro.baselines.contents import Baseline, recording_options
from bisect_repro.baselines.distilling import distil
from bisect_repro.comparison.noise import Figures
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.errors import CaptureFileError, NotComparableError, UsageError
from bisect_repro.options import Options, StepRanges
from bisect_repro.reports.report import Report
from bisect_repro.trace.notes import RoundingNote

CAPTURE_NAME = "run.h5"  # a capture lists the others of its run by name, so this is always the same


class Choices(NamedTuple):
    """What the user asked to have recorded. None leaves it as the baseline has it."""

    level: str | None = None
    steps: StepRanges | None = None
    inside: bool | None = None

    def over(self, stored: Options) -> Options:
        """The options to record with: these choices, and the stored ones where the user made none."""
        chosen = Options(
            level=self.level or stored.level,
            steps=stored.steps if self.steps is None else self.steps,
            inside=stored.inside if self.inside is None else self.inside,
        )
        return recording_options(chosen)


class Verifier:
    """Made before the run starts, so that a bad baseline costs no time."""

    def __init__(self, path: Path, choices: Choices, *, update: bool, how_to_update: str) -> None:
        self._path = path
        self._how_to_update = how_to_update
        self._baseline: Baseline | None
        if update:
            self._baseline = updating.earlier_baseline(path)
        elif os.path.lexists(path):
            self._baseline = storage.load(path)
        else:
            raise CaptureFileError(f"There is no baseline at {path}. To record one, {how_to_update}.")
        stored = self._baseline.options if self._baseline else Options()
        self.options = choices.over(stored)
        if not update and self.options != stored:
            raise UsageError(
                f"{path} was recorded with another level, other steps or another choice of `inside`. "
                f"Leave those options out or, to change them, {how_to_update}."
            )

    @property
    def has_rounding(self) -> bool:
        return bool(self._baseline and self._baseline.rounding)

    def compare(
        self, capture: Path, root: Path, tolerance: Tolerance | None, progress: Progress = lambda *_: None
    ) -> Report:
        """Compare a run that was recorded with `options`. Its files are named from `root`."""
        assert self._baseline is not None
        shown = self._path.relative_to(root) if self._path.is_relative_to(root) else self._path
        try:
            return compare_run(
                shown, self._baseline, distil(capture, root, self._baseline.varying), tolerance, progress
            )
        except NotComparableError as error:
            # The sentences after the first give options of `compare`, which `verify` does not have.
            fact = str(error).partition(". ")[0].removesuffix(".")
            advice = f"Check that this is the right baseline. To replace it, {self._how_to_update}."
            raise NotComparableError(f"{fact}. {advice}") from error

    def update(
        self, capture: Path, root: Path, varying: Collection[str] | None = None, rounding: Figures | None = None
    ) -> str:
        """Store such a run, and return a sentence that says what was done.

        `varying` are the spots that hold times. It is None if no second run has shown that this one repeats.
        """
        if varying is None:
            updating.check_is_seeded(self._path, capture)
        run = distil(capture, root, varying or ())
        if rounding:
            run.baseline.parts[0].notes[RoundingNote.stored_name] = [json.loads(json.dumps(rounding))]
        return updating.update(self._path, self._baseline, run)
