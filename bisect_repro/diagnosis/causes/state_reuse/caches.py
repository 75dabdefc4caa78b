"""A generation agrees with a forward pass on its prompt, and departs once it reads what earlier calls have kept."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.pieces import beyond_the_limit
from bisect_repro.diagnosis.evidence.tokens import run_with_a_stale_cache
from bisect_repro.diagnosis.excess_openings import excess_opening
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom


class StaleCache(NamedTuple):
    side: str

    def tell(self, symptom: Symptom) -> Story:
        seen = f"All the tokens of run {self.side}'s first call agree. Only those differ that come after it."
        fix = (
            f"See what {wording.layer(symptom.layer)} takes from earlier calls: a cache that is not updated, "
            "cleared or reordered, or a mask or positions that leave out the cached tokens."
        )
        return Story("the cache does not hold what a forward pass sees", [*excess_opening(symptom), seen], [fix])


@rule(Shape.ERROR_JUMPS)
def cache_is_stale(symptom: Symptom) -> Iterator[Hypothesis]:
    beyond = beyond_the_limit(symptom)
    if beyond and beyond.overlap and (side := run_with_a_stale_cache(beyond)):
        call = beyond.overlap.calls[side][beyond.overlap.places[side][beyond.failing()[0], 0]]
        yield Hypothesis(Cause.STATE_REUSE, Support.CONSISTENT, StaleCache(side), call.entry.site.stack)


RULES = (cache_is_stale,)
