"""The functions that read captures."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bisect_repro.analysis.advice import options_given, without_advice
from bisect_repro.analysis.commands import diagnose_commands
from bisect_repro.baselines.comparing import compare_files, needs_unpacking
from bisect_repro.comparison.tolerance import chosen_tolerance
from bisect_repro.errors import NotComparableError, UsageError
from bisect_repro.progress import Bars
from bisect_repro.reports.html.details import gather_details
from bisect_repro.reports.report import Report
from bisect_repro.trace.baseline_file import is_baseline
from bisect_repro.trace.tensors import Trace

PathLike = str | os.PathLike[str]
_ONE_CAPTURE = (
    "Name a second capture. Or add --tolerant, to compare what this run generates with its own forward passes."
)


def compare(
    a: PathLike,
    b: PathLike | None = None,
    *,
    tolerant: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    names: Mapping[str, str] | None = None,
    only: Sequence[str] = (),
    step_offset: int | None = None,
    progress: bool = False,
) -> Report:
    """Find the first difference between two captures, and its cause.

    Args:
        a, b: The capture files. Those of other ranks and processes beside them are compared too; a folder gathers them.
            Either may be a baseline. With no `b`, the tokens that `a` generates are compared with its forward passes.
        tolerant: Accept differences that rounding explains, with limits suited to each dtype.
        rtol, atol: Limits of your own, which imply `tolerant`.
        names: Pairs the layers and recorded tensors of `a` with those of its port `b`. Implies `tolerant`.
        only: Compare just these: `loss`, `weights`, a layer or a recorded tensor. Implies `tolerant`.
        step_offset: The step of `a` at which `b` starts. It is found by itself for a resumed run.
        progress: Show progress bars, if stderr is a terminal.
    """
    tolerance = chosen_tolerance(tolerant, rtol, atol, names, only)
    if b is None:
        if tolerance is None:
            raise UsageError(_ONE_CAPTURE)
        b, tolerance = a, replace(tolerance, is_of_one_run=True)
    try:
        with Bars(progress) as bars:
            if needs_unpacking(Path(a)) or needs_unpacking(Path(b)):
                return compare_files(Path(a), Path(b), step_offset, tolerance, bars)
            outcome = diagnose_commands(
                Path(a), Path(b), offset=step_offset, tolerance=tolerance, progress=bars, gather=gather_details
            )
    except NotComparableError as error:
        given = options_given(is_tolerant=tolerance is not None, has_names=bool(names))
        raise NotComparableError(without_advice(str(error), given)) from None
    return Report(outcome)


def load(path: PathLike) -> Trace:
    """Open a capture to read its activations and gradients as NumPy arrays."""
    if is_baseline(Path(path)):
        raise UsageError(f"{path} is a baseline, which holds no tensor values. Use `capture` for those.")
    return Trace(Path(path))
