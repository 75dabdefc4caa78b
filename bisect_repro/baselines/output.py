"""Compares what two baselines keep of their runs' output."""

from collections.abc import Iterator

import numpy as np

from bisect_repro.analysis.commands import OutputDifferences, saves_were_measured
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.baselines.tallies import MOST_NUMBERS
from bisect_repro.comparison.output.differences import Difference, Limit, Weight
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.notes import OutputPlace, Tally
from bisect_repro.trace.output import Maker, Origin, Timing


def compare_tallies(runs: Runs, limit: Limit | None, outcome: Outcome) -> OutputDifferences:
    """Run A is the baseline. What only run B puts out is no difference."""
    stored, new = runs.a.noted.of(OutputPlace), runs.b.noted.of(OutputPlace)
    comparison = _Comparison(stored, new, limit, saves_were_measured(outcome))
    differences = sorted(comparison.differences(), key=lambda difference: difference.step)
    files = {place.name for place in stored} & {place.name for place in new}
    return OutputDifferences(differences, comparison.lines, len(files - {""}), [])


class _Comparison:
    def __init__(
        self, stored: list[OutputPlace], new: list[OutputPlace], limit: Limit | None, skips_saves: bool
    ) -> None:
        self.lines = 0
        self._stored = stored
        self._new = {place.identity: place for place in new}
        self._limit = limit
        self._skips_saves = skips_saves
        known = {(place.identity, tally.wording) for place in stored for tally in place.tallies}
        self._unknown = [
            (place, each) for place in new for each in place.tallies if (place.identity, each.wording) not in known
        ]
        self._digests = {tally.digest for place in new for tally in place.tallies if tally.size}

    def differences(self) -> Iterator[Difference]:
        for place in self._stored:
            other = self._new.get(place.identity)
            is_wanted = (place.maker is Maker.USER or place.is_saved) and not (place.is_log and not place.tallies)
            if place.name and all(each.name != place.name for each in self._new.values()):
                yield _difference(Weight.LOST if is_wanted else Weight.LISTED, place, "a file", None)
            elif place.name and other is None and is_wanted and not place.tallies:
                yield _difference(Weight.LOST, place, "a file", None)
            else:
                yield from self._of_place(place, other)

    def _of_place(self, place: OutputPlace, other: OutputPlace | None) -> Iterator[Difference]:
        partners = {tally.wording: tally for tally in other.tallies} if other else {}
        for tally in place.tallies:
            if other and tally.wording in partners:
                yield from self._of_tallies(other, tally, partners[tally.wording], is_log=place.is_log)
            elif moved := self._take_edited(place, tally):
                yield from self._of_tallies(moved[0], tally, moved[1], is_log=place.is_log)
            elif place.maker is Maker.USER:
                yield self._of_lone_tally(place, other, tally)
        if other is None or place.maker is not Maker.USER or self._limit:
            return
        if place.tallies == other.tallies and place.order != other.order:
            yield _difference(Weight.RESULT, other, "one order of its lines", "another")

    def _take_edited(self, place: OutputPlace, tally: Tally) -> tuple[OutputPlace, Tally] | None:
        """A line that has been edited is known by its words."""
        for found in self._unknown:
            if (found[0].name, found[1].wording) == (place.name, tally.wording) and not tally.name:
                self._unknown.remove(found)
                return found
        return None

    def _of_lone_tally(self, place: OutputPlace, other: OutputPlace | None, tally: Tally) -> Difference:
        shown = _shown(tally, None)
        if other is None and tally.size and tally.digest in self._digests:  # another line puts out those numbers
            return _difference(Weight.LISTED, place, shown, None, tally.name)
        if other and not tally.name and any(each is other for each, _ in self._unknown):
            return _difference(Weight.LISTED if self._limit else Weight.RESULT, other, "some words", "others")
        return _difference(Weight.LISTED if place.is_log else Weight.LOST, place, shown, None, tally.name)

    def _of_tallies(self, place: OutputPlace, a: Tally, b: Tally, *, is_log: bool) -> Iterator[Difference]:
        self.lines += 0 if a.name or place.is_saved else a.lines
        if a.digest == b.digest:
            return
        weight = Weight.RESULT
        if a.lines != b.lines and (is_log or place.maker is not Maker.USER):
            weight = Weight.LISTED  # it is logged more or less often
        elif self._limit and (not a.size or (place.is_saved and self._skips_saves and a.size > 1)):
            weight = Weight.LISTED
        elif self._limit and _is_within(self._limit, a, b):
            return
        yield _difference(weight, place, _shown(a, b), _shown(b, a), a.name)


def _is_within(limit: Limit, a: Tally, b: Tally) -> bool:
    if (a.size, a.whole, len(a.sums)) != (b.size, b.whole, len(b.sums)):
        return False
    sums_a, sums_b = np.array(a.sums), np.array(b.sums)
    slack = 1.001 * min(a.last_digit, b.last_digit)
    if a.size <= MOST_NUMBERS:
        pairs = [(own, other) for own, other in zip(a.sums, b.sums, strict=True) if repr(own) != repr(other)]
        return all(limit.allows(abs(own - other) - slack, abs(own)) for own, other in pairs)
    distance, norm = (float(np.linalg.norm(each)) / a.size**0.5 for each in (sums_a - sums_b, sums_a))
    return limit.allows(distance - slack, norm)


def _shown(tally: Tally, other: Tally | None) -> str:
    """The first number that differs, if the numbers were kept."""
    if tally.size <= MOST_NUMBERS and other and len(tally.sums) == len(other.sums):
        for own, theirs in zip(tally.sums, other.sums, strict=True):
            if repr(own) != repr(theirs):
                return repr(own).removesuffix(".0")
    values = f"{tally.size:,} numbers" if tally.size else "contents"
    return f"{values} with the digest {tally.digest[:4]}"


def _difference(weight: Weight, place: OutputPlace, a: str | None, b: str | None, part: str = "") -> Difference:
    origin = Origin(place.maker, place.stack, timing=Timing.UNKNOWN)
    return Difference(
        weight=weight, origin=origin, step=place.step, file=place.name, part=part, a=a, b=b, spot=place.identity
    )
