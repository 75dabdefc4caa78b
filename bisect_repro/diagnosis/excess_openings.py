"""An error that is beyond the limit, in words that claim no cause."""

from collections import defaultdict

from bisect_repro.comparison.pieces.runs import OwnCalls, PieceRuns
from bisect_repro.comparison.ports import name_of
from bisect_repro.comparison.tolerance import Drift, Measurement
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.evidence.pieces import beyond_the_limit, first_token_beyond
from bisect_repro.diagnosis.evidence.regions import Regions, line_of, regions_before
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.symptom import BEYOND_THE_LIMIT, Excess, OwnError, Symptom
from bisect_repro.trace.events import Event

_LEAST_GROWTH = 1.05  # any less would be given as "1 times"


def excess_of(symptom: Symptom) -> Excess:
    assert symptom.excess is not None, "only a tolerant comparison gives a symptom of this shape"
    return symptom.excess


def tensor_of(beyond: Measurement) -> str:
    return wording.tensor(beyond.pair, beyond.operands)


def excess_opening(symptom: Symptom) -> list[str]:
    """The sentences that say which tensor is beyond the limit, and by how much."""
    excess = excess_of(symptom)
    if excess.own:
        return _under_grafts(excess.measured, excess.own)
    if symptom.port:
        return _in_port(excess)
    if symptom.rebatched:
        size = wording.sentence(f"in {tensor_of(excess.measured)}, {_size(excess.measured)}")
        return [what_is_shared(symptom.rebatched, symptom.step), size, *_first_token(symptom), _against_limit(excess)]
    if excess.drift.is_jump:
        return how_it_jumps(excess)
    return [*how_large(excess), *how_it_grew(excess.drift)]


def _under_grafts(beyond: Measurement, own: OwnError) -> list[str]:
    given = f"Run {own.host} was given run {OTHER[own.host]}'s tensors at the edges of its layers."
    size = wording.sentence(f"even so, in {tensor_of(beyond)} {_size(beyond)}")
    limit = f" Rounding explains up to {beyond.limit:.1e} there." if beyond.gap and not beyond.gap.not_finite else ""
    lines = [f"{given} {size}{limit}"]
    in_a, in_b = (name_of(event.site) for event in (beyond.pair.a, beyond.pair.b))
    if in_a != in_b:
        lines.append(f"In run B that layer is {in_b or 'the whole model'}.")
    return lines + ways_there({side: own.departure.computing(side) for side in "AB"})


def ways_there(regions: Regions) -> list[str]:
    """Each run's lines and ops, from the tensors that agree to the one that does not."""
    ways = {side: _by_line(region) for side, region in regions.items() if region}
    if len(ways) == 2 and ways["A"] == ways["B"]:
        return [f"From the tensors that agree, both runs get there by {ways['A']}."]
    return [f"From the tensors that agree, run {side} gets there by {way}." for side, way in ways.items()]


def _by_line(region: list[Event]) -> str:
    lines = defaultdict(list)
    for op in region:
        lines[wording.line(line_of(op))].append(op.site.op)
    return wording.listing((f"{line} ({wording.listing(ops, 3)})" for line, ops in lines.items()), 6)


def work_of(symptom: Symptom) -> Regions:
    """The work of each run that has made the tensor differ, with the event that holds the tensor."""
    excess = symptom.excess
    if excess is None or symptom.shape not in BEYOND_THE_LIMIT:
        regions = {side: [event for own, event in symptom.unpaired_work if own == side] for side in "AB"}
    elif excess.own:
        regions = {side: list(excess.own.departure.ops[side]) for side in "AB"}
    else:
        regions = regions_before(symptom.runs, excess.measured)
    return {side: [*regions[side], symptom.event_in(side)] for side in "AB"}


def last_op(own: OwnError) -> Event | None:
    """The last op of the host that computes something on the way, which says what layer that is in."""
    return next(reversed(own.departure.computing(own.host)), None)


def how_large(excess: Excess) -> list[str]:
    beyond = excess.measured
    size = wording.sentence(f"in {tensor_of(beyond)} at step {beyond.pair.a.step}, {_size(beyond)}")
    return [size, _against_limit(excess)]


def how_it_jumps(excess: Excess) -> list[str]:
    """Shapes and whole numbers have no error to hold against a limit."""
    if excess.measured.gap is None:
        return how_large(excess)[:1]
    return [*how_large(excess), "That is a jump at one place, too large for rounding."]


def amplifier_of(drift: Drift) -> str:
    """What makes a small difference grow. Until the first update, that is not the training."""
    beyond = drift.first_too_large
    return "depth" if beyond and beyond.pair.a.step == min(drift.by_step) else "training"


def how_it_grew(drift: Drift) -> list[str]:
    if drift.amplifier:
        lines = [f"A small difference is enough to do that here: {drift.amplifier}."]
    else:
        lines = [f"No single layer makes it jump: {amplifier_of(drift)} slowly amplifies the first small difference."]
    if drift.growth_per_step and drift.growth_per_step > _LEAST_GROWTH:
        lines.append(f"The error grows about {drift.growth_per_step:.2g} times per step.")
    return lines


def what_is_shared(runs: PieceRuns, step: int) -> str:
    overlap, ranks = runs.step(step).overlap, [len(runs.ranks[side]) for side in "AB"]
    if runs.has_ranks and not isinstance(runs, OwnCalls):
        return f"The number of ranks is {wording.both(*ranks)}, so each tensor was put together from its pieces."
    if overlap is None or not overlap.matches:
        return "The runs put their rows into other batches."
    calls = [overlap.shared_calls(side) for side in "AB"]
    if isinstance(runs, OwnCalls) or any(match.a.is_generated or match.b.is_generated for match in overlap.matches):
        who = "Run A is the generation, and run B the forward pass. " if isinstance(runs, OwnCalls) else ""
        times = wording.both(*(wording.count(len(each), "call") for each in calls))
        return f"{who}The comparison covers the {overlap.size:,} tokens in both, which go in by {times}."
    shapes = wording.both(*(str(list(each[0].shape)) for each in calls))
    rows = wording.count(len(overlap.matches), "row")
    return f"The model's input has the shape {shapes}. The comparison covers the {rows} in both, less any padding."


def _first_token(symptom: Symptom) -> list[str]:
    beyond = beyond_the_limit(symptom)
    first = first_token_beyond(beyond) if beyond else None
    return [f"The first token that differs there is at position {first[1]} of sequence {first[0]}."] if first else []


def _in_port(excess: Excess) -> list[str]:
    beyond = excess.measured
    tensor, in_b = tensor_of(beyond), beyond.pair.b.site
    if beyond.gap:
        size = wording.sentence(f"in {tensor}, {wording.size(beyond.gap)}")
    else:
        size = f"It is {wording.both_types(beyond.operands)}."
    return [
        wording.sentence(f"{tensor} is the first paired tensor whose error is too large"),
        f"In run B it is {name_of(in_b) or 'the whole model'}, at {wording.lines(in_b.stack)}.",
        size,
        _against_limit(excess),
    ]


def _size(beyond: Measurement) -> str:
    return wording.size(beyond.gap) if beyond.gap else "the shapes or whole numbers differ"


def _against_limit(excess: Excess) -> str:
    """How the first error that is too large stands to those before it."""
    limit, before = excess.measured.limit, excess.drift.error_before
    if not before:
        tensor = "measured tensor" if excess.drift.unmeasured else "tensor"
        return f"The limit is {limit:.0e}, and no {tensor} before it has any error."
    return f"The limit is {limit:.0e}, and the largest error before it was {before:.1e}."
