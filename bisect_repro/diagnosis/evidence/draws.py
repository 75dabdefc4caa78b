"""The draws that differ between the runs and could be behind a symptom."""

import math
from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Tracer
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis.evidence import data_changes
from bisect_repro.diagnosis.evidence.estimators import is_spent_within_a_call, own_draws
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.through_python import entry_points, link_to, support_of
from bisect_repro.diagnosis.evidence.work import recent_differences
from bisect_repro.diagnosis.hypothesis import Support
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Look, Phase, Role, Stack, Tag, bare_path
from bisect_repro.trace.notes import WorkerDraw
from bisect_repro.trace.output import Maker
from bisect_repro.trace.reader import Reader

_MAX_DRAWS = 8
_STEPS_WITHOUT_EFFECT = 2


class SuspectDraw(NamedTuple):
    pair: Pair
    support: Support
    link: Link
    through_python: bool = False


def suspect_draws(symptom: Symptom) -> list[SuspectDraw]:
    """The best tied first and, of those that are tied alike, the latest."""
    if symptom.shape is Shape.OTHER_DRAW:
        return [SuspectDraw(symptom.pair, Support.OBSERVED, Link.SAME_LINE)]
    if symptom.shape is Shape.OTHER_OUTPUT:
        return draws_through_python(symptom, entry_points(symptom))
    if own := _draws_of_estimator(symptom):
        return own
    if named := _draw_named_by_call(symptom):
        return [SuspectDraw(named, Support.OBSERVED, Link.SAME_LINE)]
    if inside := _draw_between_looks(symptom):
        return [SuspectDraw(inside, Support.CONSISTENT, Link.SAME_LINE)]
    return draws_through_python(symptom, entry_points(symptom))


def has_traced_draw(symptom: Symptom) -> bool:
    """Whether a differing draw leads, through plain Python, to the line where the runs differ."""
    targets = entry_points(symptom) or [symptom.stack]
    return any(draw.link >= Link.TRACED for draw in draws_through_python(symptom, targets))


def _draws_of_estimator(symptom: Symptom) -> list[SuspectDraw]:
    """The first differing draw within a call whose results differ. Later ones are often seeded by it."""
    if not symptom.is_estimator_call or symptom.fork:
        return []
    support = Support.OBSERVED
    if symptom.arguments:  # that is enough to change the result, which the draw may have left alone
        support = Support.REMOTE
    elif symptom.size and symptom.size.is_rounding():
        support = Support.CONSISTENT
    draws = own_draws(symptom.runs, symptom.pair)
    return [SuspectDraw(draw, support, Link.SAME_LINE) for draw in draws[:1]]


def _draw_named_by_call(symptom: Symptom) -> Pair | None:
    """The differing draw that a compiled call names as an input, in a capture with no ops to follow back."""
    if symptom.has_ops or symptom.kind is not Kind.CALL:
        return None
    for given in symptom.differing_inputs:
        if NO_EVENT in (given.a.source, given.b.source):
            continue
        draw = symptom.runs.pair(given.a.source, given.b.source)
        if draw.differing(Role.GENERATOR):
            return draw
    return None


def _draw_between_looks(symptom: Symptom) -> Pair | None:
    """The latest differing draw that may lie inside the symptom's layer, in a capture with no ops.

    Without ops, a framework's draw is known only to have happened inside a layer, or while weights were made.
    """
    runs, root, state = symptom.runs, symptom.event, symptom.state
    if runs.traced or symptom.by_hand:
        return None
    initial = root.site.op == Look.MODEL and root.step == 0 and state is not None and state.holds is not Holds.ATTRIBUTE
    if not initial and root.site.kind is not Kind.LAYER:
        return None
    for draw in reversed(_draws_earlier_in_step(runs, symptom.pair)):
        if not draw.draws_differ or _is_users_own(draw.a):
            continue
        if initial or _may_be_inside_root(symptom, draw.a):
            return draw
    return None


def _is_users_own(draw: Event) -> bool:
    """Whether the user's own line made a draw, outside any model. The source then says where its value goes."""
    site = draw.site
    returns_to_python = site.kind is Kind.DRAW and not draw.of_role(Role.OUTPUT) and Tag.POLLED not in site.tags
    return returns_to_python and not site.via and site.model is None


def _may_be_inside_root(symptom: Symptom, draw: Event) -> bool:
    if draw.site.model is None:
        return False
    if symptom.shape is not Shape.SAME_INPUTS or symptom.runs.level == "steps":
        return True
    return bare_path(draw.site.module) == bare_path(symptom.layer)


def _draws_earlier_in_step(runs: Runs, root: Pair) -> list[Pair]:
    if runs.a.level == runs.b.level and runs.a.level != "ops":
        return [draw for draw in runs.pairs(root.a.step, Kind.DRAW) if draw.a.index < root.a.index]
    # One run has its draws as ops. The first in each layer found the same state as a poll would have.
    firsts_a, firsts_b = _first_draws(runs.a, root.a, runs.level), _first_draws(runs.b, root.b, runs.level)
    return [Pair(draw, firsts_b[place]) for place, draw in firsts_a.items() if place in firsts_b]


