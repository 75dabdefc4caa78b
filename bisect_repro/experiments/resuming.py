"""Finds all that a checkpoint lacks, by giving the resumed run the first run's state and taking that away by halves."""

import ast
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.describe import case_of, revised
from bisect_repro.diagnosis.edits import RunBefore
from bisect_repro.diagnosis.evidence.needless import only_predicts
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import PinnedState, Remedy
from bisect_repro.diagnosis.symptom import Symptom
from bisect_repro.errors import NotComparableError, RunError
from bisect_repro.experiments.bench import Extent, Made
from bisect_repro.experiments.ledger import Ledger
from bisect_repro.experiments.sources_of_chance import fewest
from bisect_repro.experiments.trials import Trial, Trials
from bisect_repro.plan import PIN_STATE, Line
from bisect_repro.source.syntax import Function, parse
from bisect_repro.trace.events import Kind, Stack
from bisect_repro.trace.reader import Reader

_NOT_RESUMED = "The second command does not start from a checkpoint of the first, as far as its first weights show."


class ShownByAPin(NamedTuple):
    path: str
    at_the_save: str
    after_the_load: str

    def tell(self, _: Symptom) -> Story:
        name = self.path if " " in self.path else f"`{self.path}`"
        differs = f"after the load, run B has other values for {name} than run A had at the save"
        if self.at_the_save != self.after_the_load:
            differs = f"{name} is {self.at_the_save} at the save, and {self.after_the_load} after the load"
        fix = f"Save {name} in the checkpoint and load it, or set it after the load."
        return Story(f"the checkpoint did not restore {self.path}", [wording.sentence(differs)], [fix])


class Resuming:
    def __init__(self, trials: Trials, ledger: Ledger) -> None:
        self._trials = trials
        self._ledger = ledger
        self._tried: dict[tuple[bool, frozenset[str] | None], Trial | None] = {}
        self._whole: Made | None = None  # a run of the first command whose files are still as it left them

    def run(self) -> bool:
        """Returns whether the resumed run agrees with the whole one in the end."""
        ledger = self._ledger
        try:
            trial = self._trials.run(Extent(None), ledger.remedies, "resume from what the first command left")
        except NotComparableError as error:
            raise RunError(f"{_NOT_RESUMED} {error}") from error
        ledger.latest = trial
        step = trial.outcome.compared["step_offset"]
        if step < 0 or not (step or _only_loads(trial)):
            ledger.leave_incomplete(_NOT_RESUMED)
            return False
        if trial.finding is None:
            return trial.agrees
        ledger.add_finding(trial, trial.finding)
        with trial.last.read(trial.finding.rank) as resumed:
            line = _line_after_the_load(resumed)
        pin = PinnedState(step, None, RunBefore(line, f"{PIN_STATE}()") if line else None)
        pins = [pin, replace(pin, with_settings=True)] if step else [replace(pin, with_settings=True)]
        if not any(self._prove(trial, trial.finding, each) for each in pins):
            ledger.findings[-1] = trial.finding.saying(
                "It remained with all the state that could be copied from run A."
            )
            ledger.findings += trial.outcome.findings[1:]
            return False
        return ledger.latest.agrees

    def _prove(self, first: Trial, finding: Finding, pin: PinnedState) -> bool:
        """Returns whether any piece was proven."""
        ledger, with_all = self._ledger, self._with(pin, None)
        pieces = self._differing()

        def suffice(paths: list[str]) -> bool:
            trial = self._with(pin, paths)
            if trial is None:
                return False
            return trial.agrees if with_all and with_all.agrees else trial.clears(finding, first)

        self._tried[pin.with_settings, frozenset(pieces)] = with_all
        suspects = [each.subject for each in first.outcome.findings if each.subject in pieces]
        enough = next((paths for paths in (suspects, list(pieces)) if paths and suffice(paths)), None)
        if enough is None:
            return False
        needed = fewest(enough, suffice)
        last = self._with(pin, needed)
        if last is None or not suffice(needed):
            return False
        proven = [_proven(first, finding, ShownByAPin(path, *pieces[path])) for path in needed]
        ledger.findings[-1:] = [*proven, *last.outcome.findings]
        ledger.proven.append((_remedy(pin, needed), proven[0]))
        ledger.latest = last
        return True

    def _with(self, pin: PinnedState, paths: list[str] | None) -> Trial | None:
        """A trial in which the resumed run gets these pieces, or all that differ. None if the script then fails."""
        key = pin.with_settings, None if paths is None else frozenset(paths)
        if key not in self._tried:
            remedy = _remedy(pin, paths)
            try:
                self._tried[key] = self._run(remedy)
            except (RunError, NotComparableError):
                self._trials.bench.say("  the script failed")
                self._tried[key] = None
        return self._tried[key]

    def _run(self, remedy: Remedy) -> Trial:
        whole, self._whole = self._whole, None
        trial = self._trials.run(Extent(None), [*self._ledger.remedies, remedy], f"try {remedy.name}", against=whole)
        with Reader(trial.last.capture) as resumed:
            output = resumed.output()
        if output and not output.files:
            self._whole = trial.first
        return trial

    def _differing(self) -> dict[str, list[str]]:
        """The pieces that the last resumed run was given on any rank, each at the save and after the load."""
        reports = sorted(self._trials.bench.pinned.folder.glob("differing-*"))
        return {path: shown for report in reports for path, shown in json.loads(report.read_text()).items()}


