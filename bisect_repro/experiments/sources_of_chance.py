"""Finds the kind of a cause, by pinning every source of chance and releasing them by halves."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from bisect_repro.comparison.statements.origins import Origin
from bisect_repro.diagnosis import statement_words
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.hypothesis import Story
from bisect_repro.diagnosis.remedy import FIXED_HASH_SEED, PinnedSource, Remedy, Variable
from bisect_repro.plan import Source
from bisect_repro.trace.reader import Reader

ENTROPY = Remedy(Cause.RNG, "the system's entropy pinned", PinnedSource(Source.ENTROPY))
ADDRESSES = Remedy(Cause.HASH_ORDER, "the addresses in memory pinned", PinnedSource(Source.ADDRESSES))
CLOCK = Remedy(Cause.RNG, "the clock pinned", PinnedSource(Source.CLOCK))
UNFILLED = Remedy(Cause.UNINITIALIZED, "new memory filled with zeros", PinnedSource(Source.UNFILLED))
NAMES = Remedy(Cause.RNG, "temporary names pinned", PinnedSource(Source.NAMES))
ONE_PROCESSOR = Remedy(Cause.THREADS, "a single processor", PinnedSource(Source.PROCESSORS))
SOURCES = (ENTROPY, ADDRESSES, FIXED_HASH_SEED, CLOCK)  # the first two are often needed together
_POOLS = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
_ONE_THREAD = "That gives up the speed of several threads."
_Pin = TypeVar("_Pin")


def one_thread(origin: Origin) -> list[Remedy]:
    """The variables that size the common pools of threads, and those that the origin's libraries may have."""
    own = [f"{callee.package.upper()}_MAX_THREADS" for callee in (origin.on_threads or origin.ran).statement.callees]
    return [Remedy(Cause.THREADS, f"{name}=1", Variable(name, "1")) for name in dict.fromkeys([*_POOLS, *own])]


def fewest(pins: Sequence[_Pin], suffice: Callable[[list[_Pin]], bool], kept: Sequence[_Pin] = ()) -> list[_Pin]:
    """Those of the pins that are needed beside `kept`. All of them together are known to suffice."""
    if len(pins) == 1:
        return list(pins)
    first, second = pins[: len(pins) // 2], pins[len(pins) // 2 :]
    for half in (first, second):
        if suffice([*kept, *half]):
            return fewest(half, suffice, kept)
    of_first = fewest(first, suffice, [*kept, *second])
    return [*of_first, *fewest(second, suffice, [*kept, *of_first])]


def narrower_than(needed: list[Remedy], *, has_a_name: bool) -> Remedy | None:
    """A pin that may do the same and tell more. `has_a_name` says that a made-up name may reach the result."""
    if ADDRESSES in needed:  # memory that is used again often holds addresses, and hashes too
        return UNFILLED
    return NAMES if needed == [ENTROPY] and has_a_name else None


def what_it_shows(needed: list[Remedy], run: Reader, origin: Origin) -> tuple[Cause, Story]:
    """The cause and its story, if just these pins remove the difference. With none, no pin did."""
    place = statement_words.place_of(origin)
    libraries = statement_words.libraries_of(run, origin)
    who = f"{libraries} at {place}" if libraries else place
    if not needed or ONE_PROCESSOR in needed:
        return Cause.THREADS if needed else Cause.ATOMIC_REDUCTION, _of_a_race(origin, place, who)
    if any(remedy.cause is Cause.THREADS for remedy in needed):
        return Cause.THREADS, Story(f"threads race in {who}", [], [_ONE_THREAD])
    if NAMES in needed:
        fix = f"Use a fixed name at {place}, or keep that name out of what is computed."
        return Cause.RNG, Story(f"a temporary name from {who} reaches the result", [], [fix])
    if UNFILLED in needed:
        fix = f"Fill every element of what {place} makes or reads, as by starting from zeros."
        return Cause.UNINITIALIZED, Story(f"{who} gives out memory that was never filled", [], [fix])
    if ADDRESSES in needed:
        fix = f"Sort what goes into or comes out of {place}, by a key that is the same in every run."
        summary = f"{who} depends on addresses in memory, as the order of a hash table can"
        return Cause.HASH_ORDER, Story(summary, [], [fix])
    if CLOCK in needed:
        return Cause.RNG, Story(f"{who} depends on the clock", [], [f"Give {who} a fixed time, or a fixed seed."])
    if ENTROPY in needed and not libraries:
        return Cause.RNG, Story(
            f"{place} draws from the system's entropy", [], [f"Take the chance at {place} from a seeded generator."]
        )
    if ENTROPY in needed:
        fix = (
            f"Give {who} a seed, if it takes one. If not, it may key a hash table with that entropy: "
            "sort what it gives before that is used."
        )
        return Cause.RNG, Story(f"{who} draws from the system's entropy", [], [fix])
    return Cause.HASH_ORDER, Story(f"{who} follows the string hash seed", [])


def _of_a_race(origin: Origin, place: str, who: str) -> Story:
    if (origin.query or origin.ran).visit.is_concurrent:
        # It runs in a thread or a worker itself, so the race need not be in a library that it calls.
        fix = f"Run {place} and what it calls on one thread, or put its results in a fixed order before they are used."
        return Story(f"threads or workers race at {place}", [], [fix, _ONE_THREAD])
    fix = f"Have {who} work on one thread, or put its results in a fixed order before they are used."
    return Story(f"threads or workers race in {who}", [], [fix, _ONE_THREAD])
