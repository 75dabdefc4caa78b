"""Measures the noise of a run, given the same run with fewer bits."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

from bisect_repro.comparison.noise import Figures, has_few_values, name_in
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import DriftMeter, Measurement, Tolerance
from bisect_repro.trace.reader import Reader

_WORTH_NOTING = 1.25  # times the last figure


def measure_noise(plain: Reader, coarse: Reader, steps: Iterable[int] | None = None) -> Figures:
    """The figures for these steps, or for all that both runs have."""
    runs = Runs(plain, coarse, layers_only=True)
    meter = DriftMeter(runs, Tolerance())
    figures: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for step in runs.steps if steps is None else (step for step in steps if step in runs.steps):
        measurements = list(meter.measurements(step, with_inputs=True))
        for name, noise in _largest_by_name(plain, measurements).items():
            if not figures[name] or noise > _WORTH_NOTING * figures[name][-1][1]:
                figures[name].append((step, float(f"{noise:.2g}")))
    return dict(figures)


def _largest_by_name(run: Reader, measurements: list[Measurement]) -> dict[str, float]:
    """Whole numbers that have changed get an infinite figure. A NaN says nothing of rounding, and gets none."""
    errors = [each.error for each in measurements if each.gap and not each.gap.not_finite]
    typical = statistics.median(errors) if errors else 0.0
    largest: dict[str, float] = defaultdict(float)
    for each in measurements:
        if each.gap and each.gap.not_finite:
            continue
        name = name_in(run, each.operands.a)
        largest[name] = max(largest[name], each.error, typical if has_few_values(each.operands.a) else 0.0)
    return largest
