"""Follows a differing draw back to its generator's seeding."""

from typing import NamedTuple

from bisect_repro.comparison.histories import Parting, find_parting
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Tracer
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import Kind, Role, Seeding, Tag


class LostInResume(NamedTuple):
    """A generator that the resumed run does not have in the state that the other run had reached."""

    parting: Parting
    reseeded: Pair | None = None  # the seedings, if each run seeded it anew with another number


def parting_of(runs: Runs, draw: Pair) -> Parting:
    return find_parting(runs, draw, draw.differing(Role.GENERATOR)[0])


def seeds_of(parting: Parting) -> Pair | None:
    """The last seeding in each run, if the histories have been apart ever since."""
    if parting.a.seed and parting.b.seed:
        return Pair(parting.a.seed, parting.b.seed)
    return None


def draw_behind_seed(runs: Runs, seeds: Pair) -> Pair | None:
    """The differing draw that gave these seeds. A loader seeds its sampler so, and scripts do it too."""
    wanted = [(values.a.digest, values.b.digest) for values in seeds.differing(Role.SCALAR)]
    for earlier in runs.pairs(seeds.a.step, Kind.OP, Kind.DRAW, differing=True):
        if earlier.a.index > seeds.a.index:
            break
        on_the_same_line = earlier.kind is Kind.DRAW and earlier.a.site.stack == seeds.a.site.stack
        if on_the_same_line and earlier.differing(Role.GENERATOR):
            return earlier
        if any([(out.a.digest, out.b.digest)] == wanted for out in earlier.of_role(Role.OUTPUT)):
            drawn = (root.pair for root in Tracer(runs).roots(earlier) if root.pair.differing(Role.GENERATOR))
            return next(drawn, None)
    return None


def lost_in_resume(symptom: Symptom, draw: Pair) -> LostInResume | None:
    """Whether the resume is why this draw differs."""
    if not symptom.resumed or not draw.differing(Role.GENERATOR):
        return None
    parting = parting_of(symptom.runs, draw)
    if Tag.SNAPSHOT in draw.a.site.tags:
        return LostInResume(parting)
    if _began_before_resume(symptom, parting) and not _unseeded_in_both(parting):
        return LostInResume(parting)
    seeds = seeds_of(parting)
    if seeds is None or not seeds.differing(Role.SCALAR):
        return None
    if parent := draw_behind_seed(symptom.runs, seeds):
        return lost_in_resume(symptom, parent)
    return LostInResume(parting, reseeded=seeds)


def _began_before_resume(symptom: Symptom, parting: Parting) -> bool:
    """Whether the run that was not resumed had used the generator since before the checkpoint."""
    history = parting.a if symptom.resumed == "B" else parting.b
    earliest = [event for event in (history.seed, *history.draws[:1]) if event]
    return any(event.step < abs(symptom.runs.offset) for event in earliest)


def _unseeded_in_both(parting: Parting) -> bool:
    seeds = seeds_of(parting)
    return seeds is not None and {seeds.a.site.op, seeds.b.site.op} <= {Seeding.NEVER, Seeding.ENTROPY}
