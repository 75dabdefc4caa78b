"""Edits in words."""

from bisect_repro.baselines.edits.edit import Edit
from bisect_repro.baselines.edits.history import Commit
from bisect_repro.baselines.edits.ties import Tie, Tied
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.findings import Finding


def statement(edit: Edit) -> str:
    """What it is today, where, and what it was. With no full stop, since it is a finding's summary too."""
    if edit.place is None:
        subject = f"`{edit.name}`" if edit.name else "An argument"
        new, old = edit.new or "not given", edit.old or "not given"
        return f"{subject} is {new} on the command line, and was {old} in the baseline"
    line = wording.line((edit.place,))
    if edit.is_value:
        subject = f"`{edit.name}`" if edit.name else "A value"
        return f"{subject} is {edit.new} at {line}, and was {edit.old} in the baseline"
    if edit.old is None:
        return f"{line} was edited since the baseline, and is now `{edit.new}`"
    if not edit.old:
        return f"{line} is new since the baseline: `{edit.new}`"
    return f"{line} is `{edit.new}`, and was `{edit.old}` in the baseline"


def listed(edit: Edit) -> str:
    """An edit that is not blamed."""
    if edit.place is None or edit.is_value:
        return f"Edited since the baseline: {statement(edit).removesuffix(' in the baseline')}."
    line = wording.line((edit.place,))
    if not edit.new:
        return f"Removed since the baseline: {line}" + (f": {edit.old}" if edit.old else "")
    return f"{'Added' if edit.old == '' else 'Edited'} since the baseline: {line}: {edit.place.source}"


def about_commit(commit: Commit | None, *, is_uncommitted: bool) -> list[str]:
    if commit:
        return [f'That line is from commit {commit.id}, "{commit.subject}".']
    return ["That edit is not committed."] if is_uncommitted else []


def about_tie(tied: Tied, finding: Finding) -> list[str]:
    """Why this edit is blamed. Where the recording has both of its values, the finding's own evidence says so."""
    line = wording.line(finding.stack)
    match tied.tie:
        case Tie.IN_PROPORTION:
            return [f"It leads to {line}, where the runs first differ, and a value there has changed in proportion."]
        case Tie.AT_THE_LINE:
            return ["No other edit is so close to where the difference begins."]
        case Tie.LEADS_THERE:
            return [f"Of the edits, it alone leads to {line}, where the runs first differ, by the names in the source."]
    return []


def undoing(edit: Edit) -> str:
    what = f"the edit at {wording.line((edit.place,))}" if edit.place else "that change to the command"
    return f"If the results were not meant to change, undo {what}."
