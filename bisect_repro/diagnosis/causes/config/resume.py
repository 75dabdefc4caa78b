"""One run was resumed from a checkpoint that did not restore everything."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.comparison.histories import last_seed, later_seed
from bisect_repro.comparison.joined_steps import makes_updates
from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.config.lost_state import both_values, how_it_went
from bisect_repro.diagnosis.evidence.checkpoints import LOADED_BY, Fate, Loss, fate_of_piece, how_it_was_lost
from bisect_repro.diagnosis.evidence.draws import SuspectDraw, suspect_draws
from bisect_repro.diagnosis.evidence.libraries import in_library
from bisect_repro.diagnosis.evidence.lost_pieces import differing_numbers, is_named_on_the_way, tensors_that_were_read
from bisect_repro.diagnosis.evidence.restoring import last_act
from bisect_repro.diagnosis.evidence.samples import Begins, in_loader
from bisect_repro.diagnosis.evidence.seeding import LostInResume, lost_in_resume
from bisect_repro.diagnosis.evidence.state import NamedState, differing_optimizer_state
from bisect_repro.diagnosis.evidence.work import OTHER, event_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Holds, Kind, Look, Phase, Role, Seeding, Stack

_PARTS = {
    Holds.OPTIMIZER: ("the optimizer's state (its moments and step count)", Topic.RESTORE_OPTIMIZER),
    Holds.SCALER: ("the gradient scaler", Topic.RESTORE_SCALER),
}


def _other_run(symptom: Symptom) -> str:
    return OTHER[symptom.resumed or "B"]


class StateLost(NamedTuple):
    state: NamedState
    loss: Loss | None

    @property
    def part(self) -> str:
        return _PARTS[self.state.holds][0] if self.state.holds in _PARTS else str(self.state)

    def tell(self, symptom: Symptom) -> Story:
        differs = f"{self.state} is not what run {_other_run(symptom)} had at this step"
        evidence = [f"Run {symptom.resumed} was resumed, and {differs}."]
        pieces = [] if self.state.holds is Holds.PARAMETER else tensors_that_were_read(symptom)[:1]
        evidence += [f"At the checkpoint it was in `{piece.path}`." for piece in pieces]
        summary = f"the checkpoint did not restore {self.part}"
        if self.loss:
            how, fix = how_it_went(symptom, self.loss, f"`{pieces[0].path}`" if pieces else self.part)
            return Story(
                summary, [*evidence, how], self._fix(symptom)[:1] if self.loss.fate is Fate.NEVER_SAVED else [fix]
            )
        act = LOADED_BY.get(self.state.holds)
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


@rule(*AT_A_ROOT)
def state_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    state = _lost_state(symptom) if symptom.just_resumed else None
    if state and state.holds is not Holds.GRADIENT:
        of_pieces = (fate_of_piece(symptom, piece) for piece in tensors_that_were_read(symptom))
        facts = StateLost(state, how_it_was_lost(symptom, state) or next(of_pieces, None))
        origin = facts.loss.at if facts.loss else ()
        # One line often loses every weight, and that is one finding.
        subject = f"what passes through {wording.line(origin)}" if origin and state.holds not in _PARTS else facts.part
        yield Hypothesis(Cause.CONFIG, Support.OBSERVED, facts, origin, subject, independent=True)


def _lost_state(symptom: Symptom) -> NamedState | None:
    site = symptom.event.site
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
        return Story(f"the checkpoint did not restore {self.generator}", evidence, self._fix(symptom))

    def _fix(self, symptom: Symptom) -> list[str]:
        if self.seed and self.seed.site.op == Seeding.RESTORED:
            return [
                "Nothing may draw between saving its state and the next step, or between restoring it and that step, "
                "as fetching batches ahead or skipping them does.",
                "Or seed each sample's draws from its epoch and index, so that they need no saved state.",
            ]
        made_at = f" that {wording.line(self.seed.site.stack)} seeds" if self.seed and self.seed.site.stack else ""
        own = f"Save the state of the generator{made_at} in the checkpoint, and restore it."
        is_global = self.generator in symptom.advice.seeds
        return (symptom.advice.fix(Topic.RESTORE, self.generator) if is_global or not made_at else []) or [own]


class RestoredLate(NamedTuple):
    generator: str
    drawn_at: Stack
    restored: Event

    def tell(self, symptom: Symptom) -> Story:
        site = self.restored.site
        library = in_library(symptom.run(), site.library)
        who = f"{wording.release(library)} restores" if library else "it restores"
        evidence = [
            f"Run {symptom.resumed} was resumed, and {who} {self.generator} at {wording.line(site.stack)}. "
            f"By then {wording.line(self.drawn_at)} has already drawn from it, as when batches are fetched ahead."
        ]
        fix = [f"Seed the draws at {wording.line(self.drawn_at)} from the epoch and the sample's index."]
        if library is None:
            fix.insert(0, "Restore the generator before the first batch is fetched.")
        return Story(f"{self.generator} is restored only after the first draws", evidence, fix)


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
        if counts := [each for each in differing_numbers(symptom) if is_named_on_the_way(symptom, each)]:
            evidence.append(f"One step after the checkpoint, {both_values(symptom, counts[0])}.")
        fix = "Save the epoch and the position in it with the checkpoint, and skip the batches already used."
        return Story("the checkpoint did not restore the data position", evidence, [fix])


@rule(*AT_A_ROOT)
def generator_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    if not symptom.resumed:
        return
    for draw in suspect_draws(symptom):
        if lost := lost_in_resume(symptom, draw.pair):
            yield _blame_generator(symptom, draw, lost)


def _blame_generator(symptom: Symptom, draw: SuspectDraw, lost: LostInResume) -> Hypothesis:
    common = Hypothesis(Cause.CONFIG, draw.support, PositionLost(lost.reseeded), link=draw.link, independent=True)
    if lost.reseeded:
        return replace(common, subject="data position")
    generator, resumed = lost.parting.generator, symptom.resumed or "B"
    seed = last_seed(symptom.run(resumed), event_of(draw.pair, resumed))
    own_draw = event_of(draw.pair, resumed)
    if restored := later_seed(symptom.run(resumed), generator, own_draw, Seeding.RESTORED):
        late = RestoredLate(generator, own_draw.site.stack, restored)
        return replace(common, facts=late, origin=own_draw.site.stack, subject=generator)
    facts = GeneratorLost(generator, seed, draw.through_python)
    origin = seed.site.stack if seed else ()
    if seed and seed.site.op == Seeding.RESTORED and seed.site.library:  # the user can change only the draw
        origin = draw.pair.a.site.stack
    return replace(common, facts=facts, origin=origin, subject=generator)


@rule(Shape.FROM_OUTSIDE)
def position_not_restored(symptom: Symptom) -> Iterator[Hypothesis]:
    """The first batch after the resume differs, and no draw can account for it."""
    if not symptom.resumed or not symptom.in_first_step:
        return
    if symptom.state or not makes_updates(symptom.run(symptom.resumed)):
        return
    inside = in_loader(symptom)
    if inside and inside.a.indices and inside.begins is not Begins.IN_SAMPLER:
        return  # both runs fetch the same samples
    if all(draw.support is Support.REMOTE for draw in suspect_draws(symptom)):
        yield Hypothesis(Cause.CONFIG, Support.CONSISTENT, PositionLost(), subject="data position", independent=True)


RULES = (state_not_restored, generator_not_restored, position_not_restored)
