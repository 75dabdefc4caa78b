"""An estimator, a splitter or a function has no `random_state`, or another one in each run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.rng.reasons import Reason
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.estimators import call_around, estimators_in, is_estimator_call, owner_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support, Suspect
from bisect_repro.diagnosis.openings import same_inputs
from bisect_repro.diagnosis.remedy import Remedy, SeedAt
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.events import Phase, Seeding, Stack, Tag
from bisect_repro.trace.facts import Argument, Fact
from bisect_repro.trace.generator_names import NUMPY_GLOBAL
from bisect_repro.trace.notes import Estimator, OwnSeed


def _named(estimator: Estimator) -> str:
    return f"{estimator.name} at {wording.line(estimator.made_at)}" if estimator.made_at else estimator.name


def _pass_a_seed(estimators: list[Estimator]) -> list[str]:
    return [f"Pass random_state=0 to {name}." for name in dict.fromkeys(map(_named, estimators))]


def _lack_a_seed(estimators: list[Estimator]) -> str:
    names = [each.name for each in estimators]
    return f"{wording.listing(names)} {'has' if len(set(names)) == 1 else 'have'} no random_state"


def _seed_remedies(estimators: list[Estimator]) -> tuple[Remedy, ...]:
    """A remedy for each line that makes some of these estimators, since an experiment seeds a whole line."""
    by_line: dict[tuple[str, int], list[str]] = {}
    for each in estimators:
        if each.made_at:
            by_line.setdefault(each.made_at[0][:2], []).append(each.name)
    changes = [SeedAt(line, wording.listing(names)) for line, names in by_line.items()]
    return tuple(Remedy(Cause.RNG, f"random_state=0 for {each.argument_of}", each) for each in changes)


def _blame(hypothesis: Hypothesis, unseeded: list[Estimator]) -> Hypothesis:
    suspects = tuple(Suspect(NUMPY_GLOBAL, each.made_at, Seeding.NEVER) for each in unseeded)
    return replace(
        hypothesis,
        origin=unseeded[0].made_at,
        arose_in=None,
        subject=wording.listing(map(_named, unseeded)),
        remedies=_seed_remedies(unseeded) or hypothesis.remedies,
        suspects=suspects,
        independent=True,
    )


class NoRandomState(NamedTuple):
    call: Pair
    unseeded: list[Estimator]
    generator: str

    def tell(self, symptom: Symptom) -> Story:
        site, names = self.call.a.site, wording.listing(each.name for each in self.unseeded)
        drew = f"With random_state=None, {names} drew from {self.generator} at {wording.line(site.stack)}"
        evidence = [f"{drew}, and nothing in the recording had seeded that generator."]
        if symptom.shape is Shape.SAME_INPUTS:
            evidence.insert(0, same_inputs(symptom))
        return Story(_lack_a_seed(self.unseeded), evidence, _pass_a_seed(self.unseeded))


def as_missing_random_state(runs: Runs, draw: Pair, reason: Reason, hypothesis: Hypothesis) -> Hypothesis:
    """Blame `random_state=None`, if that is why a library drew from a generator with no seed."""
    is_polled = Tag.POLLED in draw.a.site.tags
    is_unseeded = reason.suspect is not None and reason.suspect.seeding is not Seeding.SEEDED
    call = call_around(runs, draw.a) if is_unseeded and (draw.a.site.via or is_polled) else None
    if call is None:
        return hypothesis
    unseeded = [each for each in estimators_in(runs.a, call.a) if each.seed is OwnSeed.MISSING]
    if not is_polled:  # the draws of its members are in their own calls, or were noticed only afterwards
        unseeded = [each for each in unseeded if not each.path] or unseeded
    is_a_librarys_own = call.a.site.library is not None and not any(each.made_at for each in unseeded)
    if not unseeded or is_a_librarys_own:
        return hypothesis
    return _blame(replace(hypothesis, facts=NoRandomState(call, unseeded, reason.generator)), unseeded)


class UnseededInWorkers(NamedTuple):
    unseeded: list[Estimator]

    def tell(self, symptom: Symptom) -> Story:
        workers = symptom.setting(Fact.WORKERS)
        evidence = [
            same_inputs(symptom),
            f"It runs {wording.listing(each.name for each in self.unseeded)} in {workers} workers, with "
            "random_state=None. A global seed does not help there: a worker process does not get it, and threads "
            "share its numbers in no fixed order.",
        ]
        return Story(_lack_a_seed(self.unseeded), evidence, _pass_a_seed(self.unseeded))


@rule(Shape.SAME_INPUTS)
def unseeded_in_workers(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect an estimator with no `random_state` that runs in worker processes.

    What the workers of `n_jobs` draw is not recorded, so only the parameters show that they draw at all.
    """
    call = symptom.event
    if not is_estimator_call(call):
        return
    unseeded = [each for each in estimators_in(symptom.run(), call) if each.in_workers and each.seed is OwnSeed.MISSING]
    if unseeded:
        yield _blame(Hypothesis(Cause.RNG, Support.CONSISTENT, UnseededInWorkers(unseeded)), unseeded)


class OtherRandomState(NamedTuple):
    owner: Estimator
    change: Change

    def tell(self, symptom: Symptom) -> Story:
        evidence = [f"The random_state of {_named(self.owner)} is {wording.both(self.change.a, self.change.b)}."]
        fix = f"Pass the same random_state to {_named(self.owner)} in both runs."
        return Story(f"{self.owner.name} has another random_state in each run", evidence, [fix])


@rule(*AT_A_ROOT)
def other_random_state(symptom: Symptom) -> Iterator[Hypothesis]:
    call = symptom.event
    if not is_estimator_call(call) or symptom.arguments is None:
        return
    if Argument.CLASS in symptom.arguments.names:
        return
    # A loaded one has forgotten how it was fitted.
    if symptom.phase is Phase.USE and len(symptom.arguments.changes) > 1:
        return
    for change in symptom.arguments.changes:
        owner = owner_of(symptom.run(), call, change.name)
        is_seed = change.name.rpartition("__")[2] in (Argument.RANDOM_STATE, Argument.SEED)
        if not is_seed or None in (change.a, change.b) or owner is None or owner.seed is OwnSeed.UNUSED:
            continue
        made_at: Stack = owner.made_at
        yield Hypothesis(
            Cause.RNG,
            Support.OBSERVED,
            OtherRandomState(owner, change),
            origin=made_at,
            subject=_named(owner),
            remedies=_seed_remedies([owner]),
            suspects=(Suspect(f"the random_state of {owner.name}", made_at, Seeding.SEEDED),),
            also_fits=(Cause.CONFIG,) if len(symptom.arguments.changes) > 1 else (),
        )


RULES = (unseeded_in_workers, other_random_state)
