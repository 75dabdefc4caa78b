"""Earlier work left another number, flag or cached value in a plain attribute of the model."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence.attributes import LeftBehind, attributes_left_behind
from bisect_repro.diagnosis.evidence.work import OTHER, where_paths_part
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import undone_call
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.events import Stack
from bisect_repro.trace.notes import ChangedBy


class AttributeLeft(NamedTuple):
    left: LeftBehind
    others: list[str]  # that could as well be at fault

    def tell(self, symptom: Symptom) -> Story:
        left, name = self.left, f"`{self.left.change.path}`"
        evidence = [f"As this call begins, the model's {name} is {wording.both(left.values['A'], left.values['B'])}."]
        where = f"{wording.lines(left.call.site.stack)}, in step {left.call.step}" if left.call else "an earlier line"
        fix = f"Reset {name} before this call, or have the model work it out anew each time."
        if left.by is ChangedBy.CALL:
            evidence.append(f"It was last written by the call at {where}, which only run {left.side} makes.")
            fix = f"Save {name} before that call and put it back after, or make the call on a copy of the model."
        elif left.by is ChangedBy.OTHER_CODE:
            evidence.append(f"In run {left.side}, code outside the model's calls changed it before {where}.")
        else:
            evidence.append(f"Earlier work in the process had changed it when the recording of run {left.side} began.")
        if lines := [wording.line((frame,)) for frame in left.change.assigned_at]:
            evidence.append(f"The model assigns it at {wording.listing(lines, 3)}.")
        if self.others:
            evidence.append(f"It may as well be {wording.listing(f'`{path}`' for path in self.others)}.")
        return Story(f"earlier work in run {left.side} changed the attribute {left.change.path}", evidence, [fix])


@rule(
    Shape.OTHER_ARGUMENT, Shape.OTHER_WORK, Shape.FROM_OUTSIDE, Shape.CARRIED_STATE, Shape.UNTRACED, Shape.SAME_INPUTS
)
def attribute_left_behind(symptom: Symptom) -> Iterator[Hypothesis]:
    if symptom.resumed or (symptom.shape is Shape.SAME_INPUTS and symptom.has_ops):
        return
    if symptom.shape is Shape.CARRIED_STATE and symptom.state:  # the tensor itself leads to its writer
        return
    supported = [(left, _support_of(symptom, left)) for left in attributes_left_behind(symptom)]
    parts_at = where_paths_part(symptom.fork) if symptom.fork and symptom.shape is Shape.OTHER_WORK else None
    for left, support in supported:
        others = [other.change.path for other, its_support in supported if other is not left and its_support == support]
        call = left.call if left.by is ChangedBy.CALL else None
        origin: Stack = call.site.stack if call else ()
        yield Hypothesis(
            Cause.STATE_REUSE,
            support,
            AttributeLeft(left, others),
            origin,
            subject=left.change.path,
            remedies=undone_call(symptom.run(OTHER[left.side]), origin, left.change.path),
            sign=Sign.NAMED_SETTING,
            partial=bool(others),
            shown_at=parts_at,
        )


def _support_of(symptom: Symptom, left: LeftBehind) -> Support:
    owner, _, name = left.change.path.rpartition(".")
    sites = [event.site for event in (*symptom.events, *(event for _, event in symptom.unpaired_work))]
    if not any(site.module is not None and f"{site.module}.".startswith(owner and f"{owner}.") for site in sites):
        return Support.GUESSED
    lines = (frame.source for site in sites for frame in (*site.stack[:1], site.library) if frame)
    return Support.OBSERVED if any(re.search(rf"\.{re.escape(name)}\b", line) for line in lines) else Support.CONSISTENT


RULES = (attribute_left_behind,)
