"""Tests a finding by removing it. Credit goes only to the remedies that turn out to be needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of, revised
from bisect_repro.diagnosis.edits import AddCode
from bisect_repro.diagnosis.evidence.through_python import origin_of
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import Paste, Remedy, Rewrite
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.diagnosis.wording import count, listing, op_at
from bisect_repro.errors import RunError
from bisect_repro.experiments.bench import Extent
from bisect_repro.experiments.patch import as_patched
from bisect_repro.experiments.remedies import general_remedies, guesses_for, remedies_in_order
from bisect_repro.experiments.trials import Trial, Trials

_RUNS_TO_BACK_A_GUESS = 3
_NOTHING_HELPED = "The usual fix did not help. Apply it in the process or the thread where the difference begins."
# For a cause that no rule had proposed.
_SUMMARIES = {
    Cause.HASH_ORDER: "the run depends on the string hash seed",
    Cause.RNG: "a generator that was not observed is unseeded",
    Cause.ATOMIC_REDUCTION: "a kernel adds or writes in no fixed order",
}


class FoundByTrying(NamedTuple):
    """A cause that only its remedy has shown."""

    remedy: Remedy
    earlier: Hypothesis  # what led before the experiment

    def tell(self, symptom: Symptom) -> Story:
        evidence = list(self.earlier.facts.tell(symptom).evidence[:1])
        if self.earlier.cause not in (Cause.UNEXPLAINED, self.remedy.cause) and not origin_of(symptom):
            evidence.append(f"The captures alone suggested {self.earlier.cause}.")
        return Story(self.remedy.shows.summary if self.remedy.shows else _SUMMARIES[self.remedy.cause], evidence)


@dataclass(frozen=True)
class Proof:
    findings: list[Finding]
    remedies: list[Remedy]
    trial: Trial | None  # with the remedies applied, or None if nothing removed the finding


class Blame(NamedTuple):
    finding: Finding
    trial: Trial  # in which it was found

    @property
    def key(self) -> tuple[object, ...]:
        return self.finding.cause, self.finding.subject, self.finding.origin, tuple(self.finding.suspects)


def keeps_clearing(trials: Trials, remedies: list[Remedy], cleared: Trial, clears: Callable[[Trial], bool]) -> bool:
    """Whether a guessed remedy works in several more runs. A fault with few outcomes often repeats by luck."""
    why = "make sure that this was no luck"
    return all(
        clears(trials.run(cleared.extent, remedies, why, against=cleared.first)) for _ in range(_RUNS_TO_BACK_A_GUESS)
    )


class Prover:
    def __init__(
        self,
        trials: Trials,
        applied: list[Remedy],
        found_in: Trial,
        finding: Finding,
        tried: set[Remedy] | None = None,
        extent: Extent | None = None,
    ) -> None:
        """`tried` are the remedies that are not to be tried again. More are added to it.

        The trials have the `extent` of the one in which the finding was made, unless another is given.
        """
        self._extent = replace(extent or found_in.extent, lines=None)
        self._trials = trials
        self._applied = applied
        self._first = Blame(finding, found_in)
        self._blamed = self._first
        self._advice = found_in.advice()
        self._tried = set() if tried is None else tried
        self._tried.update(applied)
        self._failed: set[Remedy] = set(applied)
        # Causes can meet in one tensor, so a remedy that changes what is blamed stays on while others are tried.
        self._kept: dict[Remedy, Blame] = {}
        self._forms: dict[Remedy, Remedy] = {}  # each remedy, as it had to be applied in order to take effect
        self._failures: list[str] = []
        self._break_the_script: set[Remedy] = set()

    def prove(self) -> Proof:
        return self.try_fixes_at_the_line() or self.try_general_fixes() or self.unproven()

    def try_fixes_at_the_line(self) -> Proof | None:
        return self._try_the_patch() or self._try_own_remedies() or self._try_together()

    def try_general_fixes(self) -> Proof | None:
        return self._try_general_remedies() or self._try_guesses()

    def _try_the_patch(self) -> Proof | None:
        """Try the first remedy as the edit that a patch would make. If that helps, the same runs prove both."""
        bench, finding = self._trials.bench, self._first.finding
        remedy = self._next_remedy() if bench.wants_patch else None
        patched = remedy and as_patched(remedy, finding, bench.sources)
        if remedy is None or patched is None or remedy not in finding.remedies:
            return None
        try:
            trial = self._trials.run(self._extent, [*self._applied, patched], f"try {patched.name}")
        except RunError:
            bench.say("  the script failed")
            return None
        if not (self._clears(trial) and trial.shows_effect_of(patched, finding)):
            return None
        self._forms[remedy] = patched
        return self._credit([remedy], trial, certain=True)

    def _try_own_remedies(self) -> Proof | None:
        while remedy := self._next_remedy():
            self._tried.add(remedy)
            trial = self._try_in_force(remedy)
            if trial is None:
                continue
            if self._clears(trial):
                proof = self._credit([remedy], trial, certain=not self._kept)
                if proof.trial or remedy in self._blamed.finding.remedies:
                    return proof
                continue  # a guess that agreed by luck
            now = Blame(trial.finding, trial) if trial.finding else None
            if now and self._blames_another(now):
                self._kept[remedy], self._blamed = self._blamed, now
                self._failed.add(remedy)
                # A seed that seemed to fail may have been hidden by the cause that is now out of the way.
                self._tried -= self._forms.keys() - self._failed - self._break_the_script
                continue
            self._failures.append(f"It remained with {remedy.name}.")
            if not self._may_have_missed_its_generator(remedy):
                self._failed.add(remedy)
        return None

    def _blames_another(self, now: Blame) -> bool:
        """A trial without the statements knows no better than they did. It can only clear one of their suspects."""
        before = self._blamed.finding
        if before.statement:
            return bool(now.finding.suspects) and set(now.finding.suspects) < set(before.suspects)
        return now.key != self._blamed.key

    def _next_remedy(self) -> Remedy | None:
        self._blamed = self._rethought(self._blamed)
        return next((each for each in remedies_in_order(self._blamed.finding) if each not in self._tried), None)

    def _try_together(self) -> Proof | None:
        """One statement may need both a seed and one worker, or have two generators."""
        failed = [each for each in self._forms if each not in self._break_the_script]
        if len(failed) < 2 or not self._blamed.finding.statement:
            return None
        trial = self._try(failed, "try those together")
        proof = self._credit(failed, trial, certain=False) if trial and self._clears(trial) else None
        return proof if proof and proof.trial else None

    def _rethought(self, blame: Blame) -> Blame:
        """A blame in the light of the remedies that have failed."""
        finding = blame.finding
        if self._failed.isdisjoint(finding.remedies):
            return blame
        return blame._replace(finding=revised(finding, case_of(finding).with_failed(self._failed)))

    def _may_have_missed_its_generator(self, remedy: Remedy) -> bool:
        """Whether a seed that failed may never have reached its generator, which would else not be blamed again."""
        is_watched = bool(self._blamed.finding.suspects) or isinstance(remedy.change, Rewrite)
        return remedy.cause is Cause.RNG and is_watched

    def _try_general_remedies(self) -> Proof | None:
        for remedy in general_remedies(self._blamed.finding, self._advice):
            trial = None if remedy in self._tried else self._try_in_force(remedy)
            if trial and self._clears(trial):
                return self._credit([remedy], trial, certain=False)
            if trial:
                self._failures.append(f"It remained with {remedy.name}.")
        return None

    def _try_guesses(self) -> Proof | None:
        in_force = (*self._applied, *self._kept)
        guesses = [guess for guess in guesses_for(self._blamed.finding, self._advice) if guess not in in_force]
        if not guesses:
            return None
        trial = self._try([*self._kept, *guesses], "try fixing the hash seed and every global seed")
        if trial and self._clears(trial):
            return self._credit(guesses, trial, certain=False)
        if trial:
            self._failures.append("It remained with the hash seed and every global seed fixed.")
        return None

    def unproven(self) -> Proof:
        last = self._blamed.finding.saying(*self._failures)
        in_vain = {line for form in self._forms.values() if form not in self._kept for line in form.advice()}
        if not in_vain.isdisjoint(last.fix):
            last = replace(last, fix=[line for line in last.fix if line not in in_vain] or [_NOTHING_HELPED])
        first_stands = bool(self._kept) and self._rethought(self._first).key == self._first.key
        return Proof([self._first.finding, last] if first_stands else [last], [], None)

    def _try_in_force(self, remedy: Remedy) -> Trial | None:
        """Try each form of a remedy until one is seen to take effect. None if none is, or the script fails."""
        for form in self._forms_of(remedy):
            self._forms[remedy] = form
            trial = self._try([*self._kept, remedy], f"try {form.name}")
            if trial is None or trial.shows_effect_of(form, self._blamed.finding):
                return trial
            self._failures.append(f"Trying {form.name} showed nothing, because the script overrides it.")
            self._trials.bench.say("  that shows nothing, because the script overrides it")
        return None

    def _forms_of(self, remedy: Remedy) -> list[Remedy]:
        """The ways to apply a remedy, in the order in which to try them.

        A setting at the top of the script would be undone by the script's own, or by a library's.
        """
        sources, change = self._trials.bench.sources, remedy.change
        if isinstance(change, Rewrite):
            return [remedy] if sources.can_make(change.edit) else []
        if not (isinstance(change, Paste) and remedy.effect):
            return [remedy]
        own_lines, stack = sources.own_settings(change.statements), self._blamed.finding.stack
        if not (own_lines and stack):
            return [remedy, remedy.held()]
        where = listing(f"{file}:{line}" for file, line in own_lines)
        edit = AddCode(stack[-1][:2], change.snippet.code, is_setting=True)
        advice = f"Replace the script's own setting at {where} with: {'; '.join(change.statements)}"
        return [replace(remedy, name=f"{remedy.name} at {where}", change=Rewrite(edit, advice)), remedy.held()]

    def _try(self, remedies: list[Remedy], why: str) -> Trial | None:
        forms = [self._forms.get(remedy, remedy) for remedy in remedies]
        try:
            return self._trials.run(self._extent, [*self._applied, *forms], why)
        except RunError as error:  # deterministic mode, for one, raises for an op that has no such kernel
            name = forms[-1].name if forms else "no remedy"
            self._failures.append(f"With {name} the script failed: {error.last_line}")
            self._break_the_script.update(remedies[-1:])
            self._trials.bench.say("  the script failed")
            return None

    def _clears(self, trial: Trial) -> bool:
        return trial.clears(self._first.finding, self._first.trial)

    def _credit(self, latest: list[Remedy], trial: Trial, *, certain: bool) -> Proof:
        """Prove the findings of the remedies that cleared the difference, less any that were not needed.

        It is `certain` which remedy helped if only one was in force.
        """
        candidates = self._kept | dict.fromkeys(latest, self._blamed)
        needed = list(candidates)
        if not certain:
            needed, trial = self._leave_each_out(needed, trial)
        if not needed:
            note = "It did not recur, with or without a remedy, so it is rare or depends on something outside."
            return Proof([self._first.finding.saying(note)], [], None)
        forms = [self._forms.get(remedy, remedy) for remedy in needed]
        has_a_guess = any(remedy not in candidates[remedy].finding.remedies for remedy in needed)
        if has_a_guess and not keeps_clearing(self._trials, [*self._applied, *forms], trial, self._clears):
            self._failures.append(f"With {listing(form.name for form in forms)}, some runs agreed and others did not.")
            return self.unproven()
        return Proof([self._proven(candidates[remedy], remedy, trial) for remedy in needed], forms, trial)

    def _leave_each_out(self, candidates: list[Remedy], cleared: Trial) -> tuple[list[Remedy], Trial]:
        """The remedies that are needed, and a trial that cleared the difference with only those."""
        needed = candidates
        for remedy in candidates:
            rest = [other for other in needed if other != remedy]
            if self._is_known_to_fail(rest):
                continue
            without = self._try(rest, f"see whether {remedy.name} is needed")
            if without and self._clears(without):
                needed, cleared = rest, without
        return needed, cleared

    def _is_known_to_fail(self, remedies: list[Remedy]) -> bool:
        return bool(remedies) and remedies == list(self._kept)[: len(remedies)]

    def _proven(self, blame: Blame, remedy: Remedy, trial: Trial) -> Finding:
        finding, form = blame.finding, self._forms.get(remedy, remedy)
        case = case_of(finding)
        if remedy in finding.remedies:
            hypothesis = case.behind(remedy)
        else:
            hypothesis = Hypothesis(
                remedy.cause,
                Support.TESTED,
                FoundByTrying(remedy, case.best),
                origin=remedy.shows.origin if remedy.shows else (),
                subject=remedy.name,
                any_size=remedy.shows is not None,
                shown_at=case.best.shown_at,
            )
        proven = revised(finding, case.with_proof_of(hypothesis))
        shown = f"With {form.name}, {op_at(proven.op, proven.stack)} agrees in {count(trial.runs, 'run')}."
        cost = [remedy.shows.cost] if remedy.shows and remedy.shows.cost else []
        return replace(proven.saying(shown), fix=[*form.by_hand.advice(), *cost])
