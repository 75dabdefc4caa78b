"""Proves a finding whose trail leaves the framework: by a fix at its statement or, failing that, by pins."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.comparison.statements.origins import Origin
from bisect_repro.diagnosis import statement_words
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.unexplained.statements import BeginsAt, stack_of
from bisect_repro.diagnosis.describe import case_of, revised
from bisect_repro.diagnosis.evidence.through_python import origins_of
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.remedy import Remedy
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.diagnosis.wording import count, line, listing
from bisect_repro.errors import RunError
from bisect_repro.experiments import sources_of_chance
from bisect_repro.experiments.bench import Extent, HangError
from bisect_repro.experiments.proof import Proof, Prover, keeps_clearing
from bisect_repro.experiments.sources_of_chance import CLOCK, NAMES, ONE_PROCESSOR, SOURCES
from bisect_repro.experiments.statements import Located, origin_in, pin_of
from bisect_repro.experiments.trials import Trial, Trials

_MOST_PINS = 4
_CHANCES_TO_DIFFER = 3
_NO_PIN_HELPS = (
    "It remained with the entropy, the addresses and the clock pinned. "
    "No pin reaches the processor's own random numbers, which C++ libraries take, or a time limit in native code."
)
_NOT_THE_LINE = "The experiments prove the cause, and not the line: {}."
_STILL_DIFFERED = "the runs still differed with each result that was pinned"
_HANGS = "With the clock and the other sources of chance pinned, it did not end in time. It may work to a time limit."


class ShownByPins(NamedTuple):
    story: Story

    def tell(self, symptom: Symptom) -> Story:
        return self.story._replace(evidence=[*opening(symptom), *self.story.evidence])


class OriginProver:
    def __init__(self, trials: Trials, applied: list[Remedy], found: Located, for_fixes: Extent | None) -> None:
        """Fixes are tried with the extent `for_fixes`, if that is given."""
        self._for_fixes = for_fixes
        self._trials = trials
        self._applied = applied
        self._found = found
        # Objects can differ in ways that reach no result. Pinning such a statement lets the one behind it show.
        self.cleared_the_way: list[Remedy] = []
        self._tried: set[Remedy] = set()
        self._pinned: tuple[Remedy, Trial] | None = None  # the pin that removed the difference, and its trial
        self._has_pinned_in_vain = False
        self._trials_with: dict[frozenset[Remedy], Trial] = {}
        self._has_hung = False

    def prove(self) -> Proof:
        for _ in range(_MOST_PINS):
            prover = Prover(self._trials, self._in_force, *self._found, tried=self._tried, extent=self._for_fixes)
            if proof := prover.try_fixes_at_the_line():
                return proof
            if not self._pin_shows_another_origin():
                break
        proof = prover.try_general_fixes()
        if proof and proof.trial:
            return replace(proof, findings=[self._with_what_pins_showed(finding) for finding in proof.findings])
        unproven = prover.unproven().findings[-1]
        origin = origin_in(unproven)
        return self._by_sources(unproven, origin) if origin else prover.unproven()

    @property
    def _in_force(self) -> list[Remedy]:
        return [*self._applied, *self.cleared_the_way]

    def _run(self, remedies: list[Remedy], why: str, *, with_statements: bool = False) -> Trial | None:
        extent = self._found.trial.extent
        try:
            return self._trials.run(
                extent if with_statements else replace(extent, lines=None), [*self._in_force, *remedies], why
            )
        except HangError:
            self._trials.bench.say("  the script did not end in time")
            self._has_hung = True
            return None
        except RunError:
            self._trials.bench.say("  the script failed")
            return None

    def _clears(self, trial: Trial | None) -> bool:
        return trial is not None and trial.clears(self._found.finding, self._found.trial)

    def _pin_shows_another_origin(self) -> bool:
        origin = origin_in(self._found.finding)
        pin = origin and pin_of(origin, self._found.finding.stack[:1])
        if origin is None or pin is None or pin in self._in_force or not self._trials.bench.can_apply(pin):
            return False
        trial = self._run([pin], f"run with {pin.name}")
        if trial and self._clears(trial):
            self._pinned = pin, trial
            return False
        if trial:
            self._has_pinned_in_vain = True
            trial = self._run([pin], "see where it begins then", with_statements=True)
        next_origin = origin_in(trial.finding) if trial and trial.finding else None
        if not (trial and trial.finding and next_origin):
            return False
        if any(ran.stack == next_origin.ran.stack for ran in (origin.ran, *origin.ran.around())):  # no other place
            return False
        self.cleared_the_way.append(pin)
        self._found = Located(trial, trial.finding)
        return True

    def _with_pin(self, finding: Finding) -> Finding:
        if self._pinned is None:
            return finding
        pin, trial = self._pinned
        return finding.saying(f"With {pin.name}, the difference is gone in {count(trial.runs, 'run')}.")

    def _with_what_pins_showed(self, finding: Finding) -> Finding:
        """For a finding that a general fix has proven, which says nothing of the line."""
        origin = origin_in(finding)
        if origin and self._is_unconfirmed(origin):
            return finding.saying(_NOT_THE_LINE.format(_STILL_DIFFERED))
        return self._with_pin(finding)

    def _by_sources(self, finding: Finding, origin: Origin) -> Proof:
        """Name the kind of cause. No fix is known, so the search goes on with a pin in its place."""
        needed = self._sources_needed(origin)
        is_a_race = needed == [] and self._pinned is not None and self._has_threads_on_one_processor()
        if needed or is_a_race:
            finding = self._proven(self._with_pin(finding), origin, needed or [])
        elif needed == []:
            finding = self._with_pin(_without_a_guess_at_the_kind(finding)).saying(_NO_PIN_HELPS)
            if any(remedy.name in " ".join(finding.fix) for remedy in self._tried):  # and did not help
                finding = replace(finding, fix=[f"Find how to seed what {statement_words.place_of(origin)} calls."])
        else:
            finding = self._with_pin(finding).saying(*[_HANGS] * self._has_hung)
        if needed and (self._pinned is None or all(remedy.is_a_fix for remedy in needed)):
            return Proof([finding], needed, self._trials_with[frozenset(needed)])
        return Proof([finding], [self._pinned[0]], self._pinned[1]) if self._pinned else Proof([finding], [], None)

    def _sources_needed(self, origin: Origin) -> list[Remedy] | None:
        """The fewest pins that remove the difference, and none if all together do not. None if that stays unknown."""
        groups = [group for group in self._groups_of_pins(origin) if all(map(self._trials.bench.can_apply, group))]
        group = next(filter(self._suffice, groups), None)
        if group is None:
            was_all_tried = all(frozenset(group) in self._trials_with for group in groups)
            return [] if was_all_tried and list(SOURCES) in groups else None
        needed = sources_of_chance.fewest(group, self._suffice)
        name = _last_incidental(self._found.finding, is_a_time=False)
        narrower = sources_of_chance.narrower_than(needed, has_a_name=name is not None)
        if narrower and self._trials.bench.can_apply(narrower) and self._suffice([narrower]):
            needed = [narrower]
        return needed if self._suffice(needed) and self._is_no_luck(needed) else None

    def _groups_of_pins(self, origin: Origin) -> Iterator[list[Remedy]]:
        if self._trials.bench.varies_memory:
            yield [sources_of_chance.UNFILLED]
        yield list(SOURCES)
        if origin.on_threads:
            yield sources_of_chance.one_thread(origin)
            yield [ONE_PROCESSOR, *SOURCES]

    def _is_no_luck(self, pins: list[Remedy]) -> bool:
        """Whether runs keep agreeing with the pins, and still differ without them. A machine's load can change."""
        trial = self._trials_with[frozenset(pins)]
        if not keeps_clearing(self._trials, [*self._in_force, *pins], trial, self._clears):
            return False
        controls = (self._run([], "see that they still differ without that") for _ in range(_CHANCES_TO_DIFFER))
        return any(control and not self._clears(control) for control in controls)

    def _has_threads_on_one_processor(self) -> bool:
        """Whether the origin starts threads however few processors there are. If not, no race is left to blame."""
        pins = [ONE_PROCESSOR, *SOURCES]
        if frozenset(pins) not in self._trials_with:
            return False
        trial = self._run(pins, "see whether other threads work even so", with_statements=True)
        origin = origin_in(trial.finding) if trial and trial.finding else None
        return origin is not None and origin.on_threads is not None

    def _suffice(self, pins: list[Remedy]) -> bool:
        key = frozenset(pins)
        if key not in self._trials_with and (trial := self._run(pins, f"try {listing((pin.name for pin in pins), 6)}")):
            self._trials_with[key] = trial
        return self._clears(self._trials_with.get(key))

    def _proven(self, finding: Finding, origin: Origin, needed: list[Remedy]) -> Finding:
        case = case_of(finding)
        is_a_guess = origin.ran.statement.is_loop
        if all(remedy.cause is Cause.THREADS for remedy in needed):
            origin = origin._replace(query=origin.query if origin.on_threads is origin.ran else origin.on_threads)
        elif needed == [NAMES] or (needed == [CLOCK] and not origin.is_clean):  # it was only handed that
            maker = _last_incidental(finding, is_a_time=needed == [CLOCK])
            origin, is_a_guess = maker or origin, maker is None
        else:
            only_puts_out = origin.value is None and not origin.ran.statement.callees
            is_a_guess |= only_puts_out or self._only_used_a_handle(origin)
        cause, story = sources_of_chance.what_it_shows(needed, case.symptom.run(), origin)
        are_fixes = all(remedy.is_a_fix for remedy in needed)
        advice = [text for remedy in needed if are_fixes for text in remedy.advice()]
        facts = ShownByPins(story._replace(fix=[*advice, *story.fix]))
        stack = stack_of(origin, cause)
        if doubt := self._doubt_about_the_line(origin):
            facts = ShownByPins(_without_a_sure_line(facts.story, statement_words.place_of(origin), doubt))
        hypothesis = Hypothesis(cause, Support.TESTED, facts, stack, statement_words.place_of(origin), any_size=True)
        if (
            needed == [sources_of_chance.ENTROPY]
            and case.best.cause is cause
            and not isinstance(case.best.facts, BeginsAt)
        ):
            hypothesis = case.best  # the recording has seen which call takes the entropy
        if needed:
            shown = f"With {listing(remedy.name for remedy in needed)}, and nothing else, the difference is gone too."
        else:
            shown = "It remained with the entropy, the addresses, the hash seed and the clock pinned."
        if is_a_guess:
            in_doubt = case.with_hypothesis(replace(hypothesis, support=Support.TESTED, partial=True))
            return revised(finding, in_doubt).saying(shown, "It begins at that line or before it.")
        return revised(finding, case.with_proof_of(hypothesis)).saying(shown)

    def _doubt_about_the_line(self, origin: Origin) -> str:
        if others := _other_lines_that_fit(origin):
            return f"it may as well begin at {listing(others, 6)}"
        return _STILL_DIFFERED if self._is_unconfirmed(origin) else ""

    def _is_unconfirmed(self, origin: Origin) -> bool:
        shows_there = any(map(origin.ran.covers, self._found.finding.stack))
        return self._has_pinned_in_vain and self._pinned is None and not shows_there

    def _only_used_a_handle(self, origin: Origin) -> bool:
        """Whether a line is blamed though an earlier use of its handle may as well have brought the difference."""
        if origin.query is None:
            return bool(origin.earlier_uses and origin.ran.statement.callees) and not origin.ran.statement.has_constants
        if (
            origin.value
            and origin.value.a.is_a_file
            and sum(bool(each.statement.callees) for each in origin.earlier_uses) > 1
        ):
            return True  # any of them may have written what differs
        return self._pinned is None and not (origin.query.statement.callees or origin.query.statement.names_chance)


