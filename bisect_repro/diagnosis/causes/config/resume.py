"""One run was resumed from a checkpoint that did not restore everything."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.draws import SuspectDraw, suspect_draws
from bisect_repro.diagnosis.evidence.restoring import last_act
from bisect_repro.diagnosis.evidence.seeding import LostInResume, lost_in_resume
from bisect_repro.diagnosis.evidence.state import NamedState, differing_optimizer_state
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Holds, Kind, Look, Phase, Role, Seeding, Stack
from bisect_repro.trace.notes import Act

_PARTS = {
    Holds.OPTIMIZER: ("the optimizer's state (its moments and step count)", Topic.RESTORE_OPTIMIZER),
    Holds.SCALER: ("the gradient scaler", Topic.RESTORE_SCALER),
}
_LOADED_BY = {Holds.OPTIMIZER: Act.OPTIMIZER_LOADED, Holds.PARAMETER: Act.MODEL_LOADED}


def _other_run(symptom: Symptom) -> str:
    return OTHER[symptom.resumed or "B"]


class StateLost(NamedTuple):
    state: NamedState

    @property
    def part(self) -> str:
        return _PARTS[self.state.holds][0] if self.state.holds in _PARTS else str(self.state)

    def tell(self, symptom: Symptom) -> Story:
        differs = f"{self.state} is not what run {_other_run(symptom)} had at this step"
        evidence = [f"Run {symptom.resumed} was resumed, and {differs}."]
        summary = f"the checkpoint did not restore {self.part}"
        act = _LOADED_BY.get(self.state.holds)
        if loaded := last_act(symptom, act) if act else None:
            line = wording.line(loaded.stack)
            evidence.append(f"It does load a state dict at {line}, so that lacks these values or they changed since.")
            fix = f"Check that what {line} loads holds {self.state.name} in its own dtype, as it was after the update."
            return Story(summary, evidence, [fix, "Check too that nothing rebuilds or converts it after that line."])
        return Story(summary, evidence, self._fix(symptom))

    def _fix(self, symptom: Symptom) -> list[str]:
        name = self.state.name
        if symptom.by_hand:
            return [f"Save {name} in the checkpoint, and load it."]
        topic = _PARTS[self.state.holds][1] if self.state.holds in _PARTS else Topic.RESTORE_STATE
        general = f"Save {name} in the checkpoint and load it. A tensor joins state_dict() if it is a buffer."
        return symptom.advice.fix(topic) or [general]


def state_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    state = _lost_state(symptom) if symptom.just_resumed else None
    if state and state.holds is not Holds.GRADIENT:
        facts = StateLost(state)
        yield Hypothesis(Cause.CONFIG, Support.OBSERVED, facts, subject=facts.part, independent=True)


def _lost_state(symptom: Symptom) -> NamedState | None:
    site = symptom.pair.a.site
    if symptom.by_hand:
        return symptom.state if site.op == Look.MODEL else None
    if site.phase is Phase.OPTIMIZER and (moment := differing_optimizer_state(symptom.look(Look.OPTIMIZER))):
        return moment
    if symptom.state or site.kind is not Kind.LOSS:
        return symptom.state
    scaler = symptom.look(Look.SCALER)
    return NamedState("scale", Holds.SCALER) if scaler and scaler.differing(Role.OUTPUT) else None


class GeneratorLost(NamedTuple):
    generator: str
    seed: Event | None  # its last seeding in the resumed run
    through_python: bool

    def tell(self, symptom: Symptom) -> Story:
        evidence = opening(symptom) if self.through_python else []
        differs = f"{self.generator} is not in the state that run {_other_run(symptom)} had at this step"
        evidence.append(f"Run {symptom.resumed} was resumed, and {differs}.")
        if self.seed:
            evidence += _how_it_was_seeded(self.seed)
        fix = symptom.advice.fix(Topic.RESTORE, self.generator)
        return Story(f"the checkpoint did not restore {self.generator}", evidence, fix)


def _how_it_was_seeded(seed: Event) -> list[str]:
    site = seed.site
    if site.op == Seeding.RESTORED:
        return [f"It was restored at {wording.line(site.stack)}, but to a state from another moment."]
    if not site.stack:
        return []
    return [f"It was last {site.op} at {wording.line(site.stack)}, and its random state was not restored after that."]


class PositionLost(NamedTuple):
    seeds: Pair | None = None  # a sampler's, which it takes from the epoch or the batch number

    def tell(self, symptom: Symptom) -> Story:
        evidence = opening(symptom) if symptom.shape is Shape.FROM_OUTSIDE else []
        if self.seeds:
            evidence.append(wording.seeded_with(self.seeds))
        elsewhere = "its data position is not where the other run was at this step"
        evidence.append(f"Run {symptom.resumed} was resumed, and {elsewhere}.")
        fix = "Save the epoch and the position in it with the checkpoint, and skip the batches already used."
        return Story("the checkpoint did not restore the data position", evidence, [fix])


def generator_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    for draw in suspect_draws(symptom) if symptom.resumed else ():
        if lost := lost_in_resume(symptom, draw.pair):
            yield _blame_generator(symptom, draw, lost)


def _blame_generator(symptom: Symptom, draw: SuspectDraw, lost: LostInResume) -> Hypothesis:
    common = Hypothesis(
        Cause.CONFIG, draw.support, PositionLost(lost.reseeded), closeness=draw.link.closeness, independent=True
    )
    if lost.reseeded:
        return replace(common, subject="data position")
    generator = lost.parting.generator
    seed = (lost.parting.a if symptom.resumed == "A" else lost.parting.b).seed
    facts = GeneratorLost(generator, seed, draw.through_python)
    return replace(common, facts=facts, origin=seed.site.stack if seed else (), subject=generator)


def position_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    """The first batch after the resume differs, and no draw can account for it."""
    if not symptom.resumed or symptom.pair.a.step != symptom.runs.steps[0]:
        return
    if symptom.shape is not Shape.FROM_OUTSIDE or symptom.state:
        return
    if all(draw.support is Support.REMOTE for draw in suspect_draws(symptom)):
        yield Hypothesis(Cause.CONFIG, Support.CONSISTENT, PositionLost(), subject="data position", independent=True)


class NumberLost(NamedTuple):
    stack: Stack

    def tell(self, symptom: Symptom) -> Story:
        resumed = f"Run {symptom.resumed} was resumed just before. A state dict holds no plain Python number."
        fix = f"If the value at {wording.line(self.stack)} comes from a counter, save that counter and load it too."
        return Story("a plain number differs after the resume", [*opening(symptom), resumed], [fix])


def number_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    """A warm-up or an average's decay is often computed from a count that is kept in Python."""
    arguments = symptom.arguments
    if arguments is None or not symptom.just_resumed or symptom.shape is not Shape.OTHER_ARGUMENT:
        return
    if arguments.work.differing(Role.SCALAR) and not symptom.by_hand:
        stack = arguments.work.a.site.stack
        yield Hypothesis(Cause.CONFIG, Support.GUESSED, NumberLost(stack), stack, arguments.names[0], closeness=-1)


RULES = (state_not_restored, generator_not_restored, position_not_restored, number_not_restored)
