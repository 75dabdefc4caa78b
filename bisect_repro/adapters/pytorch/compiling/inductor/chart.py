"""What a compiled graph computes, and which of its kernels does which part.

A chart is drawn while the graph is compiled, and kept in the compiler's cache beside it.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

FORMAT = 1  # part of the cache's key

Line = tuple[str, int, str]  # a file, a line number and a function


class Layer(NamedTuple):
    """One call of a module."""

    root: str  # the variable through which the traced function reached it
    path: str  # from there
    kind: str  # the name of its class
    call: str  # tells several calls of one module apart


class Node(NamedTuple):
    name: str
    op: str  # such as aten.tanh.default. Empty for an input of the graph
    code: str  # a Python expression over the names of earlier nodes, or empty if there is none
    reads: list[int]
    dtype: str  # empty unless it gives one tensor
    numbers: list[str]
    arguments: dict[str, str]
    layers: list[Layer]  # the outermost first
    lines: list[Line]  # the innermost first
    random: bool
    moves_values: bool  # a view, a copy or a cast
    reshapes: bool  # keeps the values and their order
    returned: bool  # to the user, and not only kept for the backward pass

    @property
    def short_op(self) -> str:
        """Without its overload."""
        return ".".join(self.op.split(".")[:2])


class Buffer(NamedTuple):
    node: int | None  # whose values it holds
    origins: list[int]  # the nodes that are computed to fill it
    mutates: list[str]


class Kernel(NamedTuple):
    name: str
    buffers: list[str]


class Chart(NamedTuple):
    nodes: list[Node]  # the graph's inputs first, in the order in which it is given them
    buffers: dict[str, Buffer]
    kernels: list[Kernel]  # those that were generated, once for each launch
    backward: bool

    def nodes_behind(self, buffers: Iterable[str]) -> list[Node]:
        origins = {origin for name in buffers if name in self.buffers for origin in self.buffers[name].origins}
        return [self.nodes[origin] for origin in sorted(origins) if self.nodes[origin].op]

    def encode(self) -> str:
        return json.dumps(self)


def decode(text: str) -> Chart:
    nodes, buffers, kernels, backward = json.loads(text)
    return Chart(
        [_decode_node(Node(*fields)) for fields in nodes],
        {name: Buffer(*fields) for name, fields in buffers.items()},
        [Kernel(*fields) for fields in kernels],
        backward,
    )


def _decode_node(node: Any) -> Node:
    lines = [tuple(line) for line in node.lines]
    decoded: Node = node._replace(layers=[Layer(*layer) for layer in node.layers], lines=lines)
    return decoded


def layer_tensors(chart: Chart) -> dict[str, list[tuple[Layer, Node]]]:
    """For each buffer that holds the output of layers, or its gradient, those layers with a node of each.

    They come in the order in which they would end. Most outputs have no buffer, since kernels are fused.
    """
    mutated = {name for buffer in chart.buffers.values() for name in buffer.mutates}
    holders = {buffer.node: name for name, buffer in chart.buffers.items() if name not in mutated}
    found: dict[str, list[tuple[Layer, Node]]] = {}
    last_nodes = {layer: node for node in chart.nodes for layer in node.layers}
    for layer, values in (_gradients_of_layers if chart.backward else _results_of_layers)(chart).items():
        if len(values) == 1 and (holder := _holder(chart, holders, *values)):
            found.setdefault(holder, []).append(
                (layer, last_nodes[layer] if chart.backward else chart.nodes[min(values)])
            )
    return {name: sorted(layers, key=lambda each: -len(each[0].path)) for name, layers in found.items()}


def _gradients_of_layers(chart: Chart) -> dict[Layer, set[int]]:
    """The gradients from outside each layer that its backward pass reads. What was saved for it is no gradient."""
    flowing: set[int] = set()
    given: dict[Layer, set[int]] = {}
    for position, node in enumerate(chart.nodes):
        reads = flowing.intersection(node.reads)
        if reads or (not node.op and node.name.startswith("tangents")):
            flowing.add(position)
        for layer in node.layers:
            given.setdefault(layer, set()).update(read for read in reads if layer not in chart.nodes[read].layers)
    return given


def _results_of_layers(chart: Chart) -> dict[Layer, set[int]]:
    """The nodes of each layer that work outside it reads."""
    results: dict[Layer, set[int]] = {}
    uses = [(read, node.layers) for node in chart.nodes for read in node.reads if node.dtype or node.layers]
    uses += [(position, []) for position, node in enumerate(chart.nodes) if node.returned]
    for position, readers in uses:
        for layer in chart.nodes[position].layers:
            if layer not in readers and _is_computed_in(chart, position, layer):
                results.setdefault(layer, set()).add(position)
    return results


def _is_computed_in(chart: Chart, position: int, layer: Layer) -> bool:
    """Layers that take the same view of one input share that node, which is the result of neither."""
    node = chart.nodes[position]
    while node.moves_values and node.reads:
        node = chart.nodes[node.reads[0]]
    return layer in node.layers and bool(chart.nodes[position].dtype)


def _holder(chart: Chart, holders: dict[int | None, str], position: int) -> str | None:
    while position not in holders:
        if not chart.nodes[position].reshapes:
            return None
        position = chart.nodes[position].reads[0]
    return holders[position]
