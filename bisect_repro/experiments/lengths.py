"""Chooses how long the runs of an investigation are, from the start-up and step times of the last."""

from bisect_repro.experiments.bench import Extent, Made

FIRST_SECONDS = 30.0  # of training, with every op recorded. A short job ends within them
_GROWTH = 8
_WORTH_ANOTHER_RUN = 1.2  # times the steps of the last
_COST_WITHOUT_OPS = 0.5  # of a step, as a share of one with every op recorded


def longer_extent(last: Made, level: str, max_steps: int | None, seconds_for_a_run: float) -> Extent | None:
    """The extent of a run that gets further than the last. None if that does not fit in the time left."""
    start_up = last.watch.start_up or 0.0
    training = last.seconds - start_up
    for_as_many_steps = training * (_COST_WITHOUT_OPS if level == "ops" else 1)
    available = seconds_for_a_run - start_up
    if available < for_as_many_steps * _WORTH_ANOTHER_RUN:
        return None
    return Extent(max_steps, "steps", seconds=min(available, training * _GROWTH))
