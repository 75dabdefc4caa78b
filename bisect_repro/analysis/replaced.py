"""What became of the gap between two runs once the tensors at fault were replaced."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from bisect_repro.comparison.grafts.points import Key
from bisect_repro.comparison.tolerance import Measurement, Tolerance
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of, revised
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Confidence, Facts, Story, Support
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import Look, Role

_HAS_FALLEN = 0.75  # of the error before
_WORTH_CLOSING = 0.05  # of the fixed limit


class PlaceAlone(NamedTuple):
    """A cause that stays a guess, at a place that is proven."""

    guess: Facts

    def tell(self, symptom: Symptom) -> Story:
        story = self.guess.tell(symptom)
        evidence = [*story.evidence, f"The reason may be that {story.summary}."]
        return Story(f"{wording.layer(symptom.layer)} adds an error of its own", evidence, story.fix)


@dataclass(frozen=True)
class Replaced:
    fallen: Measurement | None  # the most telling tensor whose error fell, as it was before
    now: float  # its error
    remaining: str  # the first tensor that is still too far off, if any

    @property
    def closes_the_gap(self) -> bool:
        return self.fallen is not None and not self.remaining

    @property
    def result(self) -> str:
        if self.remaining:
            return f"{self.remaining} is still too far off"
        return f"the gap closes: {self._fall}" if self.fallen else "no other tensor comes closer"

    @property
    def _fall(self) -> str:
        assert self.fallen is not None
        tensor = wording.tensor(self.fallen.pair, self.fallen.operands)
        before = f" from {self.fallen.error:.1e}" if self.fallen.gap and not self.fallen.gap.not_finite else ""
        return f"the error in {tensor} falls{before} to {f'{self.now:.1e}' if self.now else 0}"

    def told_in(self, finding: Finding, *, is_alone: bool) -> Finding:
        """The finding as proven, if the gap has closed. That proves its place, and a cause only if it was sure."""
        if not self.closes_the_gap:
            return finding
        case = case_of(finding)
        is_sure = finding.confidence is Confidence.LIKELY and case.best.support >= Support.CONSISTENT
        shown = (
            case.best
            if is_sure or case.best.cause is Cause.UNEXPLAINED
            else replace(case.best, cause=Cause.UNEXPLAINED, facts=PlaceAlone(case.best.facts))
        )
        what = "its results" if is_alone else "the results of all findings"
        return revised(finding, case.with_proof_of(shown)).saying(f"With only {what} replaced, {self._fall}.")

    def note(self, step: int, findings: int) -> str:
        those = "That finding" if findings == 1 else "Together, these findings"
        if self.remaining:
            return f"{those} cannot be all. With their results replaced, {self.remaining} is still too far off."
        if self.fallen is None:
            return f"{those} make{'s' * (findings == 1)} no measurable difference to other tensors of step {step}."
        return f"{those} explain{'s' * (findings == 1)} the whole gap in step {step}. What is left is rounding."


def after_replacing(
    before: Mapping[Key, Measurement], after: Mapping[Key, Measurement], spoilt: Collection[Key], tolerance: Tolerance
) -> Replaced:
    """A spoilt tensor is measured before it is replaced, and so shows nothing."""
    remaining, largest = "", 0.0
    for measured in (each for key, each in after.items() if key not in spoilt and _is_computed(each)):
        if measured.too_large and not (measured.is_inherited(largest, tolerance) or measured.is_a_tipped_choice):
            remaining = remaining or wording.tensor(measured.pair, measured.operands)
        largest = max(largest, measured.error if measured.gap else 0.0)
    now = {key: after[key].error if key in after else 0.0 for key in before}
    fallen = [key for key, each in before.items() if _is_computed(each) and _has_fallen(each, now[key])]
    best = max(fallen, key=lambda key: (not before[key].is_on_the_way, before[key].error), default=None)
    return Replaced(None, 0.0, remaining) if best is None else Replaced(before[best], now[best], remaining)


def _has_fallen(before: Measurement, now: float) -> bool:
    """An error that was mere rounding may fall by chance."""
    return before.error > _WORTH_CLOSING * before.limit and now < _HAS_FALLEN * before.error


def _is_computed(measured: Measurement) -> bool:
    return measured.pair.a.site.op != Look.MODEL and measured.operands.a.slot.role is Role.OUTPUT
