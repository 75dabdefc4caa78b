"""Makes a failure lead with the edit that it points to, and lists the other edits."""

from dataclasses import replace

from bisect_repro.analysis.outcome import Outcome
from bisect_repro.baselines.contents import Baseline
from bisect_repro.baselines.distilling import Distilled
from bisect_repro.baselines.edits import ties
from bisect_repro.baselines.edits.edit import Edit
from bisect_repro.baselines.edits.in_command import command_edits
from bisect_repro.baselines.edits.in_source import SourceEdits
from bisect_repro.baselines.edits.reach import Reaches
from bisect_repro.baselines.edits.sentences import about_commit, about_tie, listed, statement, undoing
from bisect_repro.baselines.edits.ties import Tie, Tied
from bisect_repro.baselines.moved_lines import Edits
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.findings import BlamedEdit, Finding
from bisect_repro.diagnosis.hypothesis import Confidence
from bisect_repro.trace.secrets.harmless import hides_something

_MAX_LISTED = 5


def with_edits(outcome: Outcome, baseline: Baseline, run: Distilled, moved: Edits) -> Outcome:
    """Explain the first finding by what has been edited since the baseline was recorded."""
    if not outcome.findings:
        return outcome
    first, *others = outcome.findings
    edits = command_edits(baseline.command, run.baseline.command)
    if not baseline.is_scrubbed_as_today:  # its command cannot tell whether such an argument was changed
        edits = [edit for edit in edits if not hides_something(f"{edit.old} {edit.new}")]
    renamings: list[Edit] = []
    files = {}
    for old_name, file in moved.files.items():
        in_file = SourceEdits(file, baseline.line_values.get(old_name, {}), baseline.lines_shown(old_name))
        files[file.name] = in_file
        for edit in dict.fromkeys(in_file.edits(moved.changed_lines(file))):
            (renamings if in_file.only_renames(edit) else edits).append(edit)
    reaches = Reaches(run.sources)
    ranked = sorted((ties.weigh(edit, first, reaches) for edit in edits), key=lambda tied: -tied.tie)
    if blamed := ties.to_blame(ranked, first):
        ranked.remove(blamed)
        first = _led_by(blamed, first, run, files)
    rest = [*ranked, *(Tied(edit, Tie.NONE) for edit in renamings)]
    first = replace(first, evidence=[*first.evidence, *_listing(rest)])
    return replace(outcome, findings=[first, *others])


def _led_by(blamed: Tied, finding: Finding, run: Distilled, files: dict[str, SourceEdits]) -> Finding:
    edit, place = blamed.edit, blamed.edit.place
    evidence = [f"{statement(edit)}."]
    commit = None
    if place:
        history, code = files[place.file].history, run.sources[place.file].code[place.line - 1]
        commit = history.commit_that_wrote(code)
        evidence += about_commit(commit, is_uncommitted=history.is_uncommitted(code))
    if finding.cause is not Cause.CONFIG:  # whose summary says only that a value differs
        evidence.append(wording.sentence(finding.summary))
    evidence += [*about_tie(blamed, finding), *finding.evidence]
    if place:
        is_shown_anyway = [frame[:2] for frame in finding.stack[:1]] == [place[:2]]
        finding = replace(finding, origin=() if is_shown_anyway else (place,), origin_library=None)
    return replace(
        finding,
        summary=statement(edit),
        confidence=finding.confidence if blamed.tie >= Tie.AT_THE_LINE else Confidence.POSSIBLE,
        evidence=evidence,
        fix=[undoing(edit)] if blamed.tie >= Tie.AT_THE_LINE or finding.output else [undoing(edit), *finding.fix],
        edit=BlamedEdit(
            name=edit.name or None,
            old=edit.old,
            new=edit.new,
            file=place.file if place else None,
            line=place.line if place else None,
            commit=commit.id if commit else None,
        ),
    )


def _listing(edits: list[Tied]) -> list[str]:
    lines = list(dict.fromkeys(listed(tied.edit) for tied in edits))
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"And {wording.count(len(lines) - _MAX_LISTED, 'more edit')}."]
    return lines
