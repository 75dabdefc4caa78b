"""Whether the ranks of one run still hold the same parameters, where they are meant to."""

from bisect import bisect_left
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from bisect_repro.trace.events import Event, Holds, Kind, Role, Stack, Tag
from bisect_repro.trace.reader import Reader

Moment = tuple[int, str, str | None]  # a step, a sort of look and a model
Snapshots = dict[Moment, dict[str, int]]


class ReplicaDrift(NamedTuple):
    reference: int
    ranks: list[int]  # those unlike the reference
    step: int
    parameters: list[str]
    stack: Stack


def last_snapshots(run: Reader) -> Snapshots:
    """The replicated parameters at a run's end, which is enough, since replicas that part never meet again."""
    if not any(Tag.REPLICATED in site.tags for site in run.sites):
        return {}
    return _snapshots(run, *list(run.steps)[-3:])


def find_drift(files: Mapping[int, Path], snapshots: Mapping[int, Snapshots]) -> ReplicaDrift | None:
    reference = min(snapshots)
    apart = [rank for rank, own in snapshots.items() if _differing(snapshots[reference], own)]
    if not apart:
        return None
    with Reader(files[reference]) as first, Reader(files[apart[0]]) as other:
        steps = [step for step in first.steps if step in other.steps]

        def differing(position: int) -> list[str]:
            # With several optimizers, a model is not called in every step.
            near = steps[max(position - 2, 0) : position + 1]
            return _differing(_snapshots(first, *near), _snapshots(other, *near))

        position = min(bisect_left(range(len(steps)), True, key=lambda at: bool(differing(at))), len(steps) - 1)
        stack = next((look.site.stack for look in _looks(first, steps[position])), ())
        return ReplicaDrift(reference, apart, steps[position], differing(position), stack)


def _looks(run: Reader, step: int) -> list[Event]:
    return [look for look in run.events(step, Kind.STATE) if Tag.REPLICATED in look.site.tags]


def _snapshots(run: Reader, *steps: int) -> Snapshots:
    found: Snapshots = {}
    for look in (look for step in steps for look in _looks(run, step)):
        held = [each for each in look.of_role(Role.OUTPUT) if each.slot.holds is Holds.PARAMETER and not each.slot.note]
        found.setdefault((look.step, look.site.op, look.site.model), {each.slot.name: each.digest for each in held})
    return found


def _differing(a: Snapshots, b: Snapshots) -> list[str]:
    shared = [moment for moment in a if moment in b]
    return [name for moment in shared for name, digest in a[moment].items() if b[moment].get(name, digest) != digest]
