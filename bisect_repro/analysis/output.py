"""Adds to a verdict on two runs' events what the runs printed and wrote."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from bisect_repro.analysis import missing
from bisect_repro.analysis.fields import Harmless, NotCompared
from bisect_repro.analysis.outcome import Outcome, with_missing
from bisect_repro.comparison.output.differences import Difference, Weight
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan, Scanner
from bisect_repro.diagnosis import output_words, wording
from bisect_repro.diagnosis.case import Case, open_case
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import describe
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.findings import Finding, Verdict, frames_to_json
from bisect_repro.diagnosis.hypothesis import Support
from bisect_repro.diagnosis.observe import observe_output
from bisect_repro.trace.events import Missing
from bisect_repro.trace.output import Maker, Origin, Timing

_MOST_CASES = 50
_MOST_LISTED = 10
_SETTLE = "`bisect-repro check` tells by experiment whether that is a time or a result."


class Settled:
    """What experiments have shown about values that could be times or results, by their spots."""

    def __init__(
        self, times: Collection[str] = (), *, trusts_the_unclear: bool = False, makes_experiments: bool = False
    ) -> None:
        self.makes_experiments = makes_experiments
        self.times = set(times)
        self.results: set[str] = set()
        self.tried: set[str] = set()
        self.with_results: set[Origin] = set()  # the lines at which an experiment found results, and no time
        self.trusts_the_unclear = trusts_the_unclear


class OutputVerdict:
    def __init__(self, runs: Runs, settled: Settled, *, is_tolerant: bool) -> None:
        self._runs = runs
        self._settled = settled
        self._is_tolerant = is_tolerant
        self._chance_reaches: dict[Origin, bool] = {}

    @cached_property
    def _scan(self) -> Scan:
        return Scanner(self._runs).run()

    def added_to(self, outcome: Outcome, differences: Sequence[Difference]) -> Outcome:
        """`outcome` has no finding."""
        weighed = [replace(difference, weight=self._weight_of(difference)) for difference in differences]
        # What only a source of chance makes into a result must not lead before one that surely is.
        by_certainty = sorted(zip(differences, weighed, strict=True), key=lambda pair: pair[0].weight < Weight.UNCLEAR)
        results = [each for _, each in by_certainty if each.weight is Weight.RESULT]
        doubts = [each for each in weighed if Weight.UNCLEAR <= each.weight < Weight.RESULT]
        aside = [each for each in weighed if each.weight < Weight.UNCLEAR]
        outcome = replace(outcome, output_results=results, output_doubts=doubts, output_aside=aside)
        if results:
            return _diverged(outcome, self._finding(results))
        outcome = _with_aside(outcome, aside)
        first_of_each = {each.weight: each for each in reversed(doubts)}
        return with_missing(outcome, list(map(_not_compared, first_of_each.values())))

    def _weight_of(self, difference: Difference) -> Weight:
        """A source of chance that leads to the line outweighs a label, and settles a doubt."""
        weight, origin = difference.weight, difference.origin
        if weight is Weight.LOST:
            return weight
        is_users_bytes = weight is Weight.UNREAD and origin.maker is Maker.USER and difference.a is not None
        if (weight is Weight.UNCLEAR or is_users_bytes) and difference.spot in self._settled.results:
            return Weight.RESULT
        if weight is not Weight.EXTRA and weight >= Weight.TIME and difference.spot in self._settled.times:
            return Weight.TIME
        measures_nothing = origin.timing is Timing.NONE or (origin.timing is Timing.REACHES and origin.is_only_stamped)
        only_its_label_says_so = origin.maker is Maker.USER and measures_nothing
        if weight is Weight.TRACED_TIME:
            return Weight.UNCLEAR if self._has_chance(difference) else weight
        is_open = Weight.EXTRA <= weight < Weight.RESULT or (weight is Weight.TIME and only_its_label_says_so)
        if is_open and not self._is_tolerant and self._has_chance(difference):
            return Weight.RESULT
        if weight is Weight.TIME and only_its_label_says_so and not self._is_tolerant:
            return self._weight_of_label(difference)
        if weight in (Weight.UNCLEAR, Weight.UNREAD) and self._settled.trusts_the_unclear:
            return Weight.EXTRA
        return weight

    def _weight_of_label(self, difference: Difference) -> Weight:
        """The names in the source miss many a clock. So a label is doubted only if there is none, or for a test."""
        settled, spot = self._settled, difference.spot
        if spot in settled.results:
            return Weight.RESULT
        awaits_a_test = settled.makes_experiments and spot not in settled.tried
        has_no_clock = difference.origin.has_no_clock and not settled.trusts_the_unclear
        return Weight.UNCLEAR if awaits_a_test or has_no_clock else Weight.TIME

    def _has_chance(self, difference: Difference) -> bool:
        origin = difference.origin
        if origin not in self._chance_reaches and origin.stack and len(self._chance_reaches) < _MOST_CASES:
            self._chance_reaches[origin] = any(
                each.link >= Link.TRACED and each.support >= Support.GUESSED and each.cause is not Cause.STATE_REUSE
                for each in self._case(difference).hypotheses
            )
        return self._chance_reaches.get(origin, False)

    def _case(self, difference: Difference) -> Case:
        return open_case(observe_output(self._runs, self._scan, difference))

    def _finding(self, results: list[Difference]) -> Finding:
        first, *others = results
        finding = describe(self._case(first))
        names = [name for name in dict.fromkeys(map(output_words.what, others)) if name != output_words.what(first)]
        if not names:
            return finding
        return finding.saying(f"The runs also differ in {wording.listing(names)}.")


def _diverged(outcome: Outcome, finding: Finding) -> Outcome:
    """What was harmless to the model may be just what reaches the output."""
    details = outcome.details and outcome.details | {"footprint": None, "ops": [], "chain": []}
    context = [entry | {"relevant": entry["name"] in finding.settings} for entry in outcome.context]
    return replace(outcome, verdict=Verdict.DIVERGED, findings=[finding], harmless=[], context=context, details=details)


def _with_aside(outcome: Outcome, aside: list[Difference]) -> Outcome:
    """Times get one sentence, since nearly every run has some."""
    times = [each for each in aside if each.weight not in (Weight.EXTRA, Weight.LISTED)]
    others = [each for each in aside if each.weight in (Weight.EXTRA, Weight.LISTED)]
    if times:
        where = wording.listing(map(output_words.what, times), _MOST_LISTED)
        outcome = replace(outcome, unobserved=[*outcome.unobserved, f"Times and names were set aside in {where}."])
    if any(each.origin.maker is Maker.USER for each in others) and outcome.verdict is Verdict.IDENTICAL:
        outcome = replace(outcome, verdict=Verdict.EQUIVALENT)
    return replace(outcome, harmless=[*outcome.harmless, *_listed(others)])


def _listed(aside: list[Difference]) -> list[Harmless]:
    """One entry for each line or file, the weightiest first."""
    entries: dict[str, Harmless] = {}
    for difference in sorted(aside, key=lambda each: -each.weight):
        stack = frames_to_json(difference.origin.stack)
        entry = Harmless(step=difference.step, op="output", stack=stack, text=output_words.why_set_aside(difference))
        entries.setdefault(output_words.what(difference), entry)
    return list(entries.values())[:_MOST_LISTED]


def _not_compared(difference: Difference) -> NotCompared:
    stack, shown = difference.origin.stack, output_words.both_values(difference)[0]
    if difference.weight is Weight.LOST:
        part = f"`{difference.part}` in " if difference.part else ""
        text = f"The baseline holds {part}{output_words.what(difference)}, and this run lacks it."
        return missing.entry(Missing.ONE_RUN, text, stack)
    if difference.weight is Weight.UNCLEAR:
        return missing.entry(Missing.UNCLEAR, f"{shown} {_SETTLE}", stack)
    if difference.a is None:
        return missing.entry(Missing.UNREAD, shown, stack)
    part = f"`{difference.part}` in " if difference.part else ""
    text = f"{part}{output_words.what(difference)} differs, in a form that cannot be read or measured. {_SETTLE}"
    return missing.entry(Missing.UNREAD, text, stack)
