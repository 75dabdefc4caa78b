"""A value that the script recorded itself differs. Its ops were not seen, so each claim rests on what was named."""

import math
from collections.abc import Callable
from dataclasses import replace

from bisect_repro.comparison.measure import measure
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.tolerance import LIMITS
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.case import Case
from bisect_repro.diagnosis.findings import Cause, Explanation
from bisect_repro.diagnosis.influences import influences
from bisect_repro.diagnosis.rules import carried, data, precision, state
from bisect_repro.diagnosis.rules.kernels import state_influence
from bisect_repro.diagnosis.snapshots import since_last_record
from bisect_repro.trace.events import Holds, Kind, Look, Role, Setting, Tag

Change = tuple[str, Setting, Setting]

_ROUNDS_APART = {
    Cause.PRECISION: "the work is done in another precision",
    Cause.KERNEL_CHOICE: "another back end does the work",
    Cause.PLATFORM: "the work runs on other hardware or library versions",
    Cause.THREADS: "the work is split over another number of threads",
}


def recorded_by_hand(case: Case) -> Explanation | None:
    pair, fork = case.pair, case.fork
    if Tag.BY_HAND not in pair.a.site.tags:
        return None
    if fork and any(Tag.BY_HAND not in writer.site.tags for writer in fork.writers.values()):
        return None  # a framework's ops lie behind it, and say more
    # An input that differs comes before the result that it explains.
    operands = next(iter(pair.differing(Role.INPUT) or pair.differing(Role.OUTPUT)), None)
    case = case.about(Root(pair, untraced=operands))
    if _may_be_a_consequence(case):
        return _arguments(case) or _unexplained(case)
    rules: tuple[Callable[[Case], Explanation | None], ...] = (
        _other_keys,
        state.inherited,
        _not_restored,
        precision.other_dtype,
        _arguments,
        carried.changed_in_one_run,
        _rounding,
        data.with_no_op_behind,
        _hyperparameters,
        carried.differs,
    )
    return _with_doubts(case, next(filter(None, (rule(case) for rule in rules)), None) or _unexplained(case))


def _may_be_a_consequence(case: Case) -> bool:
    """Once anything differs, it may have come here by a way that was not recorded."""
    return any(root.pair.a.index < case.pair.a.index for root in case.scan.roots) and (
        Tag.DATA not in case.pair.a.site.tags
    )


def _other_keys(case: Case) -> Explanation | None:
    site = case.pair.a.site
    if case.operands:
        return None
    evidence = [
        f"Only run {side} has {wording.listing(names)}."
        for side in "AB"
        if (names := [operand.slot.name for owner, operand in case.pair.unmatched(Role.OUTPUT) if owner == side])
    ]
    cause = Cause.DATA if Tag.DATA in site.tags else Cause.UNEXPLAINED
    fix = [f"Find what decides the keys or the length of {site.op} at {wording.line(site.stack)}."]
    return Explanation(cause, f"{site.op} has other parts in each run", evidence, fix)


def _not_restored(case: Case) -> Explanation | None:
    found = state.not_restored(case) if case.state and case.pair.a.site.op == Look.MODEL else None
    return found and case.state and replace(found, fix=[f"Save {case.state.name} in the checkpoint, and load it."])


def _real_changes(pair: Pair) -> list[Change]:
    """A number that was itself computed can differ by rounding."""
    return [
        (name, a, b)
        for name, a, b in pair.differing_arguments()
        if not (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-6))
    ]


def _arguments(case: Case) -> Explanation | None:
    pair, changes = case.pair, _real_changes(case.pair)
    if not changes:
        return None
    evidence = [f"The input {name} of {wording.work(pair.a)} is {wording.both(a, b)}." for name, a, b in changes[:6]]
    drawn = data.with_no_op_behind(case)
    if drawn and drawn.cause is Cause.RNG:  # the number may be a drawn one
        return replace(drawn, evidence=evidence + drawn.evidence, alternatives=[Cause.CONFIG])
    names = wording.listing(name for name, _, _ in changes)
    fix = [f"Find where {names} at {wording.line(pair.a.site.stack)} comes from, and make it the same in both runs."]
    tensors = [] if _may_be_a_consequence(case) else [read.name for read in pair.differing(Role.INPUT)]
    if tensors:
        evidence.append(f"The input {wording.listing(tensors)} differs too.")
    summary = f"the runs differ in {names}"
    return Explanation(Cause.CONFIG, summary, evidence, fix, uncertain=bool(tensors), subject=changes[0][0])


def _differing_config(case: Case) -> list[Pair]:
    pairs = [
        recurring.latest if recurring.latest.a.index < case.pair.a.index else recurring.first
        for recurring in case.scan.aside.values()
    ]
    return [pair for pair in reversed(pairs) if pair.a.site.op == Look.OPTIMIZER and _real_changes(pair)]


def _config_evidence(configs: list[Pair]) -> list[str]:
    return [
        f"At {wording.line(pair.a.site.stack)}, {name} is {wording.both(a, b)}."
        for pair in configs
        for name, a, b in _real_changes(pair)
    ][:6]


