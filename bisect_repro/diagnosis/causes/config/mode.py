"""One run is in train mode and the other in eval mode."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.pairs import Pair
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.arguments import Change
from bisect_repro.diagnosis.evidence.departures import quantised_in_one_run
from bisect_repro.diagnosis.excess_openings import work_of
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Event, Kind, Stack, bare_path
from bisect_repro.trace.facts import Fact, Mode
from bisect_repro.trace.reader import Reader

_FIX = "Call model.train() before training resumes, and model.eval() before evaluating."


class OtherMode(NamedTuple):
    layer: Pair
    in_eval: str  # the letter of the run
    switched_at: Stack

    def tell(self, symptom: Symptom) -> Story:
        modes = wording.both(self.layer.a.setting(Fact.MODE), self.layer.b.setting(Fact.MODE))
        evidence = [wording.sentence(f"the mode of {wording.layer(self.layer.a.site.module)} is {modes}")]
        if self.switched_at:
            evidence.append(f"Run {self.in_eval} last switched to eval mode at {wording.lines(self.switched_at)}.")
        fix = symptom.advice.fix(Topic.MODE) or [_FIX]
        return Story("one run is in train mode and the other in eval mode", evidence, fix)


@rule(*AT_A_ROOT)
def other_mode(symptom: Symptom) -> Iterator[Hypothesis]:
    layer = _layer_in_other_mode(symptom) if _mode_could_do_this(symptom) else None
    if layer is None:
        return
    side = "B" if layer.b.setting(Fact.MODE) == Mode.EVAL else "A"
    switched_at = _last_switch_to_eval(symptom.run(side), work.event_of(layer, side))
    facts = OtherMode(layer, side, switched_at)
    yield Hypothesis(
        Cause.CONFIG, Support.OBSERVED, facts, switched_at, Fact.MODE, settings=(Fact.MODE,), sign=Sign.NAMED_SETTING
    )


def _mode_could_do_this(symptom: Symptom) -> bool:
    """Whether train mode against eval mode can make this symptom.

    A mode turns work on or off. It changes no seed, no data and no number other than to switch something off.
    """
    if symptom.shape in (Shape.OTHER_DRAW, Shape.FROM_OUTSIDE, Shape.BEFORE_RECORDING):
        return False
    if quantised_in_one_run(work_of(symptom)):  # a layer that takes another's place begins in train mode
        return False
    if symptom.kind is not Kind.OP or symptom.fork:
        return True
    return symptom.arguments is not None and any(map(_is_switched, symptom.arguments.changes))


def _is_switched(change: Change) -> bool:
    """Whether an argument is a flag or a tensor, or a number that is zero in one run."""
    numbers = [value for value in (change.a, change.b) if isinstance(value, int | float)]
    return not numbers or 0 in numbers


def _layer_in_other_mode(symptom: Symptom) -> Pair | None:
    """The root itself, or a layer in which the differing work was done."""
    unpaired = [event for _, event in symptom.unpaired_work]
    paths = {bare_path(event.site.module) for event in (symptom.event, *unpaired)} - {None}
    for layer in (symptom.pair, *symptom.runs.pairs(symptom.step, Kind.LAYER)):
        if layer.differing_setting(Fact.MODE) and bare_path(layer.a.site.module) in paths:
            return layer
    return None


def _last_switch_to_eval(run: Reader, layer: Event) -> Stack:
    for switch in reversed(run.noted.mode_switches):
        # A bundle numbers its events anew, so there only the steps tell the order.
        is_earlier = switch.step <= layer.step if run.trimmed else switch.event <= layer.index
        if not is_earlier or switch.model not in (layer.site.model, None):
            continue
        # A switch with no line stands for all that came after the recording stopped noting them.
        if switch.mode == Mode.EVAL or not switch.stack:
            return switch.stack
    return ()


RULES = (other_mode,)
