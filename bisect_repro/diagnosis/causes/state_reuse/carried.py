"""Work that only one run did, such as a prediction in mid-training, changed a tensor that the training reads."""

from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.comparison.roots import Fork
from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.cause import Cause
from bisect_repro.diagnosis.evidence import work
from bisect_repro.diagnosis.evidence.attributes import call_around
from bisect_repro.diagnosis.evidence.provenance import Link
from bisect_repro.diagnosis.evidence.state import NamedState, differing_optimizer_state
from bisect_repro.diagnosis.evidence.work import OTHER
from bisect_repro.diagnosis.hypothesis import Hypothesis, Story, Support
from bisect_repro.diagnosis.remedy import Remedy, undone_call
from bisect_repro.diagnosis.rule import rule
from bisect_repro.diagnosis.symptom import AT_A_ROOT, Shape, Symptom
from bisect_repro.diagnosis.ties import Sign
from bisect_repro.plan import UndoneCall
from bisect_repro.trace.advice import Advice, Topic
from bisect_repro.trace.events import Event, Holds, Kind, Look, Phase, Role


def own_way_to_put_back(advice: Advice, state: NamedState) -> list[str]:
    last_part = state.name.rstrip(".0123456789").rpartition(".")[2]  # an LSTM's state.1 and state.2 are its state
    return advice.fix(Topic.PUT_BACK, last_part)


def put_it_back(advice: Advice, state: NamedState | None) -> list[str]:
    if state and (own_way := own_way_to_put_back(advice, state)):
        return own_way
    if state and state.holds is Holds.BUFFER and any(mark in state.name for mark in advice.statistics):
        return advice.fix(Topic.RUNNING_STATISTICS)
    name = state.name if state else "the tensor"
    save = f"save {name} and whatever else that work changes, and put them back after"
    return [f"Run the extra work on a copy of the model, or {save}."]


class OtherWriter(NamedTuple):
    name: str
    side: str  # the run whose writer did the damage
    fork: Fork

    def tell(self, symptom: Symptom) -> Story:
        side, other = self.side, OTHER[self.side]
        own, others = self.fork.writers[side], self.fork.writers[other]
        where = f"{wording.lines(own.site.stack)}, in step {own.step}"
        extra = f" Run {other} did not do that work." if self.fork.unpaired[side] else ""
        evidence = [
            wording.sentence(f"{self.name} differs when it is read here"),
            f"In run {side} it was last written by {wording.work(own)} at {where}.{extra}",
            f"In run {other} it was last written at {wording.lines(others.site.stack)}, in step {others.step}.",
        ]
        summary = f"earlier work in run {side} changed {self.name}"
        return Story(summary, evidence, put_it_back(symptom.advice, symptom.state))


class UpdatedByRecomputation(NamedTuple):
    name: str
    side: str
    first: Event  # the same op in the forward pass

    def tell(self, symptom: Symptom) -> Story:
        first, line = self.first, wording.line(self.first.site.stack)
        evidence = [
            wording.sentence(f"{self.name} differs when it is read here"),
            f"Run {self.side} runs {wording.layer(first.site.module)} again in the backward pass of step {first.step}, "
            "as activation checkpointing does. That updates its buffers a second time.",
        ]
        fix = f"Keep {wording.layer(first.site.module)} out of the part that is checkpointed at {line}."
        return Story(f"run {self.side} updates {self.name} again when it recomputes the forward pass", evidence, [fix])


@rule(Shape.CARRIED_STATE)
def left_by_other_work(symptom: Symptom) -> Iterator[Hypothesis]:
    fork = symptom.fork
    if fork is None:
        return

    def guilt(side: str) -> tuple[int, ...]:
        """The writer that the other run lacks did the damage. If neither lacks it, the later one did."""
        writer = fork.writers[side]
        by_extra_call = work.written_by_extra_call(symptom.runs, symptom.root, side)
        return bool(fork.unpaired[side]), by_extra_call, writer.step, writer.site.derived

    side = max("AB", key=guilt)
    name = str(symptom.state or f"a {wording.tensor_type(fork.operands.a.slot)} tensor that is carried over")
    is_buffer = symptom.state is not None and symptom.state.holds is Holds.BUFFER
    if is_buffer and (original := work.forward_ops_repeated_by(symptom.run(side), fork.writers[side])):
        recomputed = UpdatedByRecomputation(name, side, original[0])
        yield Hypothesis(Cause.STATE_REUSE, Support.OBSERVED, recomputed, original[0].site.stack, name)
        return
    # Work that is only done in another order is no extra work, so then nothing shows that state was left behind.
    support = Support.BARE if work.is_reordered(symptom.runs, fork) else Support.CONSISTENT
    writer = fork.writers[side]
    call = call_around(symptom.run(side), writer.index) if writer.site.phase is Phase.FORWARD else None
    remedies = undone_call(symptom.run(OTHER[side]), call.site.stack) if call and writer.site.model else ()
    yield Hypothesis(Cause.STATE_REUSE, support, OtherWriter(name, side, fork), writer.site.stack, name, remedies)


