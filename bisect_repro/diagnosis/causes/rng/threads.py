"""Threads that share one generator get its numbers in the order in which they happen to ask."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.causes.rng.seeds import (
    adapters_seed_fix,
    seed_fix,
    seed_remedies,
    seeded_inside,
    source_of_entropy,
)
from bisect_repro.diagnosis.edits import OwnGenerator
from bisect_repro.diagnosis.evidence.draws import suspect_draws
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.through_python import entry_points, link_to
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support, Suspect
from bisect_repro.diagnosis.openings import opening
from bisect_repro.diagnosis.remedy import Remedy, rewrite
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Kind, Role, Seeding, Stack
from bisect_repro.trace.notes import ThreadDraw


class SharedByThreads(NamedTuple):
    in_thread: ThreadDraw
    other: Stack  # where a second thread draws from it

    def remedies(self) -> tuple[Remedy, ...]:
        stack = self.in_thread.stack
        if not stack:
            return ()
        name = f"a seeded generator of its own for the thread at {wording.line(stack)}"
        advice = f"Give the thread at {wording.line(stack)} a seeded generator of its own."
        return (rewrite(Cause.RNG, name, OwnGenerator(stack[0][:2], whole_function=True), advice),)

    def tell(self, symptom: Symptom) -> Story:
        generator, line = self.in_thread.generator, wording.line(self.in_thread.stack)
        evidence = [
            f"One thread uses it at {line}, and another at {wording.line(self.other)}. "
            "Which of them gets which numbers depends on timing, even with a seed."
        ]
        fix = f"Give the thread at {line} a seeded generator of its own, or one for each item of work."
        return Story(f"threads share {generator}", evidence, [fix])


def draws_in_other_threads(runs: Runs, generator: str) -> list[ThreadDraw]:
    noted = (*runs.a.noted.thread_draws, *runs.b.noted.thread_draws)
    return [draw for draw in noted if draw.generator == generator and draw.also_in_recorded_thread]


class RaceFeedsData(NamedTuple):
    race: SharedByThreads

    def tell(self, symptom: Symptom) -> Story:
        story = self.race.tell(symptom)
        return story._replace(evidence=[*opening(symptom), *story.evidence])


@rule(Shape.FROM_OUTSIDE)
def other_threads_race(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect two unrecorded threads that share a seeded generator, when the data differs.

    A pool that prepares the data may race within itself, where no recorded draw shows it.
    """
    if any(draw.support > Support.REMOTE for draw in suspect_draws(symptom)):
        return
    first_by_stream: dict[int, ThreadDraw] = {}
    for draw in symptom.noted.thread_draws:
        first = first_by_stream.setdefault(draw.stream, draw)
        if first.thread != draw.thread and draw.seeding not in (Seeding.NEVER, Seeding.ENTROPY):
            race = SharedByThreads(first, draw.stack)
            yield Hypothesis(
                Cause.RNG,
                Support.GUESSED,
                RaceFeedsData(race),
                first.stack,
                first.generator,
                race.remedies(),
                link=Link.TRACED,
            )
            return


@rule(*AT_A_ROOT)
def race_within_a_loop(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect another thread that uses the same generator as a draw which feeds the data or an argument.

    A draw, or a loop of them, is one event with the state before it began. Another thread may cut in after that.
    """
    runs, root = symptom.runs, symptom.event
    if symptom.shape not in (Shape.FROM_OUTSIDE, Shape.OTHER_ARGUMENT) or not runs.a.noted.thread_draws:
        return
    if any(draw.support > Support.REMOTE for draw in suspect_draws(symptom)):
        return
    for own in runs.a.events(root.step, Kind.DRAW):
        states = own.of_role(Role.GENERATOR)
        if not states or own.index >= root.index:
            continue
        generator = states[0].slot.name
        rivals = draws_in_other_threads(runs, generator)
        if rivals and link_to(symptom, own.site.stack, entry_points(symptom)) >= Link.TRACED:
            race = SharedByThreads(rivals[0], own.site.stack)
            yield Hypothesis(
                Cause.RNG,
                Support.GUESSED,
                RaceFeedsData(race),
                rivals[0].stack,
                generator,
                race.remedies(),
                link=Link.TRACED,
            )
            return


class UnseededInThread(NamedTuple):
    draw: ThreadDraw

    def tell(self, symptom: Symptom) -> Story:
        draw = self.draw
        made_at = draw.seeded_at if draw.seeding is Seeding.ENTROPY else ()
        via = draw.seed.via
        seeding = source_of_entropy(symptom, via, wording.line(made_at)) if made_at else ["Nothing seeded it."]
        drew = f"Another thread draws from {draw.generator} at {wording.line(draw.stack)}."
        evidence = [*opening(symptom), drew, *seeding, *seeded_inside(symptom, draw.seeded_in)]
        fix = adapters_seed_fix(symptom, via, made_at) or seed_fix(symptom, draw.generator, made_at, draw.seeded_in)
        return Story(f"{draw.generator} in another thread was given no seed", evidence, fix)


@rule(Shape.FROM_OUTSIDE, Shape.OTHER_OUTPUT)
def unseeded_in_other_thread(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect an unseeded generator in an unrecorded thread, when the data differs.

    A thread that prepares the data has no recording, and what it draws reaches the model through a queue.
    """
    for draw in {draw.stream: draw for draw in reversed(symptom.noted.thread_draws)}.values():
        if draw.seeding not in (Seeding.NEVER, Seeding.ENTROPY):
            continue
        link = link_to(symptom, draw.stack, entry_points(symptom))
        if link < Link.UNKNOWN:
            continue
        suspects = (Suspect(draw.generator, draw.seeded_at, draw.seeding, draw.seed.via),)
        yield Hypothesis(
            Cause.RNG,
            Support.GUESSED,
            UnseededInThread(draw),
            origin=draw.seeded_at or draw.stack,
            subject=draw.generator,
            remedies=seed_remedies(symptom, suspects, draw.seeded_in),
            suspects=suspects,
            link=link.by_names_alone,
            sign=Sign.UNSEEDED_THREAD if link >= Link.TRACED else Sign.USUAL,
            independent=True,
        )


RULES = (other_threads_race, race_within_a_loop, unseeded_in_other_thread)
