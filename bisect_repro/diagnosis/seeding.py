"""Says why a generator's state differs at a draw."""

import re
from dataclasses import replace

from bisect_repro.comparison.histories import Parting, find_parting, later_seed
from bisect_repro.comparison.keys import place_key
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Tracer
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation, Suspect
from bisect_repro.diagnosis.resume import generator_lost, position_lost
from bisect_repro.trace.events import Event, Kind, Role, Seeding, Stack, Tag


def explain_draw(case: Case, draw: Pair) -> Explanation:
    if not draw.differing(Role.GENERATOR):
        return _moved_apart(draw)
    parting = find_parting(case.runs, draw, draw.differing(Role.GENERATOR)[0])
    name = parting.generator
    if case.resumed and _reaches_before_resume(case, parting) and not _unseeded_in_both(parting):
        return generator_lost(case, parting)
    if (
        case.resumed
        and parting.a.seed
        and parting.b.seed
        and Pair(parting.a.seed, parting.b.seed).differing(Role.SCALAR)
    ):
        if parent := _draw_behind_seed(case, Pair(parting.a.seed, parting.b.seed)):
            return explain_draw(case, parent)
        # Samplers reseed from the epoch or the batch number.
        return position_lost(case, _different_seeds(case, name, Pair(parting.a.seed, parting.b.seed)).evidence)
    if parting.a.seed and parting.b.seed and not _same_seeding(parting):
        explanation = _seeded_apart(case, draw, parting, parting.a.seed, parting.b.seed)
    else:
        explanation = _shifted(case, parting)
    when = "before" if Tag.POLLED in draw.a.site.tags else "at"
    drew = "A draw" if Tag.POLLED in draw.a.site.tags else wording.work(draw.a)
    where = f"{drew} {when} {wording.line(draw.a.site.stack)}"
    first = f"{where} found {name} in a different state in each run."
    return replace(explanation, evidence=[first, *explanation.evidence], subject=explanation.subject or name)


def seeding_fix(case: Case, generator: str, from_entropy_at: Stack) -> list[str]:
    """The usual code, unless the user's line makes or seeds the generator with another function."""
    code = case.fix(f"seed {generator}")
    makers = {name for line in code for name in re.findall(r"\b[A-Z]\w+|\w+(?=\()", line)}
    if from_entropy_at and makers.isdisjoint(re.findall(r"\w+", from_entropy_at[0].source)):
        return [f"Use a fixed seed at {wording.line(from_entropy_at)}."]
    return code


def _moved_apart(draw: Pair) -> Explanation:
    name = draw.of_role(Role.GENERATOR)[0].name
    evidence = [f"Shortly before {wording.line(draw.a.site.stack)}, the runs drew different amounts from {name}."]
    fix = [f"Capture both runs with --level ops --steps 0,{draw.a.step} to see each draw."]
    return Explanation(Cause.RNG, f"the runs drew different amounts from {name}", evidence, fix, subject=name)


def _reaches_before_resume(case: Case, parting: Parting) -> bool:
    whole = parting.a if case.resumed == "B" else parting.b
    return any(event.step < abs(case.runs.offset) for event in (*whole.draws[:1], *filter(None, [whole.seed])))


def _unseeded_in_both(parting: Parting) -> bool:
    return all(side.seed and side.seed.site.op in (Seeding.NEVER, Seeding.ENTROPY) for _, side in parting.sides())


def _same_seeding(parting: Parting) -> bool:
    """Equal seeds give equal first states, so histories that parted at once despite them were changed unseen."""
    seeds = parting.a.seed, parting.b.seed
    values = [[operand.digest for operand in seed.of_role(Role.SCALAR)] for seed in seeds if seed]
    paired = (
        seeds[0]
        and seeds[1]
        and place_key(seeds[0].site) == place_key(seeds[1].site)
        and seeds[0].step == seeds[1].step
    )
    return bool(paired and values[0] and values[0] == values[1] and seeds[0] and seeds[0].site.op == Seeding.SEEDED)


