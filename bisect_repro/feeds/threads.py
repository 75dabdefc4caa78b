"""Records the messages of one thread, as the events that an adapter in Python would write."""

from collections.abc import Mapping, Sequence

from bisect_repro.feeds import messages
from bisect_repro.feeds.framework import Framework
from bisect_repro.feeds.memory import NO_WRITER, Memory, Writer
from bisect_repro.feeds.operands import Operand, Operands, sourced
from bisect_repro.recording.by_hand import given
from bisect_repro.recording.chance.draws import Draw, Drawer, Stream
from bisect_repro.recording.chance.generator_events import GeneratorEvents
from bisect_repro.recording.core.recorder import Reading, Recorder, Scope
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import (
    NO_EVENT,
    RESULT_LOOKS,
    Entry,
    Holds,
    Kind,
    Look,
    Note,
    Role,
    Setting,
    Settings,
    Site,
    Slot,
    Stack,
    Tag,
)
from bisect_repro.trace.facts import Fact

_KEPT = {
    Kind.INPUT: Keep.BATCH,
    Kind.LAYER: Keep.INNER,
    Kind.GRADIENT: Keep.INNER,
    Kind.LOSS: Keep.VALUES,
    Look.GRADIENTS: Keep.VALUES,
    Look.MODEL: Keep.SKETCH,
    Look.FINAL: Keep.SKETCH,
    Look.SAVED: Keep.SKETCH,
}
_OF_THE_MODEL = (Kind.LAYER, Kind.GRADIENT, Kind.LOSS)
_VIEW: frozenset[str] = frozenset({Tag.VIEW, Tag.EXACT})
_REST_OF_THE_BLOCK = Slot(Role.INPUT, "block", note=Note.IGNORED)