def _only_loads(trial: Trial) -> bool:
    """Whether the first run fits a model in one go, and the second only uses one."""
    with trial.readers(0) as (whole, resumed):
        return only_predicts(resumed) and not only_predicts(whole)


def _remedy(pin: PinnedState, paths: list[str] | None) -> Remedy:
    what = wording.listing(paths) if paths else "all the state and settings" if pin.with_settings else "all the state"
    return Remedy(
        Cause.CONFIG, f"{what} taken from the whole run", replace(pin, paths=None if paths is None else tuple(paths))
    )


def _proven(trial: Trial, first: Finding, piece: ShownByAPin) -> Finding:
    """The finding that names this piece or, if none does, one at the first difference."""
    named = next((each for each in trial.outcome.findings if each.subject == piece.path), None)
    if piece.path.startswith("the ") and first.cause is Cause.CONFIG and case_of(first).symptom.state:
        named = first  # which says which of a model's tensors it is
    case = case_of(named or first)
    hypothesis = case.best if named else Hypothesis(Cause.CONFIG, Support.TESTED, piece, subject=piece.path)
    shown = "With its value from run A put back after the load the difference is gone, and without it is not."
    return revised(named or first, case.with_proof_of(hypothesis)).saying(shown)


def _line_after_the_load(run: Reader) -> Line | None:
    """The statement that leads to the first use and holds no load. None if one statement does both."""
    use = next((event.site.stack for event in run.events(0, Kind.INPUT, Kind.LOSS, Kind.CALL) if event.site.stack), ())
    loads = run.noted.loads
    before = [load for load in loads if use and load[-1][:2] <= use[-1][:2]]
    return next(_statements_that_only_use(Path(run.folder), use, before), None)


def _statements_that_only_use(folder: Path, use: Stack, loads: list[Stack]) -> Iterator[Line]:
    """From the outside in."""
    for frame in reversed(use):
        last_load = max((load[-1].line for load in loads if load[-1].file == frame.file), default=0)
        tree = parse(str(folder / frame.file))
        nodes = (node for node in (ast.walk(tree) if tree else ()) if not isinstance(node, Function | ast.ClassDef))
        for node in nodes:
            if isinstance(node, ast.stmt) and last_load < node.lineno <= frame.line <= (node.end_lineno or 0):
                yield frame.file, node.lineno
        loads = [load[:-1] for load in loads if load[-1] == frame and load[:-1]]
        if not loads:
            return