def _other_lines_that_fit(origin: Origin) -> list[str]:
    """A source of chance is pinned for the whole run. So it may have come in anywhere that the objects hide."""
    candidates = (each for each in (origin.ran, *origin.unread_uses) if each.statement.callees)
    return list(dict.fromkeys(line(each.stack) for each in candidates if each.stack != origin.stack))


def _without_a_sure_line(story: Story, place: str, doubt: str) -> Story:
    summary = story.summary.replace(f" at {place}", f" (probably at {place})")
    return story._replace(summary=summary, evidence=[_NOT_THE_LINE.format(doubt)])


def _last_incidental(finding: Finding, *, is_a_time: bool) -> Origin | None:
    """Of the statements on the trail that differ in any two runs, the last that gave a time, or that gave a name."""
    incidental = (each for each in reversed(origins_of(case_of(finding).symptom)) if each.is_incidental)
    return next((each for each in incidental if each.value and bool(each.value.a.norm) is is_a_time), None)


def _without_a_guess_at_the_kind(finding: Finding) -> Finding:
    """The finding once pins have shown that it takes no seed and no hash, and is no race. Its line still stands."""
    case = case_of(finding)
    guess = case.best
    if not isinstance(guess.facts, BeginsAt) or guess.cause is Cause.DATA:
        return finding
    unexplained = replace(guess, cause=Cause.UNEXPLAINED, also_fits=())
    return revised(finding, replace(case, hypotheses=(unexplained,)))
