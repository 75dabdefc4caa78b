"""Questions about calls in scikit-learn's interface: who takes part in one, and what happens within it.

A call is recorded as it ends, and its link leads to the first event within it.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import NO_EVENT, Event, Holds, Kind, Role, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import Estimator, OwnSeed
from bisect_repro.trace.reader import Reader

_MAX_DRAWS = 16


def is_estimator_call(event: Event) -> bool:
    return event.site.kind is Kind.CALL and Tag.ESTIMATOR in event.site.tags


def estimators_in(run: Reader, call: Event) -> list[Estimator]:
    """The one that is called, and then those among its parameters."""
    number = call.setting(Fact.ESTIMATORS)
    return run.noted.estimators.get(number, []) if isinstance(number, int) else []


def owner_of(run: Reader, call: Event, parameter: str) -> Estimator | None:
    """The estimator to which a parameter belongs, such as the step `svc` for `svc__C`."""
    path = parameter.rpartition("__")[0]
    return next((each for each in estimators_in(run, call) if each.path == path), None)


def call_around(runs: Runs, event: Event) -> Pair | None:
    """The innermost call during which an event of run A happened, if both runs made that call."""
    if not runs.both_record_estimators:
        return None
    start, stop = event.index + 1, runs.a.steps[event.step].stop
    if start >= stop:
        return None
    rows = runs.a.rows(start, stop)
    spans_it = runs.a.sites_of(Kind.CALL)[rows.sites] & (rows.links != NO_EVENT) & (rows.links <= event.index)
    for offset in np.flatnonzero(spans_it).tolist():
        if is_estimator_call(runs.a.event(start + offset)):
            partner = runs.partner("A", start + offset)
            return None if partner is None else runs.pair(start + offset, partner)
    return None


def own_draws(runs: Runs, call: Pair) -> list[Pair]:
    """The differing draws that a call made itself, as opposed to the calls within it. The earliest come first."""
    called = estimators_in(runs.a, call.a)[:1]
    if call.a.link == NO_EVENT or any(each.seed is OwnSeed.UNUSED for each in called):
        return []
    return list(islice(_own_draws(runs, call), _MAX_DRAWS))


def _own_draws(runs: Runs, call: Pair) -> Iterator[Pair]:
    start, stop = call.a.link, call.a.index
    rows = runs.a.rows(start, stop)
    own = runs.a.sites_of(Kind.DRAW)[rows.sites].copy()
    inner_calls = runs.a.sites_of(Kind.CALL)[rows.sites] & (rows.links >= start)
    for offset in np.flatnonzero(inner_calls).tolist():
        own[rows.links[offset] - start : offset] = False
    for index in (start + np.flatnonzero(own)).tolist():
        partner = runs.partner("A", index)
        if partner is not None and (draw := runs.pair(index, partner)).draws_differ:
            yield draw


def is_spent_within_a_call(runs: Runs, draw: Pair, root: Pair) -> bool:
    """Whether a draw was made during a call that shows its whole effect: none, or the difference at the root."""
    call = call_around(runs, draw.a)
    return call is not None and (call.a.index == root.a.index or not call.differing(Role.OUTPUT))


def outer_call_to_blame(runs: Runs, root: Root) -> Root:
    """Move the root out to the pipeline or search around it, if that call's own parameters or draws differ.

    Such a call chooses the data and the parameters of the calls within it.
    """
    pair = root.pair
    if Tag.ESTIMATOR not in pair.a.site.tags or not _was_given_something_else(root):
        return root
    changed = {(a, b) for _, a, b in pair.differing_arguments()}
    around = call_around(runs, pair.a)
    while around:
        others = {(a, b) for _, a, b in around.differing_arguments()} - changed
        explains_it = others and not (changed and around.a.setting(Fact.PACKAGE) is None)
        if not around.differing(Role.INPUT) and (explains_it or own_draws(runs, around)):
            return Root(around)
        around = call_around(runs, around.a)
    return root


def _was_given_something_else(root: Root) -> bool:
    if root.fork:
        return root.fork.operands.a.slot.holds is not Holds.FITTED
    return root.pair.kind is Kind.ENTRY or bool(root.pair.differing_arguments())
