"""Questions about the work that two runs did: the same, more of it, or in another order."""

from collections import Counter
from collections.abc import Hashable

from bisect_repro.comparison.keys import place_key
from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Fork, Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.diagnosis.evidence.state import NamedState
from bisect_repro.trace.events import Event, Holds, Kind, Phase, Role, Tag
from bisect_repro.trace.reader import Reader

OTHER = {"A": "B", "B": "A"}


def event_of(pair: Pair, side: str) -> Event:
    return pair.a if side == "A" else pair.b


def is_extra(runs: Runs, side: str, event: Event) -> bool:
    """Whether only this run did the work."""
    return runs.partner(side, event.index) is None


def has_same_inputs(root: Root) -> bool:
    """Whether this is work that was given the same tensors in both runs."""
    pair = root.pair
    if pair.kind not in (Kind.OP, Kind.CALL, Kind.LAYER) or root.fork or root.untraced:
        return False
    return not (pair.differing(Role.INPUT) or pair.unmatched(Role.INPUT))


def only_moves_values(event: Event) -> bool:
    return event.site.kind is Kind.ENTRY or not event.site.tags.isdisjoint((Tag.VIEW, Tag.COPY))


def follows_unrecorded_steps(runs: Runs, event: Event) -> bool:
    return event.step > 0 and event.step - 1 not in runs.steps


def has_traded_weights(fork: Fork, state: NamedState | None) -> bool:
    """Whether both runs made the same weights, and gave them to different layers."""
    return state is not None and state.holds is Holds.PARAMETER and not any(fork.unpaired.values())


def where_paths_part(fork: Fork) -> Event | None:
    """The first real work on the longer of the two paths to a tensor."""
    side = max("BA", key=lambda each: len(fork.unpaired[each]))
    this_step = [event for event in fork.unpaired[side] if event.step == fork.writers[side].step]
    real = [event for event in this_step if event.site.kind is not Kind.ENTRY and Tag.VIEW not in event.site.tags]
    latest_first = real or this_step
    return latest_first[-1] if latest_first else None


def written_by_extra_call(runs: Runs, root: Root, side: str) -> bool:
    """Whether a model call that only this run made wrote into a tensor, as in a cache, that a later call reads."""
    assert root.fork is not None
    writer, reader = root.fork.writers[side], event_of(root.pair, side)
    if writer.site.phase is not Phase.FORWARD or not writer.site.writes_in_place():
        return False
    calls = [call for step in {writer.step, reader.step} for call in runs.side(side).events(step, Kind.INPUT)]
    earlier = [call for call in calls if call.index < writer.index]
    if not earlier or not any(writer.index < call.index < reader.index for call in calls):
        return False
    return is_extra(runs, side, max(earlier, key=lambda call: call.index))


def is_reordered(runs: Runs, fork: Fork) -> bool:
    """Whether each run does the other's unpaired work just as often, at another time."""
    events = list(fork.events())
    if any(event.site.kind is Kind.ENTRY for _, event in events):
        return False
    places = {place_key(event.site) for _, event in events}
    steps = {event.step + runs.offset if side == "B" else event.step for side, event in events}
    shared_steps = steps.intersection(runs.steps)
    if shared_steps != steps:
        return False
    return _extra_work_at(runs, "A", steps, places) == _extra_work_at(runs, "B", steps, places)


def _extra_work_at(runs: Runs, side: str, steps: set[int], places: set[Hashable]) -> Counter[Hashable]:
    counts: Counter[Hashable] = Counter()
    for step in steps:
        aligned = runs.aligned(step)
        for index in (aligned.only_a if side == "A" else aligned.only_b).tolist():
            place = place_key(runs.side(side).event(index).site)
            if place in places:
                counts[place] += 1
    return counts


def recent_differences(scan: Scan, root: Pair) -> list[tuple[Pair, int]]:
    """For each place that differed without reaching the model: the pair nearest before the root, and how often."""
    found = []
    for recurring in scan.aside.values():
        is_before = recurring.latest.a.index < root.a.index
        found.append((recurring.latest if is_before else recurring.first, recurring.steps))
    return found


def forward_ops_repeated_by(run: Reader, again: Event) -> list[Event]:
    """The ops of the forward pass that an op in the backward pass runs again, as activation checkpointing does."""
    if again.site.phase is not Phase.BACKWARD:
        return []
    forward = (op for op in run.events(again.step, Kind.OP) if op.site.phase is Phase.FORWARD)
    return [op for op in forward if (op.site.op, op.site.module) == (again.site.op, again.site.module)]
