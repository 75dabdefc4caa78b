"""A traced graph as a list of ops that can be run one at a time."""

from bisect import bisect_left
from collections import defaultdict
from typing import Any, NamedTuple

import tensorflow as tf

from bisect_repro.adapters.tensorflow import catalog, private, tracing
from bisect_repro.adapters.tensorflow.catalog import OpInfo, Use
from bisect_repro.adapters.tensorflow.graphs import all_ops, called_graphs, frames_of
from bisect_repro.adapters.tensorflow.tracing import Region
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.trace.events import Stack

_LOOPS = ("While", "StatelessWhile")
_ONLY_READ = ("ResourceGather", "ResourceGatherNd", "VariableShape", "LookupTableFindV2", "LookupTableSizeV2")


class Instruction(NamedTuple):
    name: str
    number: int
    op: OpInfo
    inputs: list[str]
    outputs: list[str]
    attributes: tuple[Any, ...]
    place: Region
    stack: Stack
    constant: Any
    safe: bool  # running it again changes nothing but variables, of which it is given copies
    inner: list["Program"]  # the graphs that it runs, if they are to be run op by op as well


class Program:
    def __init__(self, graph: Any, stacks: Stacks) -> None:
        self.notes = tracing.notes_of(graph)
        self.inputs = [tensor.name for tensor in graph.inputs]
        self.outputs = [tensor.name for tensor in graph.outputs]
        self._stacks = stacks
        self._starts = [start for start, _ in self.notes.turns]
        self.instructions: dict[str, Instruction] = {}
        # The graph's `version` once each op had been added.
        self._numbers = {op.name: number for number, op in enumerate(graph.get_operations(), 1)}
        for op in graph.get_operations():
            self._add(op)
        self.spent_after = self._last_uses()

    def _last_uses(self) -> dict[str, list[str]]:
        """For each op, the tensors that can be freed once it has run."""
        kept = set(self.outputs)
        for mark in self.notes.marks:
            named = [*mark.inputs, *mark.outputs, *(each for _, tensors in mark.variables for each in tensors)]
            kept.update(name for _, name in named)
        last = {name: each.name for each in self.instructions.values() for name in (*each.outputs, *each.inputs)}
        spent = defaultdict(list)
        for tensor in last.keys() - kept:
            spent[last[tensor]].append(tensor)
        return spent

    def _add(self, op: Any) -> None:
        if op.name in self.instructions or op.type in ("Placeholder", "NoOp"):
            return
        for given in op.inputs:  # taking a loop's gradient gives the loop inputs that are younger than itself
            self._add(given.op)
        info = catalog.info(op.type)
        place, stack = self._place_and_stack(op)
        is_constant = op.type == "Const"
        runs_whole = _is_loop_with_no_state(op)  # such as an RNN's, which is far quicker as one op
        inner = []
        if info.calls and info.use is Use.COMPUTES and not runs_whole:
            inner = [Program(graph, self._stacks) for graph in called_graphs(op)]
        self.instructions[op.name] = Instruction(
            name=op.name,
            number=self._numbers[op.name],
            op=info,
            inputs=[tensor.name for tensor in op.inputs],
            outputs=[tensor.name for tensor in op.outputs],
            attributes=() if is_constant else _attributes(op),
            place=place,
            stack=stack,
            constant=_value_of_constant(op) if is_constant else None,
            safe=runs_whole or _is_safe_to_repeat(op),
            inner=inner,
        )

    def _place_and_stack(self, op: Any) -> tuple[Region, Stack]:
        """Where an op was traced. A gradient's op takes the layer and the lines of its forward op."""
        turn = bisect_left(self._starts, self._numbers[op.name]) - 1
        _, place = self.notes.turns[turn]
        if forward := self.instructions.get(place.forward_op or ""):
            return place._replace(layer=forward.place.layer), forward.stack
        return place, frames_of(op, self._stacks)


def _is_loop_with_no_state(op: Any) -> bool:
    if op.type not in _LOOPS:
        return False
    return all(_only_reads(inner) for graph in called_graphs(op) for inner in all_ops(graph))


def _is_safe_to_repeat(op: Any) -> bool:
    info = catalog.info(op.type)
    if info.calls:
        return False
    return _only_reads(op) or info.seeded or info.use is Use.WRITES


def _value_of_constant(op: Any) -> Any:
    return tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)


def _only_reads(op: Any) -> bool:
    info = catalog.info(op.type)
    harmless = info.use is Use.READS or op.type in _ONLY_READ or info.calls or op.type == "Assert"
    return "PyFunc" not in op.type and (harmless or not private.is_stateful(op))


def _attributes(op: Any) -> tuple[Any, ...]:
    return tuple(
        item for each in op.op_def.attr for item in (each.name, _eager_form(op.get_attr(each.name), each.type))
    )


def _eager_form(value: Any, kind: str) -> Any:
    if kind.startswith("list("):
        return [_eager_form(item, kind[5:-1]) for item in value]
    if kind == "type":
        return value.as_datatype_enum
    if kind == "shape":
        return None if value.unknown_rank else [None if axis.size < 0 else axis.size for axis in value.dim]
    return value.name if kind == "func" else value