class ThreadRecording:
    def __init__(self, recorder: Recorder, framework: Framework, facts: Mapping[str, Setting]) -> None:
        """`facts` are those of the process, which go on changing."""
        self.recorder = recorder
        self.operands = Operands(facts)
        self.generators = GeneratorEvents(recorder)
        self.drawer = Drawer()
        self.generators.take_over(self.drawer)
        self._framework = framework
        self._facts = facts
        self._drawn_in_op: tuple[Stream, int] | None = None
        self._last_op = NO_EVENT
        self._stack: Stack = ()  # of the event that is being recorded

    def enter(self, scope: messages.Scope) -> None:
        if scope.model is not None:
            self.recorder.training.begin()
        settings: Settings = ((Fact.MODE, scope.mode),) if scope.mode else ()
        self.recorder.scope = Scope(scope.phase, scope.module, scope.model, settings)

    def step(self, step: messages.Step) -> None:
        steps = self.recorder.steps
        ends = {"call": steps.model_call_finished, "optimizer": steps.optimizer_found, "update": steps.update_finished}
        ends[step.at]()
        if not self.recorder.active:  # its writes are not seen
            self.operands.memory = Memory()

    def drew(self, stream: Stream, draw: messages.Drew, stack: Stack) -> None:
        if not self.recorder.active:
            return
        if draw.in_op and self._drawn_in_op is None:
            self._drawn_in_op = stream, draw.state
        else:
            self.generators.drew(stream, Draw(draw.method, draw.state, stack, draw.via, draw.moved_to))

    def event(self, event: messages.Event, stack: Stack) -> None:
        is_op = event.kind is Kind.OP
        inputs = [self.operands.take(tensor, Role.INPUT, as_stored=is_op) for tensor in event.inputs]
        outputs = [self.operands.take(tensor, Role.OUTPUT, as_stored=is_op) for tensor in event.outputs]
        if not self._wants(event):
            return
        self._stack = stack
        holds = Holds.HYPERPARAMETER if event.kind is Kind.STATE else Holds.NOTHING
        numbers, arguments = given((), event.arguments, holds)
        site = self._site(event.kind, event.op)
        site = site._replace(arguments=arguments, tags=self._framework.tags_of(event, self._facts))
        if is_op:
            self._op(site, inputs, outputs, numbers)
        else:
            self._look(site, inputs, outputs, numbers)

    def _wants(self, event: messages.Event) -> bool:
        if not self.recorder.active:
            return self.recorder.alive and event.kind is Kind.STATE and event.op in RESULT_LOOKS
        layer = self.recorder.scope.module
        return event.kind not in (Kind.LAYER, Kind.GRADIENT) or not layer or self.recorder.options.wants_layer(layer)

    def _site(self, kind: Kind, op: str) -> Site:
        recorder, scope, stack = self.recorder, self.recorder.scope, self._stack
        threads = ((Fact.THREADS, self._facts[Fact.THREADS]),) if Fact.THREADS in self._facts else ()
        module = None if kind is Kind.STATE else scope.module
        name = Look(op) if kind is Kind.STATE else op
        return Site(kind, name, recorder.phase, (), stack, module, scope.model, settings=(*scope.settings, *threads))

    def _op(self, site: Site, inputs: list[Operand], outputs: list[Operand], numbers: Sequence[Reading]) -> None:
        inputs = [sourced(each, self) for each in inputs]
        readings = [each.reading for each in inputs]
        derived = site.model is not None or any(each.writer.derived for each in inputs)
        tags = set(site.tags)
        for earlier in (each.block.writer_beside(each.view) for each in outputs[:1] if each.block):
            if earlier is not NO_WRITER:
                readings.append(Reading(_REST_OF_THE_BLOCK, 0, earlier.event))
                tags.add(Tag.PARTIAL)
        drawn, self._drawn_in_op = self._drawn_in_op, None
        if drawn:
            readings.append(self.generators.state_reading(*drawn))
            tags.add(Tag.RANDOM)
        readings += [*numbers, *(each.reading for each in outputs)]
        self._last_op = self.recorder.emit(site._replace(tags=frozenset(tags), derived=derived), readings)
        if drawn:
            self.generators.link(drawn[0], self._last_op)
        for reading, block, view, _ in outputs:
            if block:
                block.write(view, reading.digest, Writer(self._last_op, derived))

    def _look(self, site: Site, inputs: list[Operand], outputs: list[Operand], numbers: Sequence[Reading]) -> None:
        # A layer's inputs were read as it began, and its ops may have changed them since.
        readings = [self._as_it_was(each) for each in inputs]
        readings += [sourced(each, self).reading for each in outputs]
        if site.kind is Kind.LOSS:  # a plain number, which the last op has summed
            readings = [reading._replace(source=self._last_op) for reading in readings]
        is_the_result = site.kind is Kind.LAYER and not site.module
        keep = _KEPT.get(Look(site.op) if site.kind is Kind.STATE else site.kind, Keep.NOTHING)
        site = site._replace(derived=site.kind in _OF_THE_MODEL)
        self.recorder.emit(site, [*readings, *numbers], keep=Keep.VALUES if is_the_result else keep)

    def _as_it_was(self, operand: Operand) -> Reading:
        source = operand.block.writer_of(operand.view).event if operand.block else NO_EVENT
        return operand.reading._replace(source=source)

    def entered(self, how: Entry, reading: Reading, last_touched: int) -> int:
        site = self._site(Kind.ENTRY, how)._replace(settings=())
        return self.recorder.emit(site, [_as_result(reading)], last_touched, Keep.ENTRY)

    def picked(self, reading: Reading, whole: int) -> int:
        site = self._site(Kind.OP, "view")._replace(tags=_VIEW)
        return self.recorder.emit(site, [Reading(_REST_OF_THE_BLOCK, 0, whole), _as_result(reading)])


def _as_result(reading: Reading) -> Reading:
    return reading._replace(slot=reading.slot._replace(role=Role.OUTPUT, name="values", holds=Holds.NOTHING))
