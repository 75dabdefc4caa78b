"""Pairs the processes and threads of two runs by where they were started and in which order, never by id or time."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from bisect_repro.analysis.ranks import Files
from bisect_repro.trace.events import Kind, Look, Role
from bisect_repro.trace.notes import ThreadStart
from bisect_repro.trace.reader import Reader

_EVENTS_OF_A_BEGINNING = 2_000


@dataclass(eq=False)
class Part:
    """One process or thread of a run."""

    number: int
    files: Files  # empty if its capture is gone
    thread: ThreadStart | None = None
    process: object = None  # tells the processes of one run apart
    is_pool_worker: bool = False
    has_a_model: bool = True
    trains_one_model: bool = False
    disturbed_from: int | None = None

    @property
    def origin(self) -> tuple[str, ...]:
        """What started it. Lines go by their text, since the script may have been edited between the runs."""
        return ("thread", *(frame.source for frame in self.thread.stack)) if self.thread else ()

    @cached_property
    def beginning(self) -> set[int]:
        """The digests of its first step."""
        if not self.files:
            return set()
        with Reader(self.files[min(self.files)]) as run:
            events = itertools.islice(run.events(min(run.steps)), _EVENTS_OF_A_BEGINNING) if run.steps else ()
            return {operand.digest for event in events for operand in event.operands}

    @cached_property
    def seeds(self) -> set[int]:
        """The numbers with which it seeded generators."""
        if not self.files:
            return set()
        with Reader(self.files[min(self.files)]) as run:
            events = (event for step in run.steps for event in run.events(step, Kind.SEED))
            return {seed.digest for event in events for seed in event.of_role(Role.SCALAR)}


def read_part(number: int, files: Files) -> Part:
    if not files:
        return Part(number, files)
    with Reader(files[min(files)]) as run:
        models = {site.model for site in run.sites if site.op == Look.FINAL}
        return Part(
            number,
            files,
            thread=run.noted.thread,
            process=run.run.get("process"),
            is_pool_worker=run.is_pool_worker,
            has_a_model=bool(run.last_step or run.sites_of(Kind.LAYER, Kind.RECORD).any()),
            trains_one_model=run.counts_updates and len(models) == 1 and None not in models,
            disturbed_from=run.noted.disturbed_from,
        )


def pair_parts(parts_a: list[Part], parts_b: list[Part]) -> dict[Part, Part]:
    """Each part of run A that has a counterpart, in order, with that counterpart."""
    of_b = _by_origin(parts_b)
    pairs: dict[Part, Part] = {}
    for origin, group in _by_origin(parts_a).items():
        pairs |= _pair_workers(group, of_b.get(origin, []))
        pairs |= _in_order(group, of_b.get(origin, []), pairs)
    pairs |= _in_order(parts_a, parts_b, pairs)
    return {part: pairs[part] for part in parts_a if part in pairs}


def _by_origin(parts: list[Part]) -> dict[tuple[str, ...], list[Part]]:
    groups = defaultdict(list)
    for part in parts:
        groups[part.origin].append(part)
    return groups


def _in_order(parts_a: list[Part], parts_b: list[Part], taken: dict[Part, Part]) -> dict[Part, Part]:
    free_a = [part for part in parts_a if part not in taken]
    free_b = [part for part in parts_b if part not in taken.values()]
    return dict(zip(free_a, free_b, strict=False))


def _pair_workers(group_a: list[Part], group_b: list[Part]) -> dict[Part, Part]:
    """Pair the workers of a pool by how alike their work begins, since a task goes to whichever is free."""
    candidates = [(a, b) for a in group_a for b in group_b if _may_be_workers(a, b)]
    candidates.sort(key=lambda pair: (len(pair[0].beginning ^ pair[1].beginning), pair[0].number != pair[1].number))
    pairs: dict[Part, Part] = {}
    for a, b in candidates:
        if a not in pairs and b not in pairs.values():
            pairs[a] = b
    return pairs


def _may_be_workers(a: Part, b: Part) -> bool:
    """Whether two processes or threads may be workers of a pool.

    Threads count as a pool once they overlap, which short ones may do in one run only.
    """
    return (a.is_pool_worker or b.is_pool_worker) if a.thread else (a.is_pool_worker and b.is_pool_worker)
