"""Turns the proven remedies into a patch, and tries the patched source with nothing injected."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bisect_repro.analysis.outcome import Outcome
from bisect_repro.diagnosis import edits
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.remedy import Paste, Remedy, Rewrite, SeedAt, StartClean, Variable, ZerosAt
from bisect_repro.errors import RunError
from bisect_repro.experiments.bench import Scope
from bisect_repro.experiments.patching.diffs import Diff
from bisect_repro.experiments.patching.sources import Sources
from bisect_repro.experiments.trials import Trials
from bisect_repro.outputs import drafting


class Patch(NamedTuple):
    diff: Diff
    besides: list[Remedy]  # what no edit can do, such as setting a variable


def make_patch(trials: Trials, scope: Scope, proven: Sequence[tuple[Remedy, Finding]]) -> Patch | str:
    """A patch with which the runs agreed, or a note that says why there is none."""
    sources = trials.bench.sources
    written = [_as_an_edit(remedy, finding, sources) for remedy, finding in proven]
    if by_hand := [remedy.name for remedy in written if not isinstance(remedy.change, Rewrite | Variable | StartClean)]:
        return f"No patch was written, because no edit could be made for {by_hand[0]}. Make the changes by hand."
    # One sorted set need not be all that follows the hash seed.
    with_variables = [
        remedy if isinstance(remedy.change, Variable) else edit
        for (remedy, _), edit in zip(proven, written, strict=True)
    ]
    why_not = "No patch was written, because no edit to the source is needed."
    for remedies in [written] if written == with_variables else [written, with_variables]:
        wanted = [remedy.change.edit for remedy in remedies if isinstance(remedy.change, Rewrite)]
        if not wanted:
            break
        try:
            trial = trials.run(scope, remedies, "run the patched source, with nothing injected")
        except RunError as error:
            why_not = f"No patch was written, because the patched source failed: {str(error).splitlines()[-1][:300]}"
            continue
        if trial.agrees:
            besides = [remedy for remedy in remedies if not isinstance(remedy.change, Rewrite)]
            return Patch(sources.diff(wanted), besides)
        why_not = f"No patch was written, because with the edits that were tried, {trial.result}."
    return why_not


def with_patch_written(outcome: Outcome, patch: Patch, path: Path) -> Outcome:
    with drafting(path) as draft:
        draft.write_bytes(patch.diff.contents)
    is_here = patch.diff.folder == Path.cwd()
    described = {
        "file": str(path if is_here else path.absolute()),
        "folder": None if is_here else str(patch.diff.folder),
        "diff": patch.diff.contents.decode(errors="replace"),
        "besides": [line for remedy in patch.besides for line in remedy.advice()],
    }
    return replace(outcome, check=(outcome.check or {}) | {"patch": described})


def _as_an_edit(remedy: Remedy, finding: Finding, sources: Sources) -> Remedy:
    """The remedy itself, if no edit can be made."""
    for edit in filter(None, [remedy.written_as, _usual_edit(remedy, finding)]):
        if sources.can_make(edit):
            return replace(remedy, change=Rewrite(edit, remedy.name))
    return remedy


def _usual_edit(remedy: Remedy, finding: Finding) -> edits.Edit | None:
    match remedy.change:
        case SeedAt(line):
            return edits.FixSeed(line)
        case ZerosAt(line):
            return edits.AllocateZeros(line)
        case Paste(snippet) if outermost := [stack[-1] for stack in (finding.stack, finding.origin) if stack]:
            in_one_file = [frame[:2] for frame in outermost if frame.file == outermost[0].file]
            return edits.AddCode(min(in_one_file), snippet.code, is_setting=remedy.cause is not Cause.RNG)
    return None
