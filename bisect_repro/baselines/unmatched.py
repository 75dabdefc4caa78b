"""Finds results that only the baseline or only this run has, and that so were not compared.

Between two captures, work that one run alone does is harmless. A baseline stands for what must stay as it is, so a
result that has been dropped or renamed must not pass, and a new one must not seem to be guarded.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.analysis import missing
from bisect_repro.analysis.outcome import Outcome, with_missing
from bisect_repro.baselines.contents import Baseline
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.findings import Verdict
from bisect_repro.trace.events import Kind, Look, Missing, Phase, Site, Tag
from bisect_repro.trace.notes import OutputPlace

_SHOW_THE_RESULTS = (Kind.LAYER, Kind.LOSS, Kind.STATE, Kind.RECORD)
_MODEL_CALL = "a call of the model"
_SAVE = "a save"


class _Result(NamedTuple):
    name: str
    step: int | None  # None in a run of several processes or threads, which may share out their steps by chance


def with_unmatched_results(outcome: Outcome, baseline: Baseline, run: Baseline) -> Outcome:
    """Withdraw an agreement, if one side has a result that the other lacks."""
    if outcome.verdict in (Verdict.DIVERGED, Verdict.INCOMPLETE):
        return outcome
    every_op_counts = _has_only_ops(baseline) and _has_only_ops(run)
    by_step = len(baseline.parts) == len(run.parts) == 1
    stored = list(_results(baseline, every_op_counts, by_step))
    new = list(_results(run, every_op_counts, by_step))
    if (lost := _first_unmatched(stored, new)) or (
        lost := _first_unmatched(list(_uses(baseline, by_step)), list(_uses(run, by_step)))
    ):
        text = f"The baseline holds {_describe(*lost)}, and this run lacks it."
    elif added := _first_unmatched(new, stored):
        text = f"This run has {_describe(*added)}, and the baseline lacks it."
    else:
        return outcome
    if every_op_counts:
        text += " The run has no model, so any op may be a result. Pass the results to run.record to hold only those."
    return with_missing(outcome, [missing.entry(Missing.ONE_RUN, text)])


def _has_only_ops(run: Baseline) -> bool:
    """Whether the run has no model, and prints, saves and records nothing."""
    if run.parts[0].notes.get(OutputPlace.stored_name):
        return False
    sites = (site for part in run.parts for site in part.sites)
    return not any(site.kind in _SHOW_THE_RESULTS or site.derived for site in sites)


def _sites_by_step(run: Baseline) -> Iterator[tuple[int, Site]]:
    for part in run.parts:
        start = 0
        for step, end in part.step_ends:
            for number in part.events.sites[start:end]:
                yield step, part.sites[number]
            start = end


def _results(run: Baseline, every_op_counts: bool, by_step: bool) -> Iterator[tuple[_Result, Site]]:
    for step, site in _sites_by_step(run):
        if _is_a_result(site, every_op_counts):
            yield _Result(site.op, step if by_step else None), site


def _uses(run: Baseline, by_step: bool) -> Iterator[tuple[_Result, Site]]:
    """The calls of a model, as for an evaluation, and the first save. More of them may be added."""
    has_saved = False
    for step, site in _sites_by_step(run):
        if site.kind is Kind.INPUT or (site.kind is Kind.CALL and site.phase is Phase.USE):
            yield _Result(_MODEL_CALL, step if by_step else None), site
        elif site.op == Look.SAVED and not has_saved:
            has_saved = True
            yield _Result(_SAVE, None), site


def _is_a_result(site: Site, every_op_counts: bool) -> bool:
    if every_op_counts:
        return site.kind in (Kind.OP, Kind.CALL) and Tag.VIEW not in site.tags
    return site.kind is Kind.RECORD and Tag.DATA not in site.tags


def _first_unmatched(
    results: list[tuple[_Result, Site]], others: list[tuple[_Result, Site]]
) -> tuple[_Result, Site] | None:
    available = Counter(result for result, _ in others)
    for result, site in results:
        if not available[result]:
            return result, site
        available[result] -= 1
    return None


def _describe(result: _Result, site: Site) -> str:
    what = f'the recorded value "{result.name}"' if site.kind is Kind.RECORD else f"the result of {result.name}"
    if result.name in (_MODEL_CALL, _SAVE):
        what = result.name
    where = f" at {wording.line(site.stack)}" if site.stack else ""
    when = "" if result.step is None else f" in step {result.step}"
    return what + where + when
