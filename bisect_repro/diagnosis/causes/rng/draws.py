"""A draw that differs is the symptom itself, or feeds it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.rng.estimators import as_missing_random_state
from bisect_repro.diagnosis.causes.rng.history import reason_for
from bisect_repro.diagnosis.causes.rng.reasons import Reason, found_state
from bisect_repro.diagnosis.causes.rng.remedies import remedies_for
from bisect_repro.diagnosis.causes.rng.seeds import seed_fix, seed_remedies, seeded_inside
from bisect_repro.diagnosis.causes.rng.snapshots import reason_for_snapshot
from bisect_repro.diagnosis.evidence.draws import SuspectDraw, differing_worker_draws, has_traced_draw, suspect_draws
from bisect_repro.diagnosis.evidence.needless import is_shuffled_for_prediction, should_not_draw
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.samples import Begins, in_loader
from bisect_repro.diagnosis.evidence.seeding import lost_in_resume
from bisect_repro.diagnosis.hypothesis import Facts, Hypothesis, Story, Support, Suspect
from bisect_repro.diagnosis.openings import after_loader_fix, opening
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, THROUGH_PYTHON, Symptom
from bisect_repro.trace.events import Role, Seeding, Stack, Tag
from bisect_repro.trace.notes import ArgumentMade, WorkerDraw


class DrawDiffers(NamedTuple):
    draw: SuspectDraw
    reason: Reason

    def tell(self, symptom: Symptom) -> Story:
        story, pair = self.reason.facts.tell(symptom), self.draw.pair
        evidence = opening(symptom) if self.draw.through_python else []
        if pair.differing(Role.GENERATOR) and Tag.SNAPSHOT not in pair.a.site.tags:
            evidence.append(found_state(pair, pair.of_role(Role.GENERATOR)[0].name))
        evidence += story.evidence
        if self.draw.link is Link.TRACED:
            evidence.append(f"Going by the variables in your code, its result reaches {wording.line(symptom.stack)}.")
        elif self.draw.link < Link.TRACED:
            evidence.append("The recording does not show where its result goes.")
        if self.reason.suspect:  # a loader's settings decide how often it draws, but explain no missing seed
            return Story(story.summary, evidence, story.fix)
        return Story(story.summary, evidence, [after_loader_fix(symptom, fix) for fix in story.fix])


@rule(*THROUGH_PYTHON)
def draw_differs(symptom: Symptom) -> Iterator[Hypothesis]:
    if should_not_draw(symptom):
        return
    for draw in suspect_draws(symptom):
        if not lost_in_resume(symptom, draw.pair):
            hypothesis = blame_draw(symptom, draw)
            yield _as_needless(symptom, draw, hypothesis) if is_shuffled_for_prediction(symptom) else hypothesis


class ShuffledForPrediction(NamedTuple):
    draw: Facts
    line: Stack

    def tell(self, symptom: Symptom) -> Story:
        story = self.draw.tell(symptom)
        hides = "The run never trains. If its labels are not shuffled too, a seed would only freeze a wrong result."
        fix = f"Turn the shuffling off at {wording.line(self.line)}, as with shuffle=False."
        return Story("the input of a prediction is shuffled", [*story.evidence, hides], [fix])


def _as_needless(symptom: Symptom, draw: SuspectDraw, hypothesis: Hypothesis) -> Hypothesis:
    """A library shuffles because of the line that made its argument."""
    line = draw.pair.a.site.stack
    for argument in symptom.noted.of(ArgumentMade):
        if line and argument.call[:2] == line[0][:2]:
            line = (argument.made_at,)
    return replace(hypothesis, facts=ShuffledForPrediction(hypothesis.facts, line), origin=line, arose_in=None)


def blame_draw(symptom: Symptom, draw: SuspectDraw) -> Hypothesis:
    find_reason = reason_for_snapshot if Tag.SNAPSHOT in draw.pair.a.site.tags else reason_for
    reason = find_reason(symptom.runs, draw.pair)
    suspects = (reason.suspect,) if reason.suspect else ()
    # A library that seeds in a thread of its own does so under no line but the one that started the thread.
    thread = symptom.noted.thread if reason.arose_in else None
    hypothesis = Hypothesis(
        Cause.RNG,
        draw.support,
        DrawDiffers(draw, reason),
        origin=reason.origin or (thread.stack if thread else ()),
        arose_in=reason.arose_in,
        subject=reason.generator,
        remedies=remedies_for(symptom, reason),
        suspects=suspects,
        link=draw.link,
        partial=reason.partial,
        independent=bool(suspects),
    )
    return as_missing_random_state(symptom.runs, draw.pair, reason, hypothesis)


class DrawnInWorker(NamedTuple):
    draw: WorkerDraw

    def tell(self, symptom: Symptom) -> Story:
        draw = self.draw
        found = f"the draw at {wording.line(draw.stack)} found {draw.generator} in a different state in each run"
        evidence = [*opening(symptom), f"In a loader worker, {found}.", _how_it_was_seeded(draw)]
        how = "was given no seed" if draw.seeding in (Seeding.ENTROPY, Seeding.NEVER) else "differs"
        evidence += seeded_inside(symptom, draw.seeded_in)
        made_at = draw.seeded_at if draw.seeding is Seeding.ENTROPY else ()
        is_librarys_own = draw.generator not in symptom.advice.seeds
        fix = seed_fix(symptom, draw.generator, made_at, draw.seeded_in if is_librarys_own else None)
        return Story(f"{draw.generator} in a loader worker {how}", evidence, fix)


def _how_it_was_seeded(draw: WorkerDraw) -> str:
    where = f" at {wording.line(draw.seeded_at)}" if draw.seeded_at else ""
    if draw.seeding is Seeding.ENTROPY:
        return f"It took its seed from the operating system{where}."
    return f"It was {draw.seeding}{where}."


@rule(*AT_A_ROOT)
def draw_in_worker_differs(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect each generator that a loader's worker found in another state.

    A worker exists to make the batches, so what it draws is taken to go into them.
    """
    draws = differing_worker_draws(symptom)
    # Workers take their seeds from the loader, so a differing draw there is also why theirs differ.
    seeded_by_loader = bool(draws) and has_traced_draw(symptom)
    inside = in_loader(symptom)
    if inside and inside.begins is Begins.IN_SAMPLER:  # other samples make other draws
        return
    for draw in draws:
        is_at_the_stage = inside is not None and _is_within(draw, inside.stack)
        suspects = (Suspect(draw.generator, draw.seeded_at, draw.seeding),)
        yield Hypothesis(
            Cause.RNG,
            Support.GUESSED if seeded_by_loader else Support.CONSISTENT,
            DrawnInWorker(draw),
            origin=draw.seeded_at or draw.stack,
            arose_in=draw.seeded_in if draw.seeded_at else None,
            subject=draw.generator,
            remedies=seed_remedies(symptom, suspects, draw.seeded_in),
            suspects=suspects,
            link=Link.SAME_LINE if is_at_the_stage else Link.NONE,
            independent=True,
        )


def _is_within(draw: WorkerDraw, function: Stack) -> bool:
    """Whether a draw was made in the function that a line belongs to."""
    return bool(function) and any(
        (frame.file, frame.function) == (function[0].file, function[0].function) for frame in draw.stack
    )


RULES = (draw_differs, draw_in_worker_differs)
