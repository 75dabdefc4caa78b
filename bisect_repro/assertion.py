"""`bisect_repro.assert_reproducible`, for test suites."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from bisect_repro.api import compare
from bisect_repro.errors import NotComparableError, UsageError
from bisect_repro.options import Options
from bisect_repro.reports.report import Report
from bisect_repro.startup.library import Run, record_result


def assert_reproducible(
    function: Callable[[], object], *, runs: int = 2, level: str = "ops", tolerant: bool = False
) -> Report:
    """Call a function several times in this process, and fail with the report if the calls differ.

    Arrays and numbers that it returns are compared too. The calls share one string hash seed, so only
    `bisect-repro check` can find a dependence on the order of a set.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise UsageError("Pass the function itself, not its result: assert_reproducible(train).")
    if runs < 2:
        raise UsageError(f"runs must be at least 2, not {runs}.")
    with tempfile.TemporaryDirectory(prefix="bisect-repro-") as folder:
        first = _record(function, Path(folder, "call1.h5"), level)
        for number in range(2, runs + 1):
            later = _record(function, Path(folder, f"call{number}.h5"), level)
            try:
                report = compare(first, later, tolerant=tolerant, step_offset=0)
            except NotComparableError as error:
                raise NotComparableError(
                    "The calls share nothing to compare. The function must run a framework's ops, or return arrays or "
                    "numbers."
                ) from error
            if report.exit_code:
                raise AssertionError(f"\n{report}")
    return report


def _record(function: Callable[[], object], path: Path, level: str) -> Path:
    with Run(path, Options(level=level), joins=False) as run:
        record_result(run, function())
    return path