def _hyperparameters(case: Case) -> Explanation | None:
    configs = _differing_config(case)
    if not configs or case.operands is None:
        return None
    names = wording.listing(name for pair in configs for name, _, _ in _real_changes(pair))
    what = wording.tensor(case.pair, case.operands)
    evidence = [*_config_evidence(configs), wording.sentence(f"{what} is the first recorded value to differ")]
    # One that differed in earlier steps to no effect may be a bystander.
    in_the_update = case.pair.a.site.op == Look.UPDATE and configs[0].a.step == case.pair.a.step
    return Explanation(
        Cause.CONFIG,
        f"the runs differ in {names}",
        evidence,
        [f"Use the same {names} in both runs."],
        configs[0].a.site.stack,
        uncertain=not in_the_update,
        subject=names,
    )


def _by_rounding_alone(case: Case) -> bool:
    outputs = case.pair.differing(Role.OUTPUT)[:16]
    gaps = [(measure(case.runs, each), LIMITS.get(each.a.slot.dtype, -1.0)) for each in outputs]
    return bool(gaps) and all(gap and not gap.not_finite and gap.relative <= limit for gap, limit in gaps)


def _inputs_agree(pair: Pair) -> bool:
    return bool(pair.of_role(Role.INPUT)) and not (pair.differing(Role.INPUT) or pair.unmatched(Role.INPUT))


def _rounding(case: Case) -> Explanation | None:
    """Threads and platforms change only the last bits, so a larger difference is never theirs."""
    pair = case.pair
    facts = [fact for fact in influences(case.runs, [pair.a], [pair.b]) if fact.cause in _ROUNDS_APART]
    if not facts or not _by_rounding_alone(case):
        return None
    causes = [cause for cause in _ROUNDS_APART if any(fact.cause is cause for fact in facts)]
    opening = [f"The named inputs of {wording.work(pair.a)} are identical in both runs."] * _inputs_agree(pair)
    blamed = [fact for fact in facts if fact.cause is causes[0]]
    return Explanation(
        causes[0],
        _ROUNDS_APART[causes[0]],
        [*opening, "The difference is of the size of rounding.", *map(state_influence, facts)],
        list(dict.fromkeys(fact.fix for fact in blamed)),
        alternatives=causes[1:],
        uncertain=not opening,
        subject=blamed[0].fact,
    )


def _unexplained(case: Case) -> Explanation:
    pair, operands = case.pair, case.operands
    what = wording.tensor(pair, operands) if operands else wording.work(pair.a)
    line, alternatives = wording.line(pair.a.site.stack), []
    evidence = [wording.sentence(f"{what} differs, and nothing recorded before it does")]
    if _inputs_agree(pair):
        evidence = [f"The named inputs of {wording.work(pair.a)} are identical in both runs, and its result is not."]
        fix = f"Look at the code that computes it, above {line}, and for an input that is not named there."
    elif operands and operands.a.slot.role is Role.INPUT:
        evidence = [f"The input {operands.name} of {wording.work(pair.a)} differs, and no earlier record does."]
        fix = f"Record {operands.name} where it is made: as data, as state, or with its own inputs."
        alternatives = [Cause.DATA, Cause.STATE_REUSE]
    elif pair.kind is Kind.GRADIENT or (case.state and case.state.holds is Holds.GRADIENT):
        fix = f"Look at the loss and the backward pass before {line}, and for gradients left from earlier work."
    elif pair.a.site.op == Look.UPDATE:
        fix = f"Record the gradients, the optimizer's state and its hyperparameters before {line}."
    else:
        fix = f"Name its inputs at {line}, and record the data and the state that it depends on."
    if _by_rounding_alone(case):
        evidence.append("The difference is of the size of rounding, as when a sum is taken in another order.")
        alternatives = [Cause.ATOMIC_REDUCTION]
    return Explanation(
        Cause.UNEXPLAINED, "no known cause fits the evidence", evidence, [fix], alternatives=alternatives
    )


def _with_doubts(case: Case, found: Explanation) -> Explanation:
    """Name what else differs and could be behind a value whose inputs were not all seen."""
    doubts: dict[Cause, list[str]] = {}
    configs = _differing_config(case)
    if configs and found.cause in (Cause.DATA, Cause.STATE_REUSE) and found.subject != "weights":
        doubts[Cause.CONFIG] = _config_evidence(configs)
    if found.cause in (Cause.DATA, Cause.STATE_REUSE, Cause.UNEXPLAINED) and (draws := _draws_just_before(case)):
        doubts[Cause.RNG] = draws
    evidence = [line for line in found.evidence if not (Cause.RNG in doubts and line == data.NO_GENERATOR)]
    return replace(
        found,
        evidence=[*evidence, *(line for lines in doubts.values() for line in lines)],
        alternatives=list(dict.fromkeys([*found.alternatives, *doubts])),
    )


def _draws_just_before(case: Case) -> list[str]:
    """Those that only one run made, or that differed before to no effect."""
    for side, root in (("A", case.pair.a), ("B", case.pair.b)):
        run, index = case.runs.side(side), root.index - 1
        while index >= 0 and Tag.SNAPSHOT in (draw := run.event(index)).site.tags:
            name, where = draw.operands[0].slot.name, since_last_record(run, draw)
            partner = case.runs.partner(side, index)
            if partner is None:
                return [f"Only run {side} drew from {name} {where}."]
            if case.runs.side(wording.OTHER[side]).event(partner).operands[0].digest != draw.operands[0].digest:
                return [f"A draw from {name} {where} differs too."]
            index -= 1
    return []
