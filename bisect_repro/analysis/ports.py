"""Reads a comparison of a model with its port or its refactor. It says where they part, and not why."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from bisect_repro.analysis.slow_growth import blame_hyperparameters
from bisect_repro.comparison.layer_matching import By, Match
from bisect_repro.comparison.ports import PortRuns, name_of, names_in
from bisect_repro.comparison.refactors import RefactorRuns
from bisect_repro.comparison.regions import work_behind
from bisect_repro.comparison.tolerance import Drift, Measurement
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import describe_measurement
from bisect_repro.diagnosis.evidence.libraries import in_library
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Story
from bisect_repro.errors import NotComparableError
from bisect_repro.trace.events import Event, Kind, Stack, Tag


def check_names(runs: PortRuns) -> None:
    own, theirs = names_in(runs.a), names_in(runs.b)
    offer = f"{runs.a.path} has {_listed(own)}. {runs.b.path} has {_listed(theirs)}."
    if unused := runs.names.unused(own):
        raise NotComparableError(f"The name {unused[0]!r} in the mapping matches nothing. {offer}")
    for name in own:
        if (other := runs.names.translate(name)) not in (name, *theirs) and name in runs.names.entries:
            raise NotComparableError(f"The name {other!r} in the mapping matches nothing. {offer}")
    pairs = (pair for step in runs.steps for pair in runs.pairs(step))
    if not any(pair.operands and (runs.shadows_count or not pair.only_locates) for pair in pairs):
        raise NotComparableError(
            f"The captures share no named tensor in any step. {offer} Pair them with --map A_NAME=B_NAME. "
            "Layers inside compiled calls are recorded only with --inside."
        )


def _listed(names: list[str]) -> str:
    return wording.listing((repr(name[:40]) for name in names), 8) or "no layer or recorded tensor"


def notes_on_pairs(runs: PortRuns) -> list[str]:
    notes = ["Only layers and recorded tensors were compared, not single ops."]
    if isinstance(runs, RefactorRuns):
        for by in (By.WEIGHTS, By.VALUES):
            renamed = [_both_names(match) for match in runs.matches if match.by is by and match.a != match.b]
            notes += [f"Paired by their {by}: {wording.listing(renamed, 8)}."] if renamed else []
    for side, names in unpaired_names(runs).items():
        notes += [f"In run {side}, {_listed(names)} had no partner; --map pairs names."] if names else []
    return notes


def _both_names(match: Match) -> str:
    fused = f" (columns {match.columns[0]} to {match.columns[1] - 1} of the fused layer)" if match.columns else ""
    return f"{match.a} = {match.b}{fused}"


def unpaired_names(runs: PortRuns) -> dict[str, list[str]]:
    own, theirs = names_in(runs.a), names_in(runs.b)
    paired = {name: partners for name in own if (partners := set(runs.partners_of(name)).intersection(theirs))}
    taken = set().union(*paired.values())
    return {"A": [name for name in own if name not in paired], "B": [name for name in theirs if name not in taken]}


def pairs_to_json(runs: PortRuns) -> dict[str, Any]:
    matches = runs.matches if isinstance(runs, RefactorRuns) else []
    pairs = [{"a": a, "b": b, "by": str(by), "columns": columns and list(columns)} for a, b, by, columns in matches]
    return {"pairs": pairs, "unpaired": {side.lower(): names for side, names in unpaired_names(runs).items()}}


def _story(drift: Drift, beyond: Measurement, regions: dict[str, list[Event]]) -> Story:
    in_b, tensor = beyond.pair.b.site, wording.tensor(beyond.pair, beyond.operands)
    evidence = [
        wording.sentence(f"{tensor} is the first paired tensor whose error is too large"),
        f"In run B it is {name_of(in_b) or 'the whole model'}, at {wording.lines(in_b.stack)}.",
        wording.sentence(f"in {tensor}, {wording.size(beyond.gap)}")
        if beyond.gap
        else f"It is {wording.both_types(beyond.operands)}.",
        wording.against_limit(beyond.limit, drift.error_before),
    ]
    if not drift.is_jump:
        evidence.append(wording.NO_JUMP)
        summary = "the error grows slowly, as when training amplifies a difference in rounding"
        return Story(summary, evidence, ["Compare fewer steps, or in float64."])
    for side, region in regions.items():
        evidence += [f"From the tensors that agree, run {side} gets there by {_by_line(region)}."] if region else []
    fix = f"Compare how each run computes {tensor}: its constants and weights, and any unpaired work before it."
    return Story("the error jumps here", evidence, [fix])


def _regions(runs: PortRuns, beyond: Measurement) -> dict[str, list[Event]]:
    """In each run, the ops between the pairs that agree and the first that does not."""
    pairs = runs.pairs(beyond.pair.a.step, Kind.LAYER, Kind.GRADIENT, Kind.RECORD)
    agreeing = [pair for pair in pairs if pair.operands and pair.a.index < beyond.pair.a.index]
    return {
        "A": work_behind(runs.a, beyond.operands.a.source, (pair.a for pair in agreeing)),
        "B": work_behind(runs.b, beyond.operands.b.source, (pair.b for pair in agreeing)),
    }


def _line_of(op: Event) -> Stack:
    return (op.site.library,) if op.site.library else op.site.stack


def _by_line(region: list[Event]) -> str:
    lines = defaultdict(list)
    for op in region:
        lines[wording.line(_line_of(op))].append(op.site.op)
    return wording.listing((f"{line} ({wording.listing(ops, 3)})" for line, ops in lines.items()), 6)


def _first_new_work(regions: dict[str, list[Event]]) -> Event | None:
    """Run B's first op on a line that run A does not have."""
    known = {frame.source for op in regions["A"] for frame in _line_of(op)[:1]}
    computing = (op for op in regions["B"] if Tag.EXACT not in op.site.tags)
    return next((op for op in computing if _line_of(op) and _line_of(op)[0].source not in known), None)


def finding_in_port(runs: PortRuns, drift: Drift) -> Finding | None:
    beyond = drift.first_too_large
    if drift.unmeasured and not drift.measured:
        raise NotComparableError(
            f"The values of the tensors that {runs.a.path} and {runs.b.path} share were not kept, and their axes are "
            "in another order. Capture both with a larger --budget."
        )
    if beyond is None:
        return None
    cause = Cause.UNEXPLAINED if drift.is_jump else Cause.PLATFORM
    regions = _regions(runs, beyond) if drift.is_jump else {"A": [], "B": []}
    finding = describe_measurement(runs, beyond, cause, _story(drift, beyond, regions))
    if not drift.is_jump:
        finding = blame_hyperparameters(runs, beyond, finding)
    if new_work := _first_new_work(regions):
        finding = replace(finding, origin=new_work.site.stack, origin_library=in_library(runs.b, new_work.site.library))
    site = beyond.pair.a.site
    return replace(finding, module=name_of(site)) if site.kind is Kind.RECORD else finding
