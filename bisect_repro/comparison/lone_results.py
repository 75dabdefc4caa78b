"""Finds results that have no counterpart in the other run, so that nothing shows whether the runs agree on them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from bisect_repro.comparison.digest_kinds import digested_on_device
from bisect_repro.comparison.keys import line_key
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import RESULT_LOOKS, Event, Holds, Kind, Look, Operand, Role, Tag
from bisect_repro.trace.facts import Argument
from bisect_repro.trace.reader import Reader

_TRAINING_STATE = (Look.MODEL, Look.UPDATE)


class LoneResult(NamedTuple):
    side: str
    look: Event
    tensor: str


class UnevenSaves(NamedTuple):
    """The last saves to one file, which the runs made at different steps."""

    a: Event
    b: Event


def lone_results(runs: Runs) -> Iterator[LoneResult]:
    """Weights that one run alone ends with or saves, and that its training never showed."""
    for side, other in ("AB", "BA"):
        run = runs.side(side)
        looks = [*_last_looks(run), *_saves_from_own_lines(run, runs.side(other))]
        if digested_on_device(run):  # results are digested on the host, so none can be found in its training
            looks = [look for look in looks if look.site.op == Look.COPY]
        resumed_at = runs.offset if side == "A" else -runs.offset
        if resumed_at > 0:  # the other run began from what was saved by then
            looks = [look for look in looks if look.site.op != Look.SAVED or look.step > resumed_at]
        for look in looks:
            tensors = _unmatched_weights(runs, side, look)
            unknown = _never_compared(run, runs.side(other), tensors)
            # A checkpoint of the compared weights holds moments of the same shapes too.
            is_checkpoint = look.site.op == Look.SAVED and len(unknown) < len(tensors)
            if unknown and not is_checkpoint and not _is_taken_up(runs, side, look):
                yield LoneResult(side, look, _name_of(look, unknown[0]))
        for event, tensors in _last_lone_work_on_weights(runs, side):
            if _never_compared(run, runs.side(other), tensors):
                yield LoneResult(side, event, f"the result of {event.site.op}")


def _is_taken_up(runs: Runs, side: str, look: Event) -> bool:
    """Whether a call that both runs make is given this estimator, as when one has fitted it and the other loaded it."""
    parts = {each.digest for each in look.of_role(Role.OUTPUT) if each.slot.name != Argument.CLASS}
    run = runs.side(side)
    steps = run.steps_holding(parts) if Tag.ESTIMATOR in look.site.tags else []
    calls = (call for step in steps for call in run.events(step, Kind.CALL))
    takers = (call for call in calls if parts <= {each.digest for each in call.of_role(Role.INPUT)})
    return any(runs.partner(side, call.index) is not None for call in takers)


def _name_of(look: Event, tensor: Operand) -> str:
    is_an_estimator = Tag.ESTIMATOR in look.site.tags and look.site.model
    return f"a fitted {look.site.model}" if is_an_estimator else tensor.slot.name


def uneven_saves(runs: Runs) -> Iterator[UnevenSaves]:
    """Files that end with other contents since each run chose another step to save, as for a best checkpoint."""
    files_a, files_b = _saves_by_file(runs.a), _saves_by_file(runs.b)
    for file in [file for file in files_a if file in files_b]:
        a, b = runs.a.event(files_a[file][-1]), runs.b.event(files_b[file][-1])
        if a.step == b.step + runs.offset or not runs.pair(a.index, b.index).differing(Role.OUTPUT):
            continue
        steps_a, steps_b = list(map(runs.a.step_of, files_a[file])), list(map(runs.b.step_of, files_b[file]))
        if not (runs.offset or _one_saves_more_often(steps_a, steps_b, runs.a.last_step)):
            yield UnevenSaves(a, b)


def _one_saves_more_often(steps_a: list[int], steps_b: list[int], last_step: int) -> bool:
    period_a, period_b = _period(steps_a, last_step), _period(steps_b, last_step)
    return period_a is not None and period_b is not None and period_a != period_b


def _period(steps: list[int], last_step: int) -> int | None:
    """The steps between saves, if they keep that pace from the start of the run to its end."""
    gaps = {later - earlier for earlier, later in pairwise(steps)} or {steps[0]}
    period = max(gaps)
    begins_on_time = steps[0] in (0, 1, period, period + 1)
    lasts_to_the_end = last_step - steps[-1] <= period
    return period if len(gaps) == 1 and begins_on_time and lasts_to_the_end else None


def _saves_by_file(run: Reader) -> dict[object, list[int]]:
    files: dict[object, list[int]] = defaultdict(list)
    for save in run.noted.saves:
        if 0 <= save.event < run.count:
            site = run.sites[run.rows(save.event, save.event + 1).sites[0]]
            files[line_key(site), save.file].append(save.event)
    return files


def _last_looks(run: Reader) -> list[Event]:
    return [look for look in run.events(run.last_step, Kind.STATE) if look.site.op in (Look.FINAL, Look.COPY)]


def _last_lone_work_on_weights(runs: Runs, side: str) -> Iterator[tuple[Event, list[Operand]]]:
    """The work on weights that one run alone does at its end, each with the results that are shaped like a weight.

    Where arrays never change, pruning or averaging makes new weights that no model holds.
    """
    run = runs.side(side)
    if runs.a.last_step not in runs.steps or runs.a.level != runs.b.level:
        return
    aligned = runs.aligned(runs.a.last_step)
    unpaired = aligned.only_a if side == "A" else aligned.only_b
    on_weights = [event for event in map(run.event, unpaired.tolist()) if Tag.ON_WEIGHTS in event.site.tags]
    if not on_weights:
        return
    # A log of the weights' norm makes such arrays too, and goes on to use them. A result is used by no later work.
    used = _digests_read_in(run, run.last_step)
    shapes = _weight_shapes(run) - {()}
    for event in on_weights:
        yield event, [out for out in event.of_role(Role.OUTPUT) if out.digest not in used and out.slot.shape in shapes]


def _digests_read_in(run: Reader, step: int) -> set[int]:
    return {given.digest for event in run.events(step, Kind.OP, Kind.CALL) for given in event.of_role(Role.INPUT)}


def _weight_shapes(run: Reader) -> set[tuple[int, ...]]:
    return {slot.shape for site in run.sites for slot in site.slots if slot.holds is Holds.PARAMETER}


def _saves_from_own_lines(run: Reader, other: Reader) -> list[Event]:
    """The last save from each line at which the other run saves nothing."""
    shared = {line_key(site) for site in other.sites if site.kind is Kind.STATE and site.op == Look.SAVED}
    saves = (run.event(events[-1]) for events in _saves_by_file(run).values())
    return list({line_key(save.site): save for save in saves if line_key(save.site) not in shared}.values())


def _unmatched_weights(runs: Runs, side: str, look: Event) -> list[Operand]:
    partner = runs.partner(side, look.index)
    if partner is None:
        tensors = look.of_role(Role.OUTPUT)
    else:
        pair = runs.pair(look.index, partner) if side == "A" else runs.pair(partner, look.index)
        tensors = [tensor for owner, tensor in pair.unmatched(Role.OUTPUT) if owner == side]
    readable = [tensor for tensor in tensors if not tensor.slot.note]
    if look.site.op != Look.SAVED:
        return [tensor for tensor in readable if tensor.slot.holds in (Holds.PARAMETER, Holds.BUFFER, Holds.FITTED)]
    shapes = _weight_shapes(runs.side(side))
    return [tensor for tensor in readable if tensor.slot.shape in shapes and len(tensor.slot.shape) > 1]


def _never_compared(run: Reader, other: Reader, tensors: list[Operand]) -> list[Operand]:
    """Those whose values neither this run's training nor the other run's results hold."""
    unknown = {tensor.digest for tensor in tensors}
    unknown -= _held(run, unknown, _TRAINING_STATE)
    unknown -= _held(other, unknown, (*_TRAINING_STATE, *RESULT_LOOKS))
    return [tensor for tensor in tensors if tensor.digest in unknown]


def _held(run: Reader, digests: set[int], looks: tuple[Look, ...]) -> set[int]:
    found: set[int] = set()
    for step in reversed(run.steps_holding(digests)):
        for look in run.events(step, Kind.STATE):
            if look.site.op in looks:
                found.update(operand.digest for operand in look.operands)
        if digests <= found:
            break
    return found
