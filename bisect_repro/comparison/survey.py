"""What one rank's pair of captures shows, in a form small enough to keep for hundreds of ranks."""

from typing import NamedTuple

import numpy as np

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Root
from bisect_repro.comparison.runs import Runs
from bisect_repro.comparison.scan import Scan
from bisect_repro.trace.events import Event, Phase, Role, Stack, Tag


class Beginning(NamedTuple):
    """Where a rank first differs. The smallest is where the difference began, and the others are where it spread."""

    step: int
    received: bool  # in the result of a collective
    phase: int
    position: int
    op: str
    stack: Stack
    collective: int  # if received, how many collectives the step had started before that one
    from_one_rank: bool  # it was received from a single rank, whose own op has another name


class Sent(NamedTuple):
    """A collective to which this rank gave different values in each run."""

    collective: int
    op: str
    event: int
    to_one_rank: bool

    def may_have_caused(self, beginning: Beginning) -> bool:
        """Whether this is the other end of the collective that brought a difference."""
        if beginning.from_one_rank:
            return self.to_one_rank
        return (self.collective, self.op) == (beginning.collective, beginning.op)


def arrival(root: Root) -> Event | None:
    """The result of a collective, if that is where a difference appears on this rank."""
    events = [root.pair.a, *(root.fork.writers.values() if root.fork else ())]
    return next((event for event in events if Tag.RESULT in event.site.tags), None)


def beginning(runs: Runs, scan: Scan) -> Beginning | None:
    if not scan.roots:
        return None
    event, result = scan.roots[0].pair.a, arrival(scan.roots[0])
    site = (result or event).site
    before = sum(pair.a.index < result.link for pair in _launches(runs, event.step)) if result else 0
    position = event.index - runs.a.steps[event.step].start
    phase = 0 if runs.traced else list(Phase).index(site.phase)
    from_one_rank = Tag.RECEIVES in site.tags
    return Beginning(event.step, result is not None, phase, position, site.op, site.stack, before, from_one_rank)


def differing_sends(runs: Runs, step: int) -> list[Sent]:
    launches = enumerate(_launches(runs, step)) if step in runs.steps and not runs.agree_at(step) else ()
    return [
        Sent(number, pair.a.site.op, pair.a.index, Tag.SENDS in pair.a.site.tags)
        for number, pair in launches
        if _gave_other_values(pair)
    ]


def _gave_other_values(pair: Pair) -> bool:
    return any(both.a.slot.shape == both.b.slot.shape for both in pair.differing(Role.INPUT))


def _launches(runs: Runs, step: int) -> list[Pair]:
    aligned = runs.aligned(step)
    starts = [Tag.COLLECTIVE in site.tags and Tag.RESULT not in site.tags for site in runs.a.sites]
    places = np.flatnonzero(np.array(starts)[aligned.sites]).tolist()
    return [runs.pair(int(aligned.a[place]), int(aligned.b[place])) for place in places]
