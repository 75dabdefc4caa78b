"""What only a baseline can add to a report: files that an earlier run left, and another machine."""

import re
from dataclasses import replace

from bisect_repro.analysis.fields import DifferingFact
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.baselines.contents import Baseline
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Verdict
from bisect_repro.reports import phrases
from bisect_repro.trace.advice import Advice
from bisect_repro.trace.notes import AdviceNote, FileRead
from bisect_repro.trace.saved_names import digest_of_name

_VERSION = re.compile(r"[0-9]+(\.[0-9]+)+\S*")


def with_leftover_files(outcome: Outcome, baseline: Baseline, files_read: list[FileRead]) -> Outcome:
    """Warn of a file that a failing run read, if the baseline's run saved one of that name."""
    if outcome.verdict not in (Verdict.DIVERGED, Verdict.INCOMPLETE):
        return outcome
    saved = {save["file"] for part in baseline.parts for save in part.notes.get("save", [])}
    for file in files_read:
        if digest_of_name(file.path) in saved:
            warning = (
                f"This run read {file.path} at {wording.line(file.stack)}, and the baseline's run saved a file of that "
                "name. If an earlier run left it there, delete it and verify again."
            )
            return replace(outcome, warnings=[warning, *outcome.warnings])
    return outcome


def with_other_machine(outcome: Outcome, baseline: Baseline, *, tolerant: bool) -> Outcome:
    """Say how the machine differs from the baseline's, in what can change a result."""
    advice = baseline.parts[0].notes.get(AdviceNote.stored_name, [])
    influences = Advice(map(AdviceNote.from_stored, advice)).influences
    causes = {influence.fact: influence.cause for influence in influences} | {"cpu": Cause.PLATFORM}
    by_sort: dict[str, list[str]] = {}
    for entry in outcome.context:
        if causes.get(entry["name"]) in (Cause.PLATFORM, Cause.THREADS):
            sort = _sort_of_difference(entry, causes[entry["name"]])
            was, now = phrases.value(entry["a"]), phrases.value(entry["b"])
            by_sort.setdefault(sort, []).append(f"{entry['name']} was {was} and is now {now}")
    said = [f"The baseline was recorded {sort}: {'; '.join(facts)}." for sort, facts in by_sort.items()]
    runs = [outcome.runs[0] | {"baseline": True}, outcome.runs[1]]
    if not outcome.findings:
        return replace(outcome, runs=runs, unobserved=[*said, *outcome.unobserved])
    if said and not tolerant:
        said.append("That alone can change how numbers round. A tolerant comparison (--tolerant) accepts rounding.")
    return replace(outcome, runs=runs, warnings=[*said, *outcome.warnings])


def _sort_of_difference(entry: DifferingFact, cause: str) -> str:
    if cause == Cause.THREADS:
        return "with another number of threads"
    return "with other library versions" if _VERSION.fullmatch(str(entry["a"])) else "on other hardware"
