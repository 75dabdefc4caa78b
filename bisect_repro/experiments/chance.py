"""Varies the sources of chance that runs which agreed were seen to have, since a fault may show in only some runs."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.remedy import ExtremesAt, Remedy
from bisect_repro.diagnosis.wording import count, line, listing
from bisect_repro.errors import RunError
from bisect_repro.experiments.ledger import Ledger
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.trace.events import Frame, Kind, Stack, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.reader import Reader

# A fault that shows in half of all runs gets past six further ones once in 128 checks.
_RUNS_FOR_THE_USERS_LINES = 6
_RUNS_AFTER_EXTREMES = 2
_RUNS_FOR_A_LIBRARY = 2


class Source(NamedTuple):
    what: str
    stack: Stack
    runs: int
    can_be_pushed: bool = False  # to low and high numbers


def vary_chance(trials: Trials, ledger: Ledger, agreed: Trial) -> Trial | None:
    """A trial that differs, or None if all agree however the sources fall. The ledger then says what was tried."""
    if len(trials.commands) > 1:
        return None
    with agreed.readers(0) as (a, b):
        sources = [*_differing_draws(agreed, a), *_sets(a, b)]
    if not sources:
        return None
    names, made = listing(f"{source.what} at {line(source.stack)}" for source in sources), 0
    for change, why in _variations(sources):
        try:
            trial = trials.run(agreed.extent, [*ledger.remedies, *change], f"{why} {names}", against=agreed.first)
        except RunError as error:
            ledger.leave_incomplete(f"With other values from {names}, the script failed: {error.last_line}")
            return None
        if not trial.agrees:
            ledger.doubt_proofs(trial)
            return trial
        made += 1
    ledger.notes.append(f"No result changed in {count(made, 'further run')} with other values from {names}.")
    return None


def _variations(sources: list[Source]) -> Iterator[tuple[list[Remedy], str]]:
    lines = tuple(source.stack[0][:2] for source in sources if source.can_be_pushed)
    if lines:
        yield [Remedy(Cause.RNG, "low draws", ExtremesAt(low=lines))], "take low numbers from"
        yield [Remedy(Cause.RNG, "high draws", ExtremesAt(high=lines))], "take high numbers from"
    for _ in range(max(source.runs for source in sources)):
        yield [], "run again, for other values from"


def _differing_draws(agreed: Trial, run: Reader) -> Iterator[Source]:
    harmless = {(entry["op"], entry["stack"][0]["line"]) for entry in agreed.outcome.harmless if entry["stack"]}
    draws = {site.stack: site for site in run.sites if Tag.RANDOM in site.tags and Tag.POLLED not in site.tags}
    for site in draws.values():
        if not (site.stack and (site.op, site.stack[0].line) in harmless and _goes_on(run, site.stack[0])):
            continue
        if site.via:
            yield Source("the unseeded draw", site.stack, _RUNS_FOR_A_LIBRARY)
        elif site.kind is Kind.DRAW:
            yield Source("the unseeded draw", site.stack, _RUNS_AFTER_EXTREMES, can_be_pushed=True)
        else:
            yield Source("the unseeded draw", site.stack, _RUNS_FOR_THE_USERS_LINES)


def _sets(a: Reader, b: Reader) -> Iterator[Source]:
    """Two strings come in the same order under half of all hash seeds."""
    if a.environment.get(Fact.STRING_HASH) == b.environment.get(Fact.STRING_HASH):
        return
    for frame in a.noted.set_orders:
        if _goes_on(a, frame):
            yield Source("the set", (frame,), _RUNS_FOR_THE_USERS_LINES)


def _goes_on(run: Reader, frame: Frame) -> bool:
    """Whether the source lets a line's value get anywhere. If it does not, the line is ruled out."""
    reach = run.noted.reaches.get((frame.file, frame.line))
    if reach is None:
        return False
    return bool(reach.lines - {frame.line} or reach.shown or reach.leaves_file or reach.exported or reach.returned)
