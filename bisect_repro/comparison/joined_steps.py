"""Joins steps where only the way of counting them keeps two runs apart. With no optimizer, each model call is one."""

from collections.abc import Set

from bisect_repro.comparison.keys import line_key
from bisect_repro.trace.events import Kind, Look
from bisect_repro.trace.reader import Reader


def makes_updates(run: Reader) -> bool:
    return run.counts_updates and run.last_step > 0


def join_extra_calls(a: Reader, b: Reader) -> None:
    """Join each call from a line that the other run lacks to the next step, if the runs then end together."""
    if a.counts_updates or b.counts_updates or a.last_step == b.last_step or a.has_window or b.has_window:
        return
    lines_a, lines_b = ({line_key(site) for site in run.sites if site.kind is Kind.INPUT} for run in (a, b))
    if lines_a == lines_b or lines_a.isdisjoint(lines_b):
        return
    extra_a, extra_b = _calls_from(a, lines_a - lines_b), _calls_from(b, lines_b - lines_a)
    if a.last_step - len(extra_a) == b.last_step - len(extra_b):
        a.join_steps(extra_a)
        b.join_steps(extra_b)


def join_dry_update(a: Reader, b: Reader) -> None:
    """Earlier releases counted a step for an update that only makes an optimizer's state."""
    for older, newer in ((a, b), (b, a)):
        if older.last_step == newer.last_step + 1 and (_first_updates(older), _first_updates(newer)) == (1, 2):
            older.join_steps([] if any(older.events(0, Kind.LOSS)) else [0])


def _first_updates(run: Reader) -> int:
    return len(list(run.looks(0, Look.UPDATE)))


def join_all_calls(run: Reader) -> None:
    """Make one step of an evaluation, as it is in a run that has trained before it."""
    run.join_steps(range(run.last_step))


def _calls_from(run: Reader, lines: Set[object]) -> list[int]:
    """The steps that a call from one of these lines ends."""
    steps = (step for step in run.steps if step < run.last_step) if lines else ()
    return [step for step in steps if any(line_key(call.site) in lines for call in run.events(step, Kind.INPUT))]
