"""Tells by experiment whether an output that differs is a time or a result."""

import math
import re
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bisect_repro.analysis.commands import diagnose_commands
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.analysis.output import Settled
from bisect_repro.comparison.output.differences import Difference, Weight
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.hypothesis import Confidence
from bisect_repro.diagnosis.remedy import Remedy, SteadyClock
from bisect_repro.errors import NotComparableError, RunError
from bisect_repro.experiments.bench import Bench, Extent
from bisect_repro.experiments.sources_of_chance import CLOCK
from bisect_repro.plan import Clock

WHY = "an output may be a time, so give two runs the same clock"
_A_NUMBER = re.compile(r"\d*\.?\d+(?:[eE][-+]?\d+)?")
_LATER = 1009  # seconds
_SLOWER = 2.375  # a binary fraction, so that the clock's readings stay exact


def open_doubts(outcome: Outcome, settled: Settled) -> set[str]:
    """The spots that may hold times, and that no experiment has been made for."""
    finding = outcome.findings[0] if outcome.findings else None
    if finding is None:
        return {each.spot for each in outcome.output_doubts} - settled.tried
    if finding.confidence is Confidence.LIKELY or not outcome.output_results:
        return set()
    first = outcome.output_results[0]
    if not first.could_be_a_time or first.origin in settled.with_results:
        return set()
    return {each.spot for each in outcome.output_results if each.could_be_a_time} - settled.tried


def settle(
    bench: Bench,
    commands: Sequence[Sequence[str]],
    extent: Extent,
    remedies: Sequence[Remedy],
    pair: Sequence[Path],
    outcome: Outcome,
) -> str:
    """Run with a steady clock, and note in the bench what that shows. Returns it in words.

    `pair` are the captures that the outcome compares, from one command or from two.
    """
    spots = open_doubts(outcome, bench.settled)
    bench.settled.tried |= spots
    # Bytes of no known format may hold a date from native code, which the steady clock does not reach.
    if any(each.weight is Weight.UNREAD for each in outcome.output_doubts) and bench.can_apply(CLOCK):
        remedies = [*remedies, CLOCK]
    run = partial(_run, bench, extent, remedies)
    try:
        if outcome.findings:
            shown = _test_results(bench.settled, partial(run, commands[0]), spots)
            if spots.isdisjoint(bench.settled.times):
                bench.settled.with_results.add(outcome.output_results[0].origin)
            return shown
        clock = Clock(int(time.time()))
        return _test_doubts(bench.settled, run(commands[0], clock), run(commands[-1], clock), pair, spots)
    except (RunError, NotComparableError):
        return "the script does not run like that"


def _run(bench: Bench, extent: Extent, remedies: Sequence[Remedy], command: Sequence[str], clock: Clock) -> Path:
    steady = Remedy(Cause.UNEXPLAINED, "a steady clock", SteadyClock(clock))
    return bench.run(command, extent, [*remedies, steady], WHY).capture


def _test_doubts(settled: Settled, first: Path, second: Path, pair: Sequence[Path], spots: set[str]) -> str:
    between = diagnose_commands(first, second, offset=0)
    # A result with few outcomes may agree by luck. It then equals an earlier one, which a time does not.
    followed_the_clock = spots.intersection(*(_differing(capture, first) for capture in pair))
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


def _test_results(settled: Settled, run: "partial[Path]", spots: set[str]) -> str:
    """What looks like a result is a time only if it follows the clock's pace, and nothing else.

    A value whose seed is the time follows the hour as well. One with few outcomes does not keep agreeing by luck.
    """
    clock = Clock(int(time.time()))
    slow = clock._replace(tick=clock.tick * _SLOWER)
    firsts = []
    for paced, repeats in ((clock, 2), (slow, 1)):
        firsts.append(run(paced))
        for number in range(1, repeats + 1):
            spots = spots - _differing(firsts[-1], run(paced._replace(start=paced.start + number * _LATER)))
            if not spots:
                return "it still differs, so it is no time"
    between = diagnose_commands(firsts[0], firsts[1], offset=0)
    times = spots & {each.spot for each in _differences_in(between) if _is_in_proportion(each)}
    settled.times |= times
    return "it follows the pace of the clock, so it is a time" if times else "it is no duration and no speed"


def _is_in_proportion(difference: Difference) -> bool:
    """Whether a value followed the clock's pace as a duration or a speed does. A loss at a deadline does not."""
    numbers = [_A_NUMBER.match(value or "") for value in (difference.a, difference.b)]
    low, high = sorted(float(number[0]) if number else 0.0 for number in numbers)
    return math.isclose(high, low * _SLOWER, rel_tol=0.05) and low > 0


def _differing(a: Path, b: Path) -> set[str]:
    return _spots_in(diagnose_commands(a, b, offset=0))


def _spots_in(outcome: Outcome) -> set[str]:
    return {each.spot for each in _differences_in(outcome)}


def _differences_in(outcome: Outcome) -> list[Difference]:
    return [*outcome.output_doubts, *outcome.output_aside, *outcome.output_results]
