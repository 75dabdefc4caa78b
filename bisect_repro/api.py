"""The functions that read captures."""

import math
import os
from pathlib import Path

from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.diagnosis.outcome import diagnose
from bisect_repro.errors import NotComparableError, UsageError
from bisect_repro.progress import Bars
from bisect_repro.reports.report import Report
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.tensors import Trace

PathLike = str | os.PathLike[str]


def compare(
    a: PathLike,
    b: PathLike,
    *,
    tolerant: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    step_offset: int | None = None,
    progress: bool = False,
) -> Report:
    """Find the first difference between two captures, and its cause.

    Args:
        a, b: The capture files.
        tolerant: Accept differences that rounding explains, with limits suited to each dtype.
        rtol, atol: Limits of your own, which imply `tolerant`.
        step_offset: The step of `a` at which `b` starts. It is found by itself for a resumed run.
        progress: Show progress bars, if stderr is a terminal.
    """
    for name, limit in (("rtol", rtol), ("atol", atol)):
        if limit is not None and not 0 <= limit < math.inf:
            raise UsageError(f"{name} must be a number of zero or more, not {limit}.")
    tolerance = Tolerance(rtol, atol) if tolerant or rtol is not None or atol is not None else None
    with Bars(progress) as bars, _open(Path(a), bars) as first, _open(Path(b), bars) as second:
        if os.path.samefile(a, b):
            raise UsageError(f"{a} and {b} are the same file. Capture the run a second time, and compare the two.")
        _check_masks(first, second)
        return Report(diagnose(first, second, offset=step_offset, tolerance=tolerance, progress=bars))


def _check_masks(a: Reader, b: Reader) -> None:
    if a.run.get("masked") != b.run.get("masked"):
        raise NotComparableError(
            f"{a.path if a.run.get('masked') else b.path} comes from a bundle without values. Its digests are masked, "
            "so it compares only with the other capture of that bundle. "
            "A bundle made with --include-values has no such limit."
        )


def _open(path: Path, bars: Bars) -> Reader:
    return Reader(path, bars(f"Reading {path.name}", path.stat().st_size if path.is_file() else 0, "B"))


def load(path: PathLike) -> Trace:
    """Open a capture to read its activations and gradients as NumPy arrays."""
    return Trace(Path(path))
