"""Looks for a real cause behind an error that grew slowly, before rounding is blamed for it.

Another weight decay or momentum changes each update so little that its error looks just like amplified rounding.
"""

import math
from dataclasses import replace

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.tolerance import Measurement
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.config.hyperparameters import names_of, values_of
from bisect_repro.diagnosis.describe import describe_measurement
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.hyperparameters import changes_in_look
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Story
from bisect_repro.trace.events import Event, Kind, Look, Tag
from bisect_repro.trace.reader import Reader

# A schedule that is computed in another type or order differs by less.
_SAME_NUMBER = 1e-4


def blame_hyperparameters(runs: Runs, beyond: Measurement, rounding: Finding) -> Finding:
    """Replace a finding that blames rounding, if the optimizers were set differently in the update before it."""
    for look in _last_looks_at_optimizers(runs, beyond):
        if changes := list(filter(_is_far_apart, changes_in_look(look, runs.a.advice).real)):
            finding = describe_measurement(runs, beyond, Cause.CONFIG, _story(changes, beyond))
            return replace(finding, origin=look.a.site.stack, subject=names_of(changes), alternatives=[rounding.cause])
    return rounding


def _last_looks_at_optimizers(runs: Runs, beyond: Measurement) -> list[Pair]:
    """The optimizers' settings in the last step that has any, up to the measurement."""
    a, b = beyond.pair.a, beyond.pair.b
    for steps_back in (0, 1):
        looks_a, looks_b = _looks_before(runs.a, a, steps_back), _looks_before(runs.b, b, steps_back)
        if looks_a and len(looks_a) == len(looks_b):
            return list(map(Pair, looks_a, looks_b))
    return []


def _looks_before(run: Reader, event: Event, steps_back: int) -> list[Event]:
    looks = [look for look in run.events(event.step - steps_back, Kind.STATE) if look.site.op == Look.OPTIMIZER]
    # What a script passes to `run.config` may be a label that no update reads.
    return [look for look in looks if look.index < event.index and Tag.BY_HAND not in look.site.tags]


def _is_far_apart(change: Change) -> bool:
    """Whether a number differs by more than rounding. Two programs may spell their other options differently."""
    if not (isinstance(change.a, float) and isinstance(change.b, float)):
        return False
    return not math.isclose(change.a, change.b, rel_tol=_SAME_NUMBER)


def _story(changes: list[Change], beyond: Measurement) -> Story:
    names = names_of(changes)
    tensor = wording.tensor(beyond.pair, beyond.operands)
    evidence = [
        *values_of(changes),
        f"The error grows slowly, and first passes the limit of {beyond.limit:.0e} in {tensor}.",
        "The runs also round differently, which alone can make an error grow in this way.",
    ]
    fix = f"Use the same {names.removeprefix('the ')} in both runs, and compare again."
    return Story(f"the runs differ in {names}", evidence, [fix])