def _seeded_apart(case: Case, draw: Pair, parting: Parting, seed_a: Event, seed_b: Event) -> Explanation:
    name, seeds = parting.generator, Pair(seed_a, seed_b)
    hows = {seed_a.site.op, seed_b.site.op}
    for side, seed in (("A", seed_a), ("B", seed_b)):
        other = seed_b if side == "A" else seed_a
        alone = case.runs.partner(side, seed.index) is None and seed.site.op in (Seeding.SEEDED, Seeding.RESTORED)
        if (
            alone
            and seed.site.stack
            and (seed.step > other.step or case.runs.partner(wording.OTHER[side], other.index) is not None)
        ):
            evidence = [f"Only run {side} {seed.site.op} it at {wording.lines(seed.site.stack)}, in step {seed.step}."]
            advice = ["Seed once, at the start, or give the extra work a generator of its own."]
            return Explanation(
                Cause.RNG, f"only run {side} {seed.site.op} {name} here", evidence, advice, seed.site.stack
            )
    if Seeding.NEVER in hows:
        side, event = ("A", draw.a) if seed_a.site.op == Seeding.NEVER else ("B", draw.b)
        first = (parting.a if side == "A" else parting.b).draws[:1] or [event]
        return _never_seeded(case, name, side if len(hows) > 1 else "", event, first[0])
    if Seeding.ENTROPY in hows:
        stack = (seed_a if seed_a.site.op == Seeding.ENTROPY else seed_b).site.stack
        evidence = [f"It took its seed from the operating system at {wording.lines(stack)}."]
        if "private" in name:
            evidence.append("Global seeds do not reach a generator of its own.")
        suspects = [Suspect(name, stack, Seeding.ENTROPY)]
        fix = seeding_fix(case, name, stack)
        return Explanation(Cause.RNG, f"{name} was given no seed", evidence, fix, stack, suspects=suspects)
    if Seeding.UNKNOWN in hows:
        return _differed_before_capture(case, name, seeds)
    if Seeding.RESTORED in hows:
        stack = (seed_a if seed_a.site.op == Seeding.RESTORED else seed_b).site.stack
        evidence = [f"It was set to a saved state at {wording.lines(stack)}, and that state differs between the runs."]
        return Explanation(
            Cause.RNG,
            f"{name} was restored to different states",
            evidence,
            ["Restore the same state in both runs."],
            stack,
        )
    return _different_seeds(case, name, seeds)


def _never_seeded(case: Case, name: str, only: str, draw: Event, first_draw: Event) -> Explanation:
    seed = later_seed(case.runs.side(only or "A"), name, draw)
    suspects = [Suspect(name, (), Seeding.NEVER)]
    fix = case.fix(f"seed {name}")
    if seed:
        evidence = [f"It is seeded at {wording.line(seed.site.stack)}, which runs only after this draw."]
        first = wording.line(first_draw.site.stack[-1:])
        if seed.site.stack and "seed" not in seed.site.stack[0].source.lower():  # as a trainer does, given the model
            fix = [f"Seed it yourself above {first}" + (f": {fix[0]}" if fix else ".")]
        else:
            fix = [f"Move the seeding at {wording.line(seed.site.stack)} above {first}."]
        return Explanation(Cause.RNG, f"{name} was seeded too late", evidence, fix, draw.site.stack, suspects=suspects)
    evidence = [f"{f'Run {only} never seeded it' if only else 'Nothing seeded it'} before this draw."]
    return Explanation(Cause.RNG, f"{name} was never seeded", evidence, fix, draw.site.stack, suspects=suspects)


def _differed_before_capture(case: Case, name: str, seeds: Pair) -> Explanation:
    values = seeds.differing(Role.SCALAR)
    if values:
        evidence = [f"When the captures began, its seed was {wording.both(values[0].a.number, values[0].b.number)}."]
    else:
        evidence = ["Its state already differed when the captures began: it is unseeded, or earlier work drew from it."]
    fix = [f"Give it the same seed at the start of each run: {line}" for line in case.fix(f"seed {name}")]
    suspects = [Suspect(name, (), Seeding.UNKNOWN)]
    return Explanation(Cause.RNG, f"{name} was not seeded inside the capture", evidence, fix, suspects=suspects)


