"""How the data of two runs differs, row by row, and how their loaders are set."""

from typing import NamedTuple

from bisect_repro.comparison.pairs import Operands, Pair
from bisect_repro.comparison.rows import DataChange, Pattern, classify
from bisect_repro.comparison.runs import Runs
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.trace.events import Kind, Role

REARRANGED = (Pattern.REORDERED, Pattern.MOVED, Pattern.COLUMNS, Pattern.RELABELLED)
_MAX_TENSORS = 4


class View(NamedTuple):
    """One tensor of data, and how it differs."""

    pair: Pair
    operands: Operands
    change: DataChange


def clearest_view(symptom: Symptom) -> View | None:
    """The tensor whose rows tell most about how the data differs: the root's own, or the batch that it becomes."""
    runs = symptom.runs
    own = _views(runs, symptom.pair)
    known = list(filter(_is_known, own))
    if known and known[0].change.pattern in REARRANGED:
        return known[0]
    if batch := _next_differing_batch(runs, symptom.pair):
        known += filter(_is_known, _views(runs, batch))
    shuffled = [view for view in known if view.change.pattern in (Pattern.MOVED, Pattern.REORDERED)]
    return next(iter(shuffled or known or own), None)


def _is_known(view: View) -> bool:
    return view.change.pattern is not Pattern.UNKNOWN


def _next_differing_batch(runs: Runs, root: Pair) -> Pair | None:
    for pair in runs.pairs(root.a.step, Kind.BATCH, Kind.INPUT, differing=True):
        if pair.a.index > root.a.index:
            return pair
    return None


def _views(runs: Runs, pair: Pair) -> list[View]:
    tensors = pair.differing(Role.OUTPUT)[:_MAX_TENSORS]
    return [View(pair, operands, classify(runs, pair, operands)) for operands in tensors]


def change_of(symptom: Symptom) -> DataChange:
    view = clearest_view(symptom)
    return view.change if view else DataChange(Pattern.UNKNOWN)


def differing_batch(symptom: Symptom) -> Pair | None:
    """The first batch from a loader that differs in the root's step."""
    return next(symptom.runs.pairs(symptom.step, Kind.BATCH, differing=True), None)


def loader_settings(symptom: Symptom) -> list[Change]:
    """Every setting of the loader whose batch differs, with its value in each run."""
    batch = differing_batch(symptom)
    if batch is None:
        return []
    return [Change(name, value, batch.b.setting(name)) for name, value in batch.a.site.settings]


def changed_loader_settings(symptom: Symptom) -> list[str]:
    return [setting.name for setting in loader_settings(symptom) if setting.a != setting.b]
