"""Finds out from a generator's history why its state differs at a draw."""

from bisect_repro.comparison.histories import Parting, later_seed
from bisect_repro.comparison.keys import place_key
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis.causes.rng import reasons
from bisect_repro.diagnosis.causes.rng.reasons import Reason
from bisect_repro.diagnosis.causes.rng.threads import SharedByThreads, draws_in_other_threads
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.seeding import draw_behind_seed, parting_of, seeds_of
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Facts, Suspect
from bisect_repro.trace.events import Role, Seeding


def reason_for(runs: Runs, draw: Pair) -> Reason:
    if not draw.differing(Role.GENERATOR):  # a poll found that it had moved by different amounts
        generator = draw.of_role(Role.GENERATOR)[0].name
        return Reason(reasons.MovedApartBetweenLooks(generator, draw.a), generator)
    parting = parting_of(runs, draw)
    seeds = seeds_of(parting)
    if seeds is None or _are_the_same_seeding(seeds):
        return _shifted(runs, parting, draw)
    return _seeded_in_one_run(runs, parting.generator, seeds) or _seeded_apart(runs, draw, parting, seeds)


def _are_the_same_seeding(seeds: Pair) -> bool:
    a, b = seeds.a, seeds.b
    if a.site.op != Seeding.SEEDED or a.step != b.step or place_key(a.site) != place_key(b.site):
        return False
    return bool(seeds.of_role(Role.SCALAR)) and not seeds.differing(Role.SCALAR)


def _seeded_in_one_run(runs: Runs, generator: str, seeds: Pair) -> Reason | None:
    for side, seed, others in (("A", seeds.a, seeds.b), ("B", seeds.b, seeds.a)):
        by_the_user = seed.site.op in (Seeding.SEEDED, Seeding.RESTORED) and seed.site.stack
        if not by_the_user or not work.is_extra(runs, side, seed):
            continue
        # If each run has a seeding of its own in one step, they are the same seeding on two lines.
        if seed.step > others.step or not work.is_extra(runs, OTHER[side], others):
            return Reason(reasons.SeededInOneRun(generator, side, seed), generator, seed.site.stack)
    return None


def _seeded_apart(runs: Runs, draw: Pair, parting: Parting, seeds: Pair) -> Reason:
    generator = parting.generator
    by_kind = {seed.site.op: seed for seed in (seeds.b, seeds.a)}
    if Seeding.NEVER in by_kind:
        return _unseeded(runs, draw, parting, seeds)
    if Seeding.ENTROPY in by_kind:
        site = by_kind[Seeding.ENTROPY].site
        suspect = Suspect(generator, site.stack, Seeding.ENTROPY, site.via)
        facts = reasons.FromEntropy(generator, site.stack, site.library, site.via)
        return Reason(facts, generator, site.stack, suspect, arose_in=site.library)
    if Seeding.UNKNOWN in by_kind:
        suspect = Suspect(generator, (), Seeding.UNKNOWN)
        return Reason(reasons.NotSeededInCapture(generator, seeds), generator, (), suspect)
    if Seeding.RESTORED in by_kind:
        stack = by_kind[Seeding.RESTORED].site.stack
        return Reason(reasons.RestoredApart(generator, stack), generator, stack)
    if parent := draw_behind_seed(runs, seeds):
        reason = reason_for(runs, parent)
        return reason._replace(facts=reasons.SeedWasDrawn(seeds, parent, reason))
    site = seeds.a.site
    suspect = Suspect(generator, site.stack, Seeding.SEEDED)
    return Reason(reasons.SeededDifferently(generator, seeds), generator, site.stack, suspect, arose_in=site.library)


def _unseeded(runs: Runs, draw: Pair, parting: Parting, seeds: Pair) -> Reason:
    generator = parting.generator
    side = "A" if seeds.a.site.op == Seeding.NEVER else "B"
    own_draw, earlier_draws = work.event_of(draw, side), dict(parting.sides())[side].draws
    facts: Facts
    if restored_at := work.event_of(seeds, side).site.stack:
        facts = reasons.SeedUndone(generator, restored_at)
    elif seed := later_seed(runs.side(side), generator, own_draw):
        facts = reasons.SeededLate(generator, seed, earlier_draws[0] if earlier_draws else own_draw)
    else:
        in_both = seeds.a.site.op == seeds.b.site.op
        facts = reasons.NeverSeeded(generator, None if in_both else side)
    suspect = Suspect(generator, (), Seeding.NEVER)
    return Reason(facts, generator, own_draw.site.stack, suspect, arose_in=own_draw.site.library)


def _shifted(runs: Runs, parting: Parting, differing: Pair) -> Reason:
    """Find what moved a generator apart, given that both runs once had it in the same state."""
    generator = parting.generator
    for side, history in parting.sides():
        for draw in history.draws:
            if work.is_extra(runs, side, draw):
                facts = reasons.ExtraDraw(generator, side, draw)
                return Reason(facts, generator, draw.site.stack, arose_in=draw.site.library)
    if in_threads := draws_in_other_threads(runs, generator):
        return Reason(SharedByThreads(in_threads[0], differing.a.site.stack), generator, in_threads[0].stack)
    if parting.a.draws and parting.b.draws:
        last_agreed = Pair(parting.a.draws[0], parting.b.draws[0])
        return Reason(reasons.DrewOtherAmounts(generator, last_agreed), generator, last_agreed.a.site.stack)
    # A draw that only one history has may be the extra one, and have been paired in error.
    may_be_mispaired = bool(parting.a.draws or parting.b.draws)
    return Reason(reasons.MovedUnobserved(generator), generator, partial=may_be_mispaired)
