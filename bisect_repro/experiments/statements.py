"""Finds the user's statement at which a difference begins, and tests it by pinning its result."""

from dataclasses import replace
from typing import NamedTuple

from bisect_repro.comparison.statements.origins import Origin
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of
from bisect_repro.diagnosis.edits import PinResult
from bisect_repro.diagnosis.evidence.needless import is_shuffled_for_prediction
from bisect_repro.diagnosis.evidence.through_python import origin_of, where_python_decides
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Confidence, Support
from bisect_repro.diagnosis.remedy import PinnedResult, Remedy
from bisect_repro.errors import RunError
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.options import Grain
from bisect_repro.trace.events import Stack

_FINER = 32
_FINEST = _FINER**2
_CHANCES = 2  # for a difference to recur, since a fault with few outcomes often repeats by luck
_MARGIN = 2  # steps; a race may strike later in a rerun


class Located(NamedTuple):
    trial: Trial
    finding: Finding


def origin_in(finding: Finding) -> Origin | None:
    return origin_of(case_of(finding).symptom)


def needs_statements(finding: Finding) -> bool:
    """Whether the trail leaves the framework, and the recording does not show the user's own line to be at fault."""
    case = case_of(finding)
    if not (case.symptom.run().is_of_python and any(where_python_decides(case.symptom))):
        return False
    is_seen = finding.confidence is Confidence.LIKELY and case.best.support >= Support.CONSISTENT
    return (
        not is_seen
        or finding.origin_library is not None
        or not finding.remedies
        or is_shuffled_for_prediction(case.symptom)
    )


def locate(trials: Trials, found: Located, remedies: list[Remedy]) -> Located | str:
    """The finding as it reads with the statements recorded, ever more closely. Or a note on why they could not be."""
    step = found.finding.step
    # A batch may be prepared in the step before its own.
    located, grain = None, Grain(steps=() if found.finding.output else (step - 1, step))
    while closer := _with_statements(trials, found, remedies, grain):
        if isinstance(closer, str):
            return located or closer
        located, origin = closer, origin_in(closer.finding)
        finest = _FINEST if origin and origin.ran.visit.is_partial else _FINER
        if origin is None or not origin.is_coarse or grain.scale >= finest:
            return located
        functions = tuple(sorted({*grain.functions, *origin.ran.visit.passed_over}))
        grain = grain._replace(scale=grain.scale * _FINER, functions=functions)
    return located or "The difference did not recur when your statements were recorded."


def _with_statements(trials: Trials, found: Located, remedies: list[Remedy], grain: Grain) -> Located | str | None:
    extent = replace(found.trial.extent, lines=grain)
    if not found.finding.output:
        extent = extent.up_to(found.finding.step + _MARGIN)
    why = "find the statement at which it begins" if grain.scale == 1 else "look closer at that statement"
    for _ in range(_CHANCES):
        try:
            trial = trials.run(extent, remedies, why)
        except RunError as error:
            return f"Recording your statements failed: {error.last_line}"
        if trial.finding:
            return Located(trial, trial.finding)
    return None


def pin_of(origin: Origin, shows_at: Stack) -> Remedy | None:
    """None for a whole loop, which has no one result."""
    ran = origin.ran
    if ran.statement.is_loop:
        return None
    before = ran.visit.inputs
    outputs = [each for each in ran.differing_outputs() if each.name in before]
    changes = tuple(each.name for each in outputs if each.a.identity == before[each.name].identity != 0)
    in_arguments = origin.value is not None and origin.value.name not in ran.visit.outputs
    in_arguments |= any(map(ran.covers, shows_at))  # it puts out what it has just computed
    edit = PinResult(ran.statement.frame[:2], changes, in_arguments)
    return Remedy(Cause.UNEXPLAINED, f"the result of {wording.line(ran.stack)} pinned", PinnedResult(edit))