def _first_draws(run: Reader, root: Event, level: str) -> dict[tuple[str, object], Event]:
    firsts: dict[tuple[str, object], Event] = {}
    for event in run.events(root.step, Kind.DRAW, Kind.OP, Kind.CALL):
        states = event.of_role(Role.GENERATOR)
        if event.index < root.index and states:
            place = event.site.model is None if level == "steps" else bare_path(event.site.module)
            firsts.setdefault((states[0].slot.name, place), event)
    return firsts


def draws_through_python(symptom: Symptom, targets: list[Stack]) -> list[SuspectDraw]:
    """Earlier draws that differ, and whose result could have reached one of these lines as a Python value."""
    if not targets:
        return []
    found = {}
    for pair, steps in recent_differences(symptom.scan, symptom.pair):
        if not _came_before(pair.a, symptom.event):
            continue
        for draw in _draws_that_leave(symptom.runs, pair):
            if is_spent_within_a_call(symptom.runs, draw, symptom.pair):
                continue
            link = _link_of(symptom, draw.a, pair.a, targets)
            if link is not Link.NONE and not _was_idle(draw.a, link, steps):
                found[draw.a.index] = SuspectDraw(draw, support_of(link, symptom), link, through_python=True)
    ordered = sorted(found.values(), key=lambda draw: (draw.link, draw.pair.a.index), reverse=True)
    return ordered[:_MAX_DRAWS]


def _came_before(event: Event, root: Event) -> bool:
    noticed_late = Tag.POLLED in event.site.tags and event.step == root.step
    return event.index <= root.index or noticed_late


def _link_of(symptom: Symptom, draw: Event, left_at: Event, targets: list[Stack]) -> Link:
    """How firmly the source ties a draw to one of the target lines.

    `left_at` is the draw itself, or the op that turned its result into a Python number.
    """
    if not draw.site.tags.isdisjoint((Tag.POLLED, Tag.SNAPSHOT)):  # its line is only where it was noticed
        return Link.UNKNOWN
    link = link_to(symptom, left_at.site.stack, targets)
    # A trainer does everything on one line of the user's, so that line alone ties nothing together.
    if link is Link.SAME_LINE and draw.site.via and not _in_same_stage(draw, symptom):
        return Link.UNKNOWN
    return link


def _in_same_stage(draw: Event, symptom: Symptom) -> bool:
    """Whether a draw belongs to the same part of the work as the root: preparing data, or running the model."""
    root = symptom.event
    if symptom.shape is Shape.FROM_OUTSIDE:
        return True
    if symptom.output:
        return symptom.output.origin.maker is Maker.USER
    preparing = (Phase.SETUP, Phase.DATA)
    return draw.step == root.step and (draw.site.phase in preparing) == (root.site.phase in preparing)


def _was_idle(draw: Event, link: Link, steps_differing: int) -> bool:
    """Whether a draw has differed for several steps to no effect, and the source does not tie it to the symptom."""
    allowed = 1 if Tag.SNAPSHOT in draw.site.tags else _STEPS_WITHOUT_EFFECT
    return link < Link.TRACED and steps_differing > allowed


def _draws_that_leave(runs: Runs, pair: Pair) -> list[Pair]:
    """The differing draws behind a pair whose result can get into Python, as a number, indices or an array."""
    if pair.draws_differ:
        return [] if _stays_in_tensors(pair.a) else [pair]
    if pair.kind is not Kind.OP or not _gives_only_numbers(pair.a):
        return []
    return [root.pair for root in Tracer(runs).roots(pair) if root.pair.differing(Role.GENERATOR)]


def _stays_in_tensors(draw: Event) -> bool:
    """Whether a draw is an op inside a model, or only fills a floating-point tensor that was there already."""
    site = draw.site
    if site.kind is not Kind.DRAW and site.model is not None:
        return True
    return site.writes_in_place() and any(is_inexact(out.slot.dtype) for out in draw.of_role(Role.OUTPUT))


def _gives_only_numbers(op: Event) -> bool:
    """Whether all of an op's results are plain Python numbers, which lie on no device."""
    outputs = op.of_role(Role.OUTPUT)
    return bool(outputs) and all(math.prod(out.slot.shape) == 1 and not out.slot.device for out in outputs)


def differing_worker_draws(symptom: Symptom) -> list[WorkerDraw]:
    """For data from a loader: the generators whose first draw at some line, in the same worker, found another state."""
    if symptom.shape is not Shape.FROM_OUTSIDE or not _may_come_from_a_loader(symptom):
        return []
    states_b = {_place_of(draw): draw.state for draw in symptom.run("B").noted.worker_draws}
    found: dict[tuple[object, ...], WorkerDraw] = {}
    for draw in symptom.noted.worker_draws:
        if states_b.get(_place_of(draw), draw.state) != draw.state:
            found.setdefault((draw.generator, draw.stack, draw.seeded_at), draw)
    return list(found.values())


def _may_come_from_a_loader(symptom: Symptom) -> bool:
    """Whether a loader's batch differs in the symptom's step, or in an earlier one that fetched ahead."""
    if data_changes.differing_batch(symptom):
        return True
    return any(each.first.kind is Kind.BATCH for each in symptom.scan.aside.values())


def _place_of(draw: WorkerDraw) -> tuple[object, ...]:
    """What pairs a worker's draw with the other run's. Lines go by their text, which outlasts an edit."""
    return draw.worker, draw.generator, draw.method, *(frame.source for frame in draw.stack[:1])