class ChangedBetweenLooks(NamedTuple):
    state: NamedState
    extra_call: tuple[str, Event] | None

    def tell(self, symptom: Symptom) -> Story:
        evidence = [wording.sentence(f"{self.state} already differs before this point")]
        if self.extra_call:
            side, call = self.extra_call
            where = f"{wording.lines(call.site.stack)}, in step {call.step}"
            evidence.append(f"Only run {side} called the model at {where}.")
        return Story(f"earlier work changed {self.state}", evidence, put_it_back(symptom.advice, self.state))


@rule(*AT_A_ROOT)
def changed_between_looks(symptom: Symptom) -> Iterator[Hypothesis]:
    """Suspect state that changed between two looks, in a capture with no ops.

    Without ops there is no last writer, but looks show which state differed, and which run made an extra call.
    """
    state = None if symptom.has_ops or symptom.by_hand else _state_that_differs(symptom)
    if state is None:
        return
    extra_call = _last_extra_call(symptom)
    if extra_call or state.holds is Holds.OPTIMIZER:
        origin = extra_call[1].site.stack if extra_call else ()
        remedies = _undoing(symptom, state, *extra_call) if extra_call else ()
        facts = ChangedBetweenLooks(state, extra_call)
        yield Hypothesis(
            Cause.STATE_REUSE,
            Support.CONSISTENT,
            facts,
            origin,
            str(state),
            remedies,
            link=Link.SAME_LINE,
            sign=Sign.SOURCE_OF_STATE,
        )


def _undoing(symptom: Symptom, state: NamedState, side: str, call: Event) -> tuple[Remedy, ...]:
    """No remedy if the state already differed as that line's calls began, as after a reset or a second evaluation.

    To undo only those calls would fail, and count against the right cause.
    """
    advice = " ".join(own_way_to_put_back(symptom.advice, state))
    remedies = undone_call(symptom.run(OTHER[side]), call.site.stack, in_own_words=advice)
    held = symptom.operands
    if held is None or symptom.op != Look.MODEL or symptom.event_in(side).step != call.step:
        return remedies
    lines = {remedy.change.line for remedy in remedies if isinstance(remedy.change, UndoneCall)}
    began_as = set()
    for look in symptom.run(side).events(call.step, Kind.STATE):
        if look.index < call.index and any(frame[:2] in lines for frame in look.site.stack):
            began_as |= {operand.digest for operand in look.operands if operand.slot.name == held.name}
    wanted = held.b if side == "A" else held.a
    return remedies if not began_as or wanted.digest in began_as else ()


def _state_that_differs(symptom: Symptom) -> NamedState | None:
    if symptom.state and symptom.state.holds is Holds.BUFFER:
        return symptom.state
    if symptom.kind is Kind.LAYER and (look := symptom.look(Look.MODEL)):
        for held in look.differing(Role.OUTPUT):
            return NamedState(held.name, held.a.slot.holds)
    if symptom.phase is Phase.OPTIMIZER:
        return differing_optimizer_state(symptom.look(Look.OPTIMIZER))
    return None


def _last_extra_call(symptom: Symptom) -> tuple[str, Event] | None:
    last = None
    for side in "AB":
        root = symptom.event_in(side)
        for step in (root.step - 1, root.step):
            for call in symptom.run(side).events(step, Kind.INPUT):
                if call.index < root.index and symptom.is_extra(side, call):
                    last = side, call
    return last


RULES = (left_by_other_work, changed_between_looks)
