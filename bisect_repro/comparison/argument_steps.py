"""Finds the steps in which two runs may give their work other arguments, without aligning any."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from bisect_repro.comparison.runs import Runs
from bisect_repro.trace.events import Role
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.reader import Reader


def steps_with_other_arguments(runs: Runs, is_wanted: Callable[[float], bool]) -> Iterator[int]:
    """Each step whose arguments differ in a way that no earlier step's did. Only the wanted numbers count."""
    seen: set[frozenset[Hashable]] = {frozenset()}
    for step in runs.steps:
        if runs.agree_at(step):
            continue
        in_a = _count_arguments(runs.a, step, is_wanted)
        in_b = _count_arguments(runs.b, step - runs.offset, is_wanted)
        difference = frozenset((in_a - in_b) + (in_b - in_a))
        if difference not in seen:
            seen.add(difference)
            yield step


def _count_arguments(run: Reader, step: int, is_wanted: Callable[[float], bool]) -> Counter[Hashable]:
    """How often each op gets each argument in one step. A compiled call's constants go by its program's digest."""
    span = run.steps[step]
    rows = run.rows(span.start, span.stop)
    counts: Counter[Hashable] = Counter()
    for number, count in Counter(rows.sites.tolist()).items():
        site = run.sites[number]
        counts[site.op, site.arguments, dict(site.settings).get(Fact.PROGRAM)] += count
        for position, slot in enumerate(site.slots):
            if slot.role is not Role.SCALAR:
                continue
            digests = rows.digests[rows.offsets[:-1][rows.sites == number] + position]
            values = digests.view(np.float64 if slot.dtype == "float" else np.int64).tolist()
            counts.update((site.op, slot.name, value) for value in values if is_wanted(value))
    return counts
