"""What can be read from a traced graph without running it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import tensorflow as tf
from xxhash import xxh3_64_hexdigest

from bisect_repro.adapters.tensorflow import advice, catalog, private
from bisect_repro.recording.core.stacks import Owner, Stacks
from bisect_repro.trace.events import Settings, Stack, Tag
from bisect_repro.trace.facts import Fact

_CALLS_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_TAKES_A_BATCH = ("IteratorGetNext", "MultiDeviceIteratorGetNext")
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
    """What a graph computes, draws and calls.

    It holds no reference to the graph or its ops, so that it can be kept for as long as the graph lives.
    """

    def __init__(self, graph: Any, stacks: Stacks, on_gpu: bool) -> None:
        ops = list(all_ops(graph))
        types = [op.type for op in ops]
        names = [op.name for op in ops]
        self.read_only = frozenset(private.read_only_inputs(graph))
        self.arguments = len(graph.inputs) - len(graph.internal_captures)
        self.result_names = _result_names(graph)

        self.has_gradient = any("gradient_tape/" in name or "gradients/" in name for name in names)
        self.takes_batches = any(kind.startswith(_TAKES_A_BATCH) for kind in types)
        self.calls_python = not set(types).isdisjoint(_CALLS_PYTHON)
        self.calls_xla = any(private.calls_xla(op) for op in ops if catalog.info(op.type).calls)
        self.tags = _kinds_of_work(types)

        draws = [op for op in ops if catalog.info(op.type).seeded]
        unseeded = [op for op in draws if not any(_seeds_of(op))]
        racing = [op for op in ops if catalog.races(op.type, on_gpu, op.inputs)]
        self.seeds = list(map(_seeds_of, draws))
        self.draw = _type_and_lines_of_first(unseeded or draws, stacks)
        self.race = _type_and_lines_of_first(racing, stacks)

        self._types = sorted(types)
        # Grappler orders the terms of a sum by name, and Keras's names count the layers of the whole process.
        self._name_order = sorted(range(len(ops)), key=names.__getitem__)
        self._constants = sorted(_constant(op) for op in ops if op.type == "Const")
        self._floats = _float_types(ops)

    @cached_property
    def settings(self) -> Settings:
        """The graph's float types and digests of its parts. These can explain a difference, and never make one."""
        return (
            (Fact.GRAPH_TYPES, ", ".join(self._floats)),
            (Fact.GRAPH_OPS, xxh3_64_hexdigest(" ".join(self._types).encode())),
            (Fact.GRAPH_CONSTANTS, xxh3_64_hexdigest(" ".join(self._constants).encode())),
            (advice.NAME_ORDER, xxh3_64_hexdigest(repr(self._name_order).encode())),
        )


def _kinds_of_work(types: list[str]) -> frozenset[Tag]:
    tags = frozenset().union(*(catalog.info(kind).tags for kind in types))
    return _KINDS_OF_WORK & tags


def _seeds_of(op: Any) -> tuple[int, int]:
    return op.get_attr("seed"), op.get_attr("seed2")


def _type_and_lines_of_first(ops: list[Any], stacks: Stacks) -> tuple[str, Stack] | None:
    if not ops:
        return None
    return ops[0].type, frames_of(ops[0], stacks)


def _float_types(ops: list[Any]) -> list[str]:
    dtypes = {output.dtype for op in ops for output in op.outputs}
    return sorted({dtype.name for dtype in dtypes if dtype.is_floating})


def _constant(op: Any) -> str:
    is_text = op.outputs[0].dtype == tf.string  # messages and file names hold the names of ops, which vary
    return "" if is_text else xxh3_64_hexdigest(op.get_attr("value").SerializeToString())


def _result_names(graph: Any) -> list[str]:
    """For the outputs that the function returns. Any further ones are kept for its backward pass."""
    returned = private.flatten_with_paths(graph.structured_outputs, expand_composites=True)
    return [".".join(["result", *map(str, path)]) for path, leaf in returned if leaf is not None]
