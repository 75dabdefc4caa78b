"""Where plain Python can have decided a symptom, and what a link to that place is worth."""

import math

from bisect_repro.comparison.statements.origins import Origin
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.programs import Traced, unseen_inputs
from bisect_repro.diagnosis.evidence.provenance import Link, link_between
from bisect_repro.diagnosis.evidence.samples import in_loader
from bisect_repro.diagnosis.hypothesis import Support
from bisect_repro.diagnosis.symptom import THROUGH_PYTHON, Shape, Symptom
from bisect_repro.trace.events import Kind, Look, Phase, Stack
from bisect_repro.trace.output import Maker


def entry_points(symptom: Symptom) -> list[Stack]:
    """The lines at which a Python value would have come in. Empty if none can have made this symptom."""
    if symptom.output:
        origin = symptom.output.origin
        return [origin.stack, *((writer,) for writer in origin.writers)]
    if (inside := in_loader(symptom)) and inside.stack:
        return [inside.stack, symptom.stack]
    if symptom.by_hand or _has_no_recorded_source(symptom):
        return [symptom.stack]
    if symptom.shape is Shape.UNTRACED and symptom.op == Look.SAVED:  # arrays that no op made
        return [symptom.stack]
    if symptom.arguments:
        return [symptom.arguments.work.a.site.stack, symptom.stack]
    if symptom.program:  # Python runs once, while the function is traced, so its values are compiled in
        return [] if symptom.program.what is Traced.TYPES else [symptom.program.stack]
    if symptom.shape is Shape.OTHER_WORK and symptom.fork:  # a condition decides the extra work
        first = work.where_paths_part(symptom.fork)
        return [first.site.stack if first else symptom.stack, symptom.stack]
    if symptom.shape is Shape.BEFORE_RECORDING and symptom.phase is Phase.SETUP:
        return [symptom.stack]  # weights that the script makes with NumPy
    return []


def _has_no_recorded_source(symptom: Symptom) -> bool:
    pair = symptom.pair
    if symptom.shape in (Shape.FROM_OUTSIDE, Shape.OTHER_OUTPUT):
        return True
    if symptom.shape is not Shape.UNTRACED:
        return False
    initial_weights = pair.a.site.op == Look.MODEL and pair.a.step == 0
    return initial_weights or (pair.kind is Kind.CALL and bool(unseen_inputs(pair)))


def link_to(symptom: Symptom, source: Stack, targets: list[Stack], side: str = "A") -> Link:
    """The best link from a line to any of the targets. One with no line of the user's says nothing of the others."""
    by_names = _link_by_names(symptom, source, targets, side)
    trail = symptom.runs.trail
    origins = trail.origins_of(targets, _last_event(symptom)) if trail and source else []
    if not (trail and origins) or origins[0].is_incidental:
        return by_names
    first = origins[0]
    if first.ran.covers(source[0]) and not (first.is_coarse or first.ran.visit.others_ran):
        return Link.AT_ORIGIN
    if any(origin.ran.covers(frame) for origin in origins for frame in source):
        return Link.TRACED
    if any(maker.covers(source[0]) for maker in trail.makers_of(first.ran)):
        return Link.TRACED
    # A value can get past the statements inside an object that cannot be read, or in a file.
    return min(by_names, Link.UNKNOWN) if first.unread_inputs or first.is_coarse else Link.NONE


def origin_of(symptom: Symptom) -> Origin | None:
    """The statement at which the difference began, if statements were recorded and lead to one."""
    return next(iter(origins_of(symptom)), None)


def origins_of(symptom: Symptom) -> list[Origin]:
    """All that lead to the symptom, the likeliest first."""
    trail = symptom.runs.trail
    return trail.origins_of(where_python_decides(symptom), _last_event(symptom)) if trail else []


def _last_event(symptom: Symptom) -> float:
    """The event by which the difference has begun. Output has no event, and an excerpt has its own numbers."""
    return math.inf if symptom.output or symptom.run().trimmed else symptom.event.index


def where_python_decides(symptom: Symptom) -> list[Stack]:
    """The lines from which the user's statements can be followed back. Empty if the framework's own work differs."""
    if symptom.shape not in THROUGH_PYTHON:
        return []
    is_a_librarys_call = symptom.shape is Shape.SAME_INPUTS and symptom.is_estimator_call
    return [symptom.stack] if is_a_librarys_call else entry_points(symptom)


def _link_by_names(symptom: Symptom, source: Stack, targets: list[Stack], side: str) -> Link:
    located = [target for target in targets if target] or targets
    # What a library prints in a call owes nothing to a name that was passed to it.
    as_text = symptom.output is not None and symptom.output.origin.maker is not Maker.LIBRARY
    links = (link_between(symptom.run(side), source, target, as_text=as_text) for target in located)
    return max(links, default=Link.NONE)


def support_of(link: Link, symptom: Symptom) -> Support:
    """The support that a link through the source gives to a hypothesis about this symptom.

    A value with no recorded source must have come from somewhere, so even a way that was not followed counts.

    An argument or a branch is most often just what the user chose, so there the source must lead all the way.
    """
    if link >= Link.SAME_LINE:
        return Support.CONSISTENT
    if link is Link.TRACED:
        return Support.GUESSED
    unexplained_record = symptom.by_hand and not symptom.arguments
    if link is Link.UNKNOWN and (unexplained_record or _has_no_recorded_source(symptom)):
        return Support.GUESSED
    return Support.REMOTE
