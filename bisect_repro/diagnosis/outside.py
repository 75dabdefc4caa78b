"""What could be behind values that reach a run from plain Python or NumPy, where no op leads back."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from bisect_repro.comparison.pairs import Pair
from bisect_repro.comparison.roots import Tracer
from bisect_repro.diagnosis.case import Case
from bisect_repro.trace.arrays import is_inexact
from bisect_repro.trace.definitions import decode_stack
from bisect_repro.trace.events import Frame, Kind, Role, Stack, Tag
from bisect_repro.trace.reader import Reader


class Link(IntEnum):
    """How well the source ties one line's result to another line."""

    NONE = 0
    UNKNOWN = 1
    REACHES = 2
    SAME_LINE = 3


@dataclass(frozen=True)
class Candidate:
    draw: Pair
    link: Link


def link_between(run: Reader, source: Stack, target: Stack) -> Link:
    if not source or not target:
        return Link.UNKNOWN
    start = source[0]
    if start[:2] == target[0][:2]:
        return Link.SAME_LINE
    for note in run.notes("reach across"):
        into = [frame.line for frame in target if frame.file == note["into"]]
        if (note["file"], note["line"]) == start[:2] and not set(into).isdisjoint(note["lines"]):
            return Link.REACHES
    reach = next((note for note in run.notes("reach") if (note["file"], note["line"]) == start[:2]), None)
    if reach is None:
        return Link.UNKNOWN
    here = [frame for frame in target if frame.file == start.file]
    if any(frame.line in reach["lines"] for frame in here):
        return Link.REACHES
    return Link.UNKNOWN if not here or reach["leaves_file"] else Link.NONE


def behind_round_trip(case: Case) -> Case:
    """A tensor that already differed may leave for NumPy or Python and come back. Its root is then the real one."""
    root = case.pair
    if case.fork or not (root.kind is Kind.ENTRY or (root.kind is Kind.OP and root.differing(Role.SCALAR))):
        return case
    arrived = {(both.a.digest, both.b.digest) for both in root.operands if both.differ}
    earlier = [
        pair for each in case.scan.aside.values() for pair in (each.first, each.latest) if pair.a.index < root.a.index
    ]
    for pair in sorted(earlier, key=lambda pair: -pair.a.index):
        left = {(both.a.digest, both.b.digest) for both in pair.differing(Role.OUTPUT)}
        if pair.kind not in (Kind.OP, Kind.CALL) or not left:
            continue
        unchanged = root.kind is Kind.ENTRY and not left.isdisjoint(arrived)
        # Indices that a library draws are left to the data rules, which describe the rows and the loader too.
        by_source = Tag.LEAVES in pair.a.site.tags and not pair.a.site.via
        if unchanged or (by_source and link_between(case.runs.a, pair.a.site.stack, root.a.site.stack) >= Link.REACHES):
            roots = Tracer(case.runs).roots(pair)
            return behind_round_trip(case.about(min(roots, key=lambda found: found.order))) if roots else case
    return case


def differing_draws(case: Case) -> list[Candidate]:
    """Earlier draws that differ and could have fed the root, the best tied first."""
    root, found = case.pair, {}
    for recurring in case.scan.aside.values():
        pair = recurring.latest if recurring.latest.a.index < root.a.index else recurring.first
        noticed_late = Tag.POLLED in pair.a.site.tags and pair.a.step == root.a.step
        if pair.a.index > root.a.index and not noticed_late:
            continue
        for draw in _draws_that_leave(case, pair):
            polled = Tag.POLLED in draw.a.site.tags
            link = Link.UNKNOWN if polled else link_between(case.runs.a, draw.a.site.stack, root.a.site.stack)
            # A draw that differed in earlier steps with no effect is unlikely to start having one.
            idle_before = recurring.steps > 2 and link <= Link.UNKNOWN
            if Tag.SNAPSHOT in draw.a.site.tags:  # its line is only where it was noticed, which proves no tie
                idle_before = recurring.steps > 1
            if link is not Link.NONE and not idle_before:
                found[draw.a.index] = Candidate(draw, link)
    return sorted(found.values(), key=lambda candidate: (-candidate.link, -candidate.draw.a.index))


def _draws_that_leave(case: Case, pair: Pair) -> list[Pair]:
    """An op's result gets into plain Python as a number, a list of indices, or a NumPy array."""
    outputs = [operand.slot for operand in pair.a.of_role(Role.OUTPUT)]
    if pair.draws_differ:
        fills_in_place = pair.a.site.op.endswith("_") and any(is_inexact(slot.dtype) for slot in outputs)
        return [] if fills_in_place or (pair.kind is not Kind.DRAW and pair.a.site.model) else [pair]
    if pair.kind is Kind.OP and outputs and all(math.prod(slot.shape) == 1 and not slot.device for slot in outputs):
        return [root.pair for root in Tracer(case.runs).roots(pair) if root.pair.differing(Role.GENERATOR)]
    return []


@dataclass(frozen=True)
class WorkerDraw:
    generator: str
    drawn_at: Stack
    seeding: str
    seeded_at: Stack


def differing_worker_draws(case: Case) -> list[WorkerDraw]:
    """Generators whose first draw at some line, in the same worker, found another state."""
    states_b = {key: note.get("state") for key, note in _worker_notes(case.runs.b)}
    found = [
        WorkerDraw(
            str(note["generator"]),
            decode_stack(note["stack"]),
            str(note["seed"]["how"]),
            decode_stack(note["seed"]["stack"]),
        )
        for key, note in _worker_notes(case.runs.a)
        if states_b.get(key, note.get("state")) != note.get("state")
    ]
    return list(dict.fromkeys(found))


def _worker_notes(run: Reader) -> list[tuple[tuple[object, ...], dict[str, Any]]]:
    notes = run.notes("worker draw")
    return [
        ((note["worker"], note["generator"], note["method"], *(frame[3] for frame in note["stack"][:1])), note)
        for note in notes
    ]


def set_orderings(case: Case) -> list[tuple[Frame, Link]]:
    """Lines that put a set in order and could feed the root, if the runs hash strings differently."""
    if case.runs.a.environment.get("string hash") == case.runs.b.environment.get("string hash"):
        return []
    frames = decode_stack(case.runs.a.notes("set order"))
    stacks = {event.site.stack for event in (case.pair.a, *(case.fork.writers.values() if case.fork else ()))}
    stacks = stacks - {()} or stacks
    links = [(frame, max(link_between(case.runs.a, (frame,), stack) for stack in stacks)) for frame in frames]
    return sorted((entry for entry in links if entry[1] is not Link.NONE), key=lambda entry: -entry[1])
