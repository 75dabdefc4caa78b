"""Inside a function that Numba compiles, `np.random` and `random` are generators of Numba's own."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.through_python import entry_points, link_to
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.remedy import Paste, Remedy
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import THROUGH_PYTHON, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.plan import Snippet
from bisect_repro.trace.events import Frame

_GENERATOR = "Numba's generator"


class DrawnByNumba(NamedTuple):
    frame: Frame

    @property
    def remedy(self) -> Remedy:
        is_numpys = "np.random" in self.frame.source or "numpy.random" in self.frame.source
        module = "numpy.random" if is_numpys else "random"
        code = f"import numba\nimport {module}\nnumba.njit(lambda: {module}.seed(0))()"
        return Remedy(Cause.RNG, f"a seed for {_GENERATOR}", Paste(Snippet("numba", code)))

    def tell(self, symptom: Symptom) -> Story:
        drawn = f"{wording.line((self.frame,))} draws inside a function that Numba compiles."
        unseeded = "Seeds set from Python do not reach it, and no compiled function of that file sets one."
        (seeding,) = self.remedy.advice()
        if "np.random" in self.frame.source:  # the line is shown without its imports
            seeding = seeding.replace("numpy.random", "np.random")
        fix = ["Seed it from compiled code, before the first draw:", seeding]
        return Story(f"{_GENERATOR} was never seeded", [*opening(symptom), f"{drawn} {unseeded}"], fix)


@rule(*THROUGH_PYTHON)
def drawn_by_numba(symptom: Symptom) -> Iterator[Hypothesis]:
    targets = entry_points(symptom)
    for frame in symptom.noted.numba_draws:
        if link_to(symptom, (frame,), targets) >= Link.TRACED:
            facts = DrawnByNumba(frame)
            yield Hypothesis(
                Cause.RNG,
                Support.GUESSED,
                facts,
                origin=(frame,),
                subject=_GENERATOR,
                remedies=(facts.remedy,),
                link=Link.TRACED,
                sign=Sign.UNWATCHED_DRAW,
            )


RULES = (drawn_by_numba,)
