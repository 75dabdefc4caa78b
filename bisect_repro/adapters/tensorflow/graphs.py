"""What can be read from a traced graph without running it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import tensorflow as tf
from xxhash import xxh3_64_hexdigest

from bisect_repro.adapters.tensorflow import advice, catalog, private
from bisect_repro.recording.stacks import Owner, Stacks
from bisect_repro.trace.events import Settings, Stack, Tag
from bisect_repro.trace.facts import Fact

_CALLS_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_KINDS_OF_WORK = frozenset({Tag.MATMUL, Tag.CONVOLUTION, Tag.RNN})


def called_graphs(op: Any) -> Iterator[Any]:
    """The functions, branches and loop bodies of an op."""
    for attribute in op.op_def.attr:
        if attribute.type in ("func", "list(func)"):
            named = op.get_attr(attribute.name)
            graphs = (private.graph_called(op.graph, each.name) for each in tf.nest.flatten(named))
            yield from filter(None, graphs)


def all_ops(graph: Any) -> Iterator[Any]:
    for op in graph.get_operations():
        yield op
        if catalog.info(op.type).calls:
            for inner in called_graphs(op):
                yield from all_ops(inner)


def first_draw(graph: Any) -> Any:
    """An op whose result depends on how often the graph ran before: a stateful draw, or a write to a seed or count."""
    infos = ((op, catalog.info(op.type)) for op in all_ops(graph))
    return next((op for op, info in infos if info.seeded or info.use is catalog.Use.WRITES), None)


def frames_of(op: Any, stacks: Stacks) -> Stack:
    """The user's lines that made an op, within the function that was traced."""
    frames = list(op.traceback or ())
    start = next((depth for depth, frame in enumerate(frames) if frame.name == private.TRACER), 0)
    own = [frame for frame in frames[start:] if stacks.owner(frame.filename) is Owner.USER]
    return tuple(stacks.frame(frame.filename, frame.lineno or 0, frame.name or "<lambda>") for frame in reversed(own))


class Survey:
    """Holds no reference to the graph or its ops, so that it can be kept for as long as the graph lives."""

    def __init__(self, graph: Any, stacks: Stacks, on_gpu: bool) -> None:
        ops = list(all_ops(graph))
        infos = [catalog.info(op.type) for op in ops]
        self.read_only = frozenset(private.read_only_inputs(graph))
        self.arguments = len(graph.inputs) - len(graph.internal_captures)
        self.result_names = _result_names(graph)
        self.has_gradient = any("gradient_tape/" in op.name or "gradients/" in op.name for op in ops)
        self.takes_batches = any(op.type.startswith(("IteratorGetNext", "MultiDeviceIteratorGetNext")) for op in ops)
        self.calls_python = any(op.type in _CALLS_PYTHON for op in ops)
        self.calls_xla = any(private.calls_xla(op) for op, info in zip(ops, infos, strict=True) if info.calls)
        self.tags = _KINDS_OF_WORK & frozenset().union(*(info.tags for info in infos))
        draws = [op for op, info in zip(ops, infos, strict=True) if info.seeded]
        self.seeds = [(op.get_attr("seed"), op.get_attr("seed2")) for op in draws]
        blamed = [op for op in draws if not (op.get_attr("seed") or op.get_attr("seed2"))] or draws
        self.draw = (blamed[0].type, frames_of(blamed[0], stacks)) if blamed else None
        racing = [op for op in ops if catalog.races(op.type, on_gpu, op.inputs)]
        self.race = (racing[0].type, frames_of(racing[0], stacks)) if racing else None
        self._types = sorted(op.type for op in ops)
        # Grappler orders the terms of a sum by name, and Keras's names count the layers of the whole process.
        self._name_order = sorted(range(len(ops)), key=[op.name for op in ops].__getitem__)
        self._constants = sorted(_constant(op) for op in ops if op.type == "Const")
        self._floats = sorted({out.dtype.name for op in ops for out in op.outputs if out.dtype.is_floating})

    @cached_property
    def settings(self) -> Settings:
        """These only explain a difference in what the call computes, and never make one."""
        return (
            (Fact.GRAPH_TYPES, ", ".join(self._floats)),
            (Fact.GRAPH_OPS, xxh3_64_hexdigest(" ".join(self._types).encode())),
            (Fact.GRAPH_CONSTANTS, xxh3_64_hexdigest(" ".join(self._constants).encode())),
            (advice.NAME_ORDER, xxh3_64_hexdigest(repr(self._name_order).encode())),
        )


def _constant(op: Any) -> str:
    is_text = op.outputs[0].dtype == tf.string  # messages and file names hold the names of ops, which vary
    return "" if is_text else xxh3_64_hexdigest(op.get_attr("value").SerializeToString())


def _result_names(graph: Any) -> list[str]:
    """For the outputs that the function returns. Any further ones are kept for its backward pass."""
    returned = private.flatten_with_paths(graph.structured_outputs, expand_composites=True)
    return [".".join(["result", *map(str, path)]) for path, leaf in returned if leaf is not None]