def _different_seeds(case: Case, name: str, seeds: Pair) -> Explanation:
    stack, values = seeds.a.site.stack, seeds.differing(Role.SCALAR)
    shown = (
        f" with {wording.both(values[0].a.number % 2**64, values[0].b.number % 2**64)}"
        if values
        else " with different seeds"
    )
    evidence = [f"It was seeded at {wording.lines(stack)}{shown}."]
    parent = _draw_behind_seed(case, seeds)
    if parent:
        explanation = explain_draw(case, parent)
        return replace(explanation, evidence=[*evidence, "That seed was itself drawn.", *explanation.evidence])
    fix = case.fix(f"seed in {seeds.a.site.via}") or [f"Pass the same seed in both runs at {wording.line(stack)}."]
    suspects = [Suspect(name, stack, Seeding.SEEDED)]
    return Explanation(Cause.RNG, f"{name} was seeded differently", evidence, fix, stack, suspects=suspects)


def _draw_behind_seed(case: Case, seeds: Pair) -> Pair | None:
    """A loader seeds its sampler from a draw, and scripts seed one generator from another."""
    wanted = [(values.a.digest, values.b.digest) for values in seeds.differing(Role.SCALAR)]
    for earlier in case.runs.pairs(seeds.a.step, Kind.OP, Kind.DRAW, differing=True):
        if earlier.a.index > seeds.a.index:
            break
        if (
            earlier.kind is Kind.DRAW
            and earlier.differing(Role.GENERATOR)
            and earlier.a.site.stack == seeds.a.site.stack
        ):
            return earlier
        if any([(out.a.digest, out.b.digest)] == wanted for out in earlier.of_role(Role.OUTPUT)):
            roots = Tracer(case.runs).roots(earlier)
            return next((root.pair for root in roots if root.pair.differing(Role.GENERATOR)), None)
    return None


def _shifted(case: Case, parting: Parting) -> Explanation:
    name = parting.generator
    extra = [
        (side, draw)
        for side, history in parting.sides()
        for draw in history.draws
        if case.runs.partner(side, draw.index) is None
    ]
    isolate = case.fix(f"isolate {name}")
    if extra:
        side, draw = extra[0]
        polled = Tag.POLLED in draw.site.tags
        what = "drew from it shortly before" if polled else f"drew from it with {wording.work(draw)} at"
        evidence = [
            (
                f"Only run {side} {what} {wording.lines(draw.site.stack)}, in step {draw.step}. "
                "That shifts every later draw."
            )
        ]
        fix = case.fix(f"extra draw in {draw.site.via}") or [
            "Give that draw a generator of its own" + (f", or put it inside: {isolate[0]}" if isolate else ".")
        ]
        return Explanation(Cause.RNG, f"an extra draw in run {side} shifted {name}", evidence, fix, draw.site.stack)
    if not (parting.a.draws and parting.b.draws):
        evidence = ["Both runs seeded it alike, so code that was not observed, such as another thread, drew from it."]
        fix = ["Give other threads generators of their own."]
        seen = bool(parting.a.draws or parting.b.draws)  # one of these may be the extra one, and paired in error
        return Explanation(Cause.RNG, f"something unobserved moved {name}", evidence, fix, uncertain=seen)
    last_equal = Pair(parting.a.draws[0], parting.b.draws[0])
    evidence = [
        (
            f"Its state last agreed at {wording.lines(last_equal.a.site.stack)}, "
            "where the runs then drew different amounts."
        )
    ]
    shapes = [out for out in last_equal.of_role(Role.OUTPUT) if out.a.slot.shape != out.b.slot.shape]
    if shapes:
        evidence.append(f"That draw filled {wording.both(*(wording.tensor_type(out.slot) for out in shapes[0]))}.")
    fix = ["Draw the same amount there in both runs, or give that draw a generator of its own."]
    return Explanation(
        Cause.RNG, f"an earlier draw of another size shifted {name}", evidence, fix, last_equal.a.site.stack
    )
