"""Inside a function that Numba compiles, `np.random` and `random` are generators of Numba's own."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.through_python import entry_points, link_to
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import Frame

_GENERATOR = "Numba's generator"


class DrawnByNumba(NamedTuple):
    frame: Frame

    def tell(self, symptom: Symptom) -> Story:
        drawn = f"{wording.line((self.frame,))} draws inside a function that Numba compiles."
        unseeded = "Seeds set from Python do not reach it, and no compiled function of that file sets one."
        fix = ["Seed it from compiled code, before the first draw:", "numba.njit(lambda: np.random.seed(0))()"]
        if "np.random" not in self.frame.source and "numpy.random" not in self.frame.source:
            fix[1] = "numba.njit(lambda: random.seed(0))()"
        return Story(f"{_GENERATOR} was never seeded", [*opening(symptom), f"{drawn} {unseeded}"], fix)


def drawn_by_numba(symptom: Symptom) -> Iterator[Hypothesis]:
    run, targets = symptom.runs.a, entry_points(symptom)
    for frame in run.noted.numba_draws if targets else ():
        if link_to(run, (frame,), targets) >= Link.TRACED:
            facts, closeness = DrawnByNumba(frame), Link.TRACED.closeness - 1
            yield Hypothesis(Cause.RNG, Support.GUESSED, facts, (frame,), _GENERATOR, closeness=closeness)


RULES = (drawn_by_numba,)
