"""Looking inside a `tf.function`: its graph is run once more, op by op, on copies of its variables.

The real call follows, untouched. No Python of the user's runs again, and an op with any other effect is left out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from bisect_repro.adapters.tensorflow import private, settings
from bisect_repro.adapters.tensorflow.catalog import Use
from bisect_repro.adapters.tensorflow.observer import Observer
from bisect_repro.adapters.tensorflow.ops import Ops
from bisect_repro.adapters.tensorflow.program import Instruction, Program
from bisect_repro.adapters.tensorflow.tapes import Tapes
from bisect_repro.adapters.tensorflow.tensors import RESOURCE, Tensors
from bisect_repro.adapters.tensorflow.tracing import Mark, Named, Region
from bisect_repro.adapters.tensorflow.variables import VariableCell, Variables
from bisect_repro.recording.compiled.variables import Meaning, site_here
from bisect_repro.recording.core.recorder import Reading, Scope
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import NO_EVENT, Kind, Phase, Role, Site, Stack, Tag
from bisect_repro.trace.facts import Fact

_SHADOW = frozenset({Tag.SHADOW})
_LEFT_OUT = (
    "Inside a tf.function, {} cannot be run a second time, so it and the ops that depend on it were not observed."
)


@dataclass
class Frame:
    """One run of one graph."""

    program: Program
    values: dict[str, Any]
    scope: Scope
    stack: Stack
    marks: list[Mark]  # those still to be taken, the next one last
    events: dict[str, int] = field(default_factory=dict)
    layers: dict[int, tuple[Site, int]] = field(default_factory=dict)


class Shadow:
    def __init__(self, observer: Observer, tensors: Tensors, variables: Variables, ops: Ops, tapes: Tapes) -> None:
        self._observer = observer
        self._recorder = observer.recorder
        self._tensors = tensors
        self._variables = variables
        self._ops = ops
        self._tapes = tapes
        self._state = 0
        self._call_stack: Stack = ()

    def run(self, program: Program, names: Sequence[str], arguments: Sequence[Any], site: Site, state: int) -> None:
        """Run a call's graph op by op on copies of its arguments, and record each op.

        `names` are those of its results. `state` stands for that of the kernels that draw in the real call.
        """
        recorder, observer = self._recorder, self._observer
        self._state, self._call_stack = state, site.stack
        outer = recorder.scope, observer.stack_override, observer.tags, self._ops.link
        try:
            observer.tags = _SHADOW
            copies = {id(given): self._copy(given) for given in arguments}
            scope = Scope(site.phase, recorder.scope.module, recorder.scope.model)
            results = self._run_graph(program, [copies[id(given)] for given in arguments], scope, site.stack)
            if observer.tracks_ops:
                self._list_results(site, dict(zip(names, results, strict=False)), self._cells_of(copies.values()))
        finally:
            recorder.scope, observer.stack_override, observer.tags, self._ops.link = outer

    def _list_results(self, call: Site, results: dict[str, Any], copies: list[VariableCell]) -> None:
        """Under the real call's names, so that a real difference can be followed into the shadow."""
        readings = [self._tensors.look(name, value, Role.INPUT) for name, value in results.items() if value is not None]
        readings += [copy.reading(Role.INPUT) for copy in copies]
        site = call._replace(kind=Kind.OP, op=f"the shadow of {call.op}", settings=(), tags=_SHADOW | {Tag.VIEW})
        self._recorder.emit(site, readings)

    def _cells_of(self, values: Iterable[Any]) -> list[VariableCell]:
        return [cell for value in values if (cell := self._variables.cells.get(id(value)))]

    def _copy(self, given: Any) -> Any:
        cell = self._variables.of_handle(given) if private.type_number(given) == RESOURCE else None
        if cell is None:
            return given
        if cell.form.note:
            return None
        handle = private.copy_variable(given, cell.dtype)
        copy = self._variables.add(handle, cell.dtype)
        copy.mean(Meaning(cell.meaning.name, cell.meaning.holds))
        copy.hold(cell.form, cell.digest, None)
        copy.source, copy.derived, copy.is_copy = cell.source, cell.derived, True
        return handle

    def _run_graph(self, program: Program, arguments: Sequence[Any], scope: Scope, stack: Stack) -> list[Any]:
        marks = program.notes.marks[::-1]
        frame = Frame(program, dict(zip(program.inputs, arguments, strict=False)), scope, stack, marks)
        for instruction in program.instructions.values():
            while marks and marks[-1].after < instruction.number and self._is_ready(frame, marks[-1]):
                self._take(frame, marks.pop())
            results = self._run(frame, instruction, [frame.values.get(name) for name in instruction.inputs])
            frame.values.update(zip(instruction.outputs, results or [None] * len(instruction.outputs), strict=False))
            for name in program.spent_after.get(instruction.name, ()):
                frame.values.pop(name, None)
        while marks:
            self._take(frame, marks.pop())
        return [frame.values.get(name) for name in program.outputs]

    def _is_ready(self, frame: Frame, mark: Mark) -> bool:
        return all(name in frame.values for _, name in mark.outputs)

    def _run(self, frame: Frame, instruction: Instruction, inputs: list[Any]) -> list[Any] | None:
        op = instruction.op
        if instruction.constant is not None:
            return [instruction.constant]
        if op.name in ("Identity", "IdentityN", "StopGradient"):
            return inputs
        self._enter(frame, instruction.place, instruction.stack)
        if instruction.inner:
            return self._run_inner(instruction, inputs)
        if any(given is None for given in inputs) or op.name == "Assert":
            return None
        written = self._cells_of(inputs) if op.use is Use.WRITES else []
        if not instruction.safe or (op.use is Use.WRITES and not (written and all(c.is_copy for c in written))):
            if instruction.outputs:
                self._recorder.gaps.blind_spot(_LEFT_OUT.format(op.name))
            return None
        try:
            outputs = private.run_op(op.name, inputs, self._attributes(instruction), len(instruction.outputs))
        except (tf.errors.OpError, private.KernelError):  # the real call prunes it, compiles it, or will raise itself
            self._recorder.gaps.blind_spot(_LEFT_OUT.format(op.name))
            return None
        if self._observer.tracks_ops and op.use not in (Use.PLUMBING, Use.BATCH):
            self._ops.link = frame.events.get(instruction.place.forward_op or "", NO_EVENT)
            frame.events[instruction.name] = self._ops.record(op, inputs, instruction.attributes, outputs, written)
        return outputs

    def _attributes(self, instruction: Instruction) -> tuple[Any, ...]:
        """A kernel with the user's own seeds could be one that they draw from, so ours follow the recorded state."""
        if not instruction.op.seeded:
            return instruction.attributes
        named = dict(zip(instruction.attributes[::2], instruction.attributes[1::2], strict=True))
        named["seed"] = (named["seed"] ^ self._state) % 2**62 + 2**32
        return tuple(item for pair in named.items() for item in pair)

    def _run_inner(self, instruction: Instruction, inputs: list[Any]) -> list[Any] | None:
        name, programs = instruction.op.name.removeprefix("Stateless"), instruction.inner
        where = self._recorder.scope, self._observer.stack()
        if name.endswith("PartitionedCall"):
            return self._run_graph(programs[0], inputs, *where)
        if name in ("If", "Case") and inputs[0] is not None:
            choice = private.values_of(inputs[0])
            branch = (0 if choice else 1) if name == "If" else int(choice) if 0 <= choice < len(programs) else -1
            return self._run_graph(programs[branch], inputs[1:], *where)
        while name == "While" and (going := self._run_graph(programs[0], inputs, *where)[0]) is not None:
            if not private.values_of(going):
                return inputs
            inputs = self._run_graph(programs[1], inputs, *where)
        self._recorder.gaps.blind_spot(_LEFT_OUT.format(instruction.op.name))
        return None

    def _enter(self, frame: Frame, place: Region, stack: Stack) -> None:
        layer, scope = place.layer and place.layer(), frame.scope
        if layer is not None:
            for namer in self._observer.namers():
                # A functional model calls its layers with no line of the user's, so the line that made each stands in.
                scope, stack = namer.scope_of(layer), stack or namer.line_of(layer)
        phase = frame.scope.phase if frame.scope.phase is Phase.BACKWARD else place.phase or frame.scope.phase
        mode = ((Fact.MODE, place.mode),) if place.mode else frame.scope.settings
        self._recorder.scope = Scope(phase, scope.module, scope.model, mode)
        self._observer.stack_override = (*stack, *self._call_stack) if stack else frame.stack

    def _take(self, frame: Frame, mark: Mark) -> None:
        recorder = self._recorder
        self._enter(frame, mark.place, mark.stack)
        if mark.kind is Kind.STATE:
            self._look_at_gradients(frame, mark)
        elif mark.kind is Kind.GRADIENT:
            if called := frame.layers.get(id(mark.of)):
                self._tapes.look_at_layer_gradient(*called, self._looks(frame, mark.outputs))
        elif (
            mark.kind is Kind.LOSS
            or recorder.options.wants_layer(recorder.scope.module or "")
            or not recorder.scope.module
        ):
            site = site_here(recorder, mark.kind, mark.op, self._observer.stack())
            site = site._replace(settings=site.settings + settings.kernel_settings(), tags=_SHADOW, derived=True)
            inputs, outputs = self._looks(frame, mark.inputs, Role.INPUT), self._looks(frame, mark.outputs)
            if outputs:
                frame.layers[id(mark)] = site, recorder.emit(site, [*inputs, *outputs], keep=Keep.VALUES)

    def _look_at_gradients(self, frame: Frame, mark: Mark) -> None:
        readings, model = [], None
        for handle, tensors in mark.variables:
            if cell := self._variables.of_handle(handle()):
                self._variables.name(cell, trained=True)
                model = model or cell.meaning.model
                readings += self._looks(frame, [(cell.meaning.name + suffix, name) for suffix, name in tensors])
        self._tapes.look_at_variable_gradients(readings, model)

    def _looks(self, frame: Frame, tensors: Named, role: Role = Role.OUTPUT) -> list[Reading]:
        values = ((ours, frame.values.get(theirs)) for ours, theirs in tensors)
        return [self._tensors.look(name, value, role) for name, value in values if value is not None]
