"""Turns the proven remedies into a patch, and tries the patched source with nothing injected."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bisect_repro.analysis.fields import WrittenPatch
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.diagnosis import edits
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.diagnosis.remedy import Paste, Remedy, Rewrite, SeedAt, StartClean, Variable, ZerosAt
from bisect_repro.errors import RunError
from bisect_repro.experiments.bench import Extent
from bisect_repro.experiments.patching.diffs import Diff
from bisect_repro.experiments.patching.sources import Sources
from bisect_repro.experiments.remedies import as_the_user_applies
from bisect_repro.experiments.trials import Trials
from bisect_repro.outputs import drafting


class Patch(NamedTuple):
    diff: Diff
    besides: list[Remedy]  # what no edit can do, such as setting a variable


def make_patch(trials: Trials, extent: Extent, proven: Sequence[tuple[Remedy, Finding]]) -> Patch | str:
    """A patch with which the runs agreed, or a note that says why there is none.

    They have just agreed with the `proven` remedies and nothing else, so edits that those made need no further runs.
    """
    written = [_as_an_edit(remedy, finding, trials.bench.sources) for remedy, finding in proven]
    if not all(remedy.is_a_fix for remedy in written):
        return "No patch was written, because no fix was found that could be tried."
    for remedy in written:
        if not isinstance(remedy.change, Rewrite | Variable | StartClean):
            return f"No patch was written, because no edit could be made for {remedy.name}. Make the changes by hand."
    if not _edits_in(written):
        return "No patch was written, because no edit to the source is needed."
    # The runs of one command end with a confirmation, which has nothing that only experiments add.
    last_run = [as_the_user_applies(remedy) if len(trials.commands) == 1 else remedy for remedy, _ in proven]
    patch: Patch | str = ""
    for remedies in _variants(proven, written, trials.bench.sources):
        has_run = [remedy.change for remedy in remedies] == [remedy.change for remedy in last_run]
        patch = _patch_of(remedies, trials.bench.sources) if has_run else _try_patch(trials, extent, remedies)
        if isinstance(patch, Patch):
            break
    return patch


def as_patched(remedy: Remedy, finding: Finding, sources: Sources) -> Remedy | None:
    """The edit that a patch would make in place of injected code. None if there is none, or it does something else."""
    if not isinstance(remedy.change, Paste | SeedAt | ZerosAt):
        return None
    change = _with_own_seed(_as_an_edit(remedy, finding, sources), sources).change
    if not isinstance(change, Rewrite):
        return None
    if isinstance(remedy.change, Paste):
        change = replace(change, narrowing=remedy.change.narrowing)
    return replace(remedy, name=f"the edit for {remedy.name}", change=change, stands_for=remedy)


def _variants(proven: Sequence[tuple[Remedy, Finding]], written: list[Remedy], sources: Sources) -> list[list[Remedy]]:
    """The sets of edits to try, from the one that a maintainer would like best."""
    # The script's own seeding may come after the first draw.
    with_own_seed = [_with_own_seed(remedy, sources) for remedy in written]
    # One sorted set need not be all that follows the hash seed.
    pairs = zip(proven, written, strict=True)
    with_variables = [remedy if isinstance(remedy.change, Variable) else edit for (remedy, _), edit in pairs]
    distinct = dict.fromkeys(map(tuple, (with_own_seed, written, with_variables)))
    return [list(remedies) for remedies in distinct if _edits_in(list(remedies))]


def _with_own_seed(remedy: Remedy, sources: Sources) -> Remedy:
    edit = remedy.change.edit if isinstance(remedy.change, Rewrite) else None
    if not isinstance(edit, edits.AddCode) or remedy.cause is not Cause.RNG or remedy.stands_for:
        return remedy
    beside_own = replace(edit, takes_own_seed=True)
    return replace(remedy, change=Rewrite(beside_own, remedy.name)) if sources.can_make(beside_own) else remedy


def _edits_in(remedies: list[Remedy]) -> list[edits.Edit]:
    return [remedy.change.edit for remedy in remedies if isinstance(remedy.change, Rewrite)]


def _try_patch(trials: Trials, extent: Extent, remedies: list[Remedy]) -> Patch | str:
    try:
        trial = trials.run(extent, remedies, "run the patched source, with nothing injected")
    except RunError as error:
        return f"No patch was written, because the patched source failed: {error.last_line}"
    if not trial.agrees:
        return f"No patch was written, because with the edits that were tried, {trial.result}."
    return _patch_of(remedies, trials.bench.sources)


def _patch_of(remedies: list[Remedy], sources: Sources) -> Patch:
    besides = [remedy for remedy in remedies if not isinstance(remedy.change, Rewrite)]
    return Patch(sources.diff(_edits_in(remedies)), besides)


def with_patch_written(outcome: Outcome, patch: Patch, path: Path) -> Outcome:
    with drafting(path) as draft:
        draft.write_bytes(patch.diff.contents)
    is_here = patch.diff.folder == Path.cwd()
    described: WrittenPatch = {
        "file": str(path if is_here else path.absolute()),
        "folder": None if is_here else str(patch.diff.folder),
        "diff": patch.diff.contents.decode(errors="replace"),
        "besides": [line for remedy in patch.besides for line in remedy.advice()],
    }
    assert outcome.check is not None
    return replace(outcome, check=outcome.check | {"patch": described})


def _as_an_edit(remedy: Remedy, finding: Finding, sources: Sources) -> Remedy:
    """A remedy as an edit to the source, or as it is if no edit can be made."""
    if remedy.stands_for:
        return as_the_user_applies(remedy)
    for edit in filter(None, [remedy.written_as, _usual_edit(remedy, finding)]):
        if sources.can_make(edit):
            return replace(remedy, change=Rewrite(edit, remedy.name))
    return remedy


def _usual_edit(remedy: Remedy, finding: Finding) -> edits.Edit | None:
    match remedy.change:
        case SeedAt(line):
            return edits.FixSeed(line)
        case Variable() if remedy.cause is Cause.HASH_ORDER and finding.statement:
            frame = finding.statement["stack"][0]
            return edits.SortSet((frame["file"], frame["line"]))
        case ZerosAt(line):
            return edits.AllocateZeros(line)
        case Paste(snippet) if outermost := [stack[-1] for stack in (finding.stack, finding.origin) if stack]:
            in_one_file = [frame[:2] for frame in outermost if frame.file == outermost[0].file]
            return edits.AddCode(min(in_one_file), snippet.code, is_setting=remedy.cause is not Cause.RNG)
    return None
