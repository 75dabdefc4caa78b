"""Compares two runs of which at least one is a baseline."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bisect_repro.analysis.commands import diagnose_commands
from bisect_repro.analysis.outcome import Outcome, Progress
from bisect_repro.baselines import storage
from bisect_repro.baselines.contents import Baseline
from bisect_repro.baselines.distilling import Distilled, distil
from bisect_repro.baselines.edits.leading import with_edits
from bisect_repro.baselines.explaining import with_leftover_files, with_other_machine
from bisect_repro.baselines.moved_lines import Edits
from bisect_repro.baselines.output import compare_tallies
from bisect_repro.baselines.unmatched import with_unmatched_results
from bisect_repro.baselines.unpacking import unpack
from bisect_repro.comparison.noise import Noise
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.errors import CaptureFileError, NotComparableError, UsageError
from bisect_repro.reports.html.details import gather_details
from bisect_repro.reports.report import Report
from bisect_repro.trace.baseline_file import is_baseline, is_lfs_pointer

THIS_RUN = "this run"
_LEAST_SHARE = 0.1  # of the fixed limit. Another machine may draw or sum in ways that one bit less does not show


class Side(NamedTuple):
    name: str  # what the report calls it
    contents: Baseline


def needs_unpacking(path: Path) -> bool:
    """Whether a file is a baseline. A Git LFS pointer counts, so that loading it says what it is."""
    return is_baseline(path) or is_lfs_pointer(path)


def compare_run(
    path: Path, baseline: Baseline, run: Distilled, tolerance: Tolerance | None, progress: Progress = lambda *_: None
) -> Report:
    """Compare a run that has just ended with the baseline that was loaded from `path`."""
    edits = Edits(baseline, run)
    stored = edits.baseline_today()

    def explain(outcome: Outcome) -> Outcome:
        outcome = with_unmatched_results(outcome, stored, run.baseline)
        outcome = with_edits(outcome, baseline, run, edits)
        outcome = with_leftover_files(outcome, baseline, run.files_read)
        return with_other_machine(outcome, baseline, tolerant=tolerance is not None)

    sides = Side(str(path), stored), Side(THIS_RUN, run.baseline)
    # With no offset, a run that resumes from the baseline's checkpoint would pass on the steps that are left.
    return _compare(sides, 0, tolerance, progress, explain)


def compare_files(a: Path, b: Path, offset: int | None, tolerance: Tolerance | None, progress: Progress) -> Report:
    """Compare two files, of which at least one is a baseline.

    Each is a baseline or a capture. A capture is reduced to what a baseline holds, so that the two are alike.
    """
    loaded = {path: storage.load(path) for path in (a, b) if needs_unpacking(path)}
    varying = [spot for baseline in loaded.values() for spot in baseline.varying]
    first, second = (Side(str(path), loaded.get(path) or distil(path, None, varying).baseline) for path in (a, b))
    if os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b):
        raise UsageError(f"{a} and {b} are the same file. To compare a new run with it, use `bisect-repro verify`.")
    return _compare((first, second), offset, tolerance, progress, lambda outcome: outcome)


def _compare(
    sides: tuple[Side, Side],
    offset: int | None,
    tolerance: Tolerance | None,
    progress: Progress,
    explain: Callable[[Outcome], Outcome],
) -> Report:
    folder = Path(tempfile.mkdtemp(prefix="bisect-repro-"))
    names = {folder / "a.h5": sides[0].name, folder / "b.h5": sides[1].name}
    try:
        for file, side in zip(names, sides, strict=True):
            unpack(side.contents, file)
        outcome = diagnose_commands(
            *names,
            offset=offset,
            tolerance=tolerance and _with_measured_limits(tolerance, sides),
            progress=progress,
            gather=gather_details,
            compare_output=compare_tallies,
        )
        captures = [Path(run["path"]) for run in outcome.runs]
        report = Report(explain(_renamed_outcome(outcome, names)), captures)
    except BaseException as error:
        shutil.rmtree(folder)
        if isinstance(error, CaptureFileError | NotComparableError):
            raise type(error)(_renamed(str(error), names)) from error
        raise
    weakref.finalize(report, shutil.rmtree, folder, ignore_errors=True)  # a bundle is made from these captures
    return report


def _with_measured_limits(tolerance: Tolerance, sides: tuple[Side, Side]) -> Tolerance:
    measured = ((letter, side.contents.rounding) for letter, side in zip("AB", sides, strict=True))
    noise = next((Noise(figures, letter, _LEAST_SHARE) for letter, figures in measured if figures), None)
    return tolerance if tolerance.rtol is not None else replace(tolerance, noise=noise)


def _renamed_outcome(outcome: Outcome, names: dict[Path, str]) -> Outcome:
    """Name the runs after their baselines, since the user knows nothing of the unpacked captures."""
    runs = [run | {"path": name} for run, name in zip(outcome.runs, names.values(), strict=True)]
    findings = [replace(finding, fix=_renamed(finding.fix, names)) for finding in outcome.findings]
    missing, unobserved = _renamed(outcome.missing, names), _renamed(outcome.unobserved, names)
    return replace(outcome, runs=runs, findings=findings, missing=missing, unobserved=unobserved)


def _renamed(value: Any, names: dict[Path, str]) -> Any:
    if isinstance(value, dict):
        return {key: _renamed(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    if not isinstance(value, str):
        return value
    a, b = names
    if names[b] == THIS_RUN:
        value = value.replace(f"bisect-repro compare {a} {b}", "bisect-repro verify")
    return value.replace(str(a), names[a]).replace(str(b), names[b])
