"""Tells by experiment whether an output that differs is a time or a result."""

import time
from collections.abc import Sequence
from pathlib import Path

from bisect_repro.analysis.commands import diagnose_commands
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.analysis.output import Settled
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.remedy import Remedy, SteadyClock
from bisect_repro.errors import NotComparableError, RunError
from bisect_repro.experiments.bench import Bench, Extent

WHY = "an output may be a time, so give two runs the same clock"


def open_doubts(outcome: Outcome, settled: Settled) -> set[str]:
    """The spots that no experiment has been made for."""
    return set() if outcome.findings else {each.spot for each in outcome.output_doubts} - settled.tried


def settle(
    bench: Bench,
    commands: Sequence[Sequence[str]],
    extent: Extent,
    remedies: Sequence[Remedy],
    pair: Sequence[Path],
    spots: set[str],
) -> str:
    """Run twice with a steady clock, and note in the bench what that shows. Returns it in words.

    `pair` are the captures that differ at the spots, from one command or from two.
    """
    settled = bench.settled
    settled.tried |= spots
    steady = [*remedies, Remedy(Cause.UNEXPLAINED, "a steady clock", SteadyClock(time.time()))]
    try:
        first, second = (bench.run(command, extent, steady, WHY).capture for command in (commands[0], commands[-1]))
        between = diagnose_commands(first, second, offset=0)
        # A result with few outcomes may agree by luck. It then equals an earlier one, which a time does not.
        followed_the_clock = spots.intersection(*(_differing(capture, first) for capture in pair))
    except (RunError, NotComparableError):
        return "the script does not run like that"
    if any(finding.output is None for finding in between.findings):
        return "the training itself differs"
    still_differing = spots & _spots_in(between)
    settled.results |= still_differing
    if (between.findings or between.output_doubts) and not still_differing:
        return "another output differs, so that shows nothing"
    settled.times |= followed_the_clock - still_differing
    if still_differing:
        return "it still differs, so it is no time"
    return "it agrees, so it is a time" if spots <= settled.times else "it agrees, perhaps by luck"


def _differing(a: Path, b: Path) -> set[str]:
    return _spots_in(diagnose_commands(a, b, offset=0))


def _spots_in(outcome: Outcome) -> set[str]:
    return {each.spot for each in (*outcome.output_doubts, *outcome.output_aside, *outcome.output_results)}
