"""Weighs what ties each edit to a finding, and picks the edit to blame if the evidence singles one out."""

import math
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from bisect_repro.baselines.edits import literals
from bisect_repro.baselines.edits.edit import Edit, value_of
from bisect_repro.baselines.edits.reach import Reaches, identifier_of
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.findings import Finding
from bisect_repro.trace.events import Seeding

# The other causes make runs differ with no edit at all, so an edit that merely leads to the place explains nothing.
_CAUSED_BY_EDITS = (Cause.CONFIG, Cause.CONTROL_FLOW, Cause.DATA, Cause.UNEXPLAINED)
_SAME_NUMBER = 1e-6


class Tie(IntEnum):
    NONE = auto()
    LEADS_THERE = auto()  # by names in the source, which lead to too much
    AT_THE_LINE = auto()  # the finding's own statement was edited, or uses the edited value
    IN_PROPORTION = auto()  # it leads there, and the recorded value has changed by the same factor
    SAME_VALUES = auto()  # the recording has its old and its new value


class Tied(NamedTuple):
    edit: Edit
    tie: Tie

    @property
    def is_recorded(self) -> bool:
        return self.tie >= Tie.IN_PROPORTION


def weigh(edit: Edit, finding: Finding, reaches: Reaches) -> Tied:
    """An edit with its best tie. That of a whole line may be narrowed to the value that the recording shows."""
    leads_there = reaches.leads_to(edit, (*finding.stack, *finding.origin))
    for change in finding.changes:
        if tied := _by_values(edit, change, leads_there):
            return tied
    if any(reaches.is_at(edit, frame) for frame in (*finding.stack[:1], *finding.origin[:1])):
        return Tied(edit, Tie.AT_THE_LINE)
    return Tied(edit, Tie.LEADS_THERE if leads_there else Tie.NONE)


def to_blame(ranked: Sequence[Tied], finding: Finding) -> Tied | None:
    """The edit that a finding should lead with, of those that can change a result. The best tied come first."""
    if not ranked or ranked[0].tie is Tie.NONE:
        return None
    best, *others = ranked
    if best.is_recorded:
        return best
    rivals = [other for other in others if other.tie is best.tie]
    if rivals or _contradicts(best.edit, finding):
        return None
    if best.tie is Tie.AT_THE_LINE:
        return best if finding.cause in _CAUSED_BY_EDITS or _has_other_seeds(finding) else None
    return best if _leading_there_is_enough(best.edit, [other.edit for other in others], finding) else None


def _leading_there_is_enough(edit: Edit, others: Sequence[Edit], finding: Finding) -> bool:
    if finding.cause not in _CAUSED_BY_EDITS:
        return False
    if any(other.place and not other.new for other in others):  # nothing tells where a removed line led
        return False
    if finding.changes and others:  # the recorded values would have to bear it out
        return False
    return edit.is_value or finding.cause in (Cause.CONTROL_FLOW, Cause.UNEXPLAINED)


def _has_other_seeds(finding: Finding) -> bool:
    seedings = {suspect.seeding for suspect in finding.suspects}
    return finding.cause is Cause.RNG and seedings == {Seeding.SEEDED}


def _contradicts(edit: Edit, finding: Finding) -> bool:
    """Whether the recording names the edited value, and shows that it has changed in another way."""
    return any(_has_name_of(edit, change) and _is_constant(change) for change in finding.changes)


def _is_constant(change: Change) -> bool:
    """Whether both values are as a person writes them, and not as a schedule computes them."""
    return all(isinstance(value, float) and float(f"{value:.3g}") == value for value in (change.a, change.b))


def _by_values(edit: Edit, change: Change, leads_there: bool) -> Tied | None:
    if not edit.is_value:
        narrowed = _value_given(edit, change)
        return Tied(narrowed, Tie.SAME_VALUES) if narrowed and leads_there else None
    # A library may read an option, and then no line of the user's leads anywhere from it.
    if not (leads_there or _has_name_of(edit, change) or (edit.place is None and isinstance(change.b, float))):
        return None
    a, b = value_of(str(change.a)), value_of(str(change.b))
    for old, new in _changed_items(edit):
        is_default_in_a = old is None or a is None
        if _is_same(new, b) and (_is_same(old, a) or is_default_in_a):
            return Tied(edit, Tie.SAME_VALUES)
        if leads_there and _is_in_proportion(old, new, a, b):
            return Tied(edit, Tie.IN_PROPORTION)
    return None


def _value_given(line: Edit, change: Change) -> Edit | None:
    """The value at fault, if a rewritten line gives it by its name, as when `eps=1e-3` was added."""
    for literal in literals.literals_in(line.new):
        name, text = literals.named(line.new, literal)
        edit = Edit(line.place, "unset" if change.a is None else str(change.a), text, name)
        was_there = literal.text in literals.tokens_of(line.old or "")
        if _has_name_of(edit, change) and _is_same(value_of(literal.text), value_of(str(change.b))) and not was_there:
            return edit
    return None


def _has_name_of(edit: Edit, change: Change) -> bool:
    return identifier_of(edit.name).lower() in re.split(r"\.|__", change.name.lower())


def _changed_items(edit: Edit) -> Iterator[tuple[float | str | None, float | str | None]]:
    """The old and the new value or, for a tuple, those of each item that differs."""
    old, new = (re.split(r"[\s,]+", text.strip("()[]")) for text in (edit.old or "", edit.new))
    if len(old) != len(new):
        old, new = [edit.old or ""], [edit.new]
    return ((value_of(was), value_of(now)) for was, now in zip(old, new, strict=True) if was != now)


def _is_same(written: float | str | None, recorded: float | str | None) -> bool:
    if isinstance(written, float) and isinstance(recorded, float):
        return math.isclose(written, recorded, rel_tol=_SAME_NUMBER)
    return written == recorded


def _is_in_proportion(old: object, new: object, a: object, b: object) -> bool:
    """Whether the recorded value is the edited one times a constant, or a constant divided by it."""
    if not (isinstance(old, float) and isinstance(new, float) and isinstance(a, float) and isinstance(b, float)):
        return False
    return _is_same(old * b, new * a) or _is_same(old * a, new * b)
