"""A compiled graph as it is recorded: the site of each of its kernels, and an outline of what it computes."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from bisect_repro.adapters.pytorch.compiling.inductor.chart import Chart, Layer, Node, layer_tensors
from bisect_repro.adapters.pytorch.compiling.inductor.launches import Launch
from bisect_repro.adapters.pytorch.model.models import Models, join
from bisect_repro.adapters.pytorch.ops.catalog import kinds_of
from bisect_repro.recording.core.stacks import Node as Whereabouts
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.trace.events import Kind, Phase, Settings, Site, Stack, Tag, bare_path
from bisect_repro.trace.facts import Fact

_SCATTERS = re.compile(r"index_put|scatter|index_add|embedding_dense_backward|masked_index_put")
INSIDE = frozenset({Tag.SHADOW, Tag.COMPILED})


class Anchor(NamedTuple):
    """Where, in which model, a variable of the traced function stands."""

    root: str
    path: str
    model: str


class Placing(NamedTuple):
    """What one run of a graph adds to its chart. One graph can serve every block of a model."""

    anchors: tuple[Anchor, ...]
    caller: Whereabouts


class Graph:
    def __init__(self, chart: Chart, launches: list[Launch], stacks: Stacks) -> None:
        self.chart = chart
        self.launches = launches
        self.layers = layer_tensors(chart)
        self.draws_its_own_way = any(node.random and "inductor" in node.op for node in chart.nodes)
        self._stacks = stacks
        self._phase = Phase.BACKWARD if chart.backward else Phase.FORWARD
        self._sites: dict[tuple[object, Placing], Site] = {}
        self._nodes_of_launches = self._assign_nodes()

    def _assign_nodes(self) -> list[list[Node]]:
        """Launches of equal code share a name, and come in the order in which they were generated."""
        chart, waiting, assigned = self.chart, list(self.chart.kernels), []
        for launch in self.launches:
            namesakes = [kernel for kernel in waiting if kernel.name == launch.name]
            kernel = min(namesakes, key=lambda each: set(each.buffers).isdisjoint(launch.buffers), default=None)
            if kernel:
                waiting.remove(kernel)
                buffers = kernel.buffers
            elif launch.result:
                buffers = [launch.result]
            else:
                buffers = [name for name, buffer in chart.buffers.items() if set(buffer.mutates) & set(launch.buffers)]
            nodes = chart.nodes_behind(buffers)
            # An external kernel is one op, though its buffer also lists the origins of its inputs.
            assigned.append(nodes if kernel else [node for node in nodes if not node.moves_values][-1:])
        return assigned

    def anchors(self, inputs: Sequence[Any], models: Models) -> tuple[Anchor, ...]:
        """Found from the weights that the graph is given: each has a name, and is first read by its own layer."""
        found: dict[str, Anchor] = {}
        for position, layer in self._first_readers:
            if layer.root in found or not (place := models.place_of_parameter(inputs[position])):
                continue
            owner = f".{place.path}".rpartition(".")[0]
            if owner.endswith(f".{layer.path}"):
                found[layer.root] = Anchor(layer.root, owner.removesuffix(f".{layer.path}")[1:], place.model.label)
        return tuple(found.values())

    @cached_property
    def _first_readers(self) -> list[tuple[int, Layer]]:
        nodes = self.chart.nodes
        readers: dict[int, Layer] = {}
        for node in reversed(nodes):
            readers |= {
                read: node.layers[-1] for read in node.reads if node.layers and nodes[read].name in self._inputs
            }
        return sorted(readers.items())

    @cached_property
    def _inputs(self) -> set[str]:
        return {node.name for node in self.chart.nodes if not node.op and not node.name.startswith("_")}

    def is_input(self, buffer: str) -> bool:
        return buffer in self._inputs

    def kernel_site(self, number: int, placing: Placing) -> Site:
        """A fused kernel spans several lines. It is shown at the one that can race, or else at its last."""
        if (number, placing) not in self._sites:
            launch, nodes = self.launches[number], self._nodes_of_launches[number]
            computing = [node for node in nodes if not node.moves_values] or nodes
            racing = [node for node in nodes if launch.adds_atomically and _SCATTERS.search(node.op)]
            shown = self._with_a_place(racing or computing)
            tags = INSIDE.union(*(kinds_of(node.short_op.rpartition(".")[2]) for node in computing))
            site = self._site(
                Kind.CALL, launch.name, shown, shown.layers[-1] if shown and shown.layers else None, placing
            )
            tags = tags - {Tag.ONEDNN} if launch.generated else tags
            tags |= {Tag.RACING} if launch.adds_atomically else set()
            self._sites[number, placing] = site._replace(tags=tags, settings=self._fused_lines(computing, placing))
        return self._sites[number, placing]

    def _with_a_place(self, nodes: list[Node]) -> Node | None:
        """The last of the nodes. The compiler's own passes make nodes with no layer, which borrow a neighbour's."""
        if not nodes:
            return None
        node = ([each for each in nodes if each.lines] or nodes)[-1]
        neighbours = (self.chart.nodes[read] for read in node.reads)
        same_line = (other for other in (node, *neighbours, *self.chart.nodes) if other.lines == node.lines)
        return next((other for other in same_line if other.layers), node)

    def layer_site(self, layer: Layer, last: Node, placing: Placing) -> Site:
        if (layer, placing) not in self._sites:
            kind = Kind.GRADIENT if self.chart.backward else Kind.LAYER
            self._sites[layer, placing] = self._site(kind, layer.kind, last, layer, placing)
        return self._sites[layer, placing]

    def _site(self, kind: Kind, op: str, node: Node | None, layer: Layer | None, placing: Placing) -> Site:
        where = self._stacks.within(placing.caller, node.lines if node else [])
        module, model = _place_of(layer, placing)
        return Site(kind, op, self._phase, (), where.frames, module, model, tags=INSIDE, library=where.library)

    def _fused_lines(self, nodes: list[Node], placing: Placing) -> Settings:
        places = (self._stacks.within(placing.caller, node.lines) for node in nodes if node.lines)
        frames = filter(None, (place.library or next(iter(place.frames), None) for place in places))
        lines = dict.fromkeys(f"{frame.file}:{frame.line}" for frame in frames)
        return ((Fact.FUSED_LINES, "\n".join(lines)),) if len(lines) > 1 else ()

    @cached_property
    def _outlined(self) -> list[Node]:
        """Views and sizes are left out, since they come and go with dynamic shapes."""
        nodes = self.chart.nodes
        return [node for node in nodes if "." in node.op and not node.reshapes and not node.op.startswith("aten.sym_")]

    @cached_property
    def digest(self) -> str:
        return xxh3_64_hexdigest(json.dumps(list(map(_describe, self._outlined))).encode())

    def equations(self, placing: Placing, stacks: dict[Stack, int]) -> list[list[Any]]:
        """The rows of an outline. Their stacks are numbered in `stacks`."""
        return [
            [
                *_describe(node),
                _place_of(node.layers[-1] if node.layers else None, placing)[0],
                self._phase,
                stacks.setdefault(self._stacks.within(None, node.lines).frames, len(stacks)),
                node.random,
            ]
            for node in self._outlined
        ]


def _describe(node: Node) -> tuple[str, list[str], list[str], dict[str, str]]:
    return node.short_op, [node.dtype], node.numbers, node.arguments


def _place_of(layer: Layer | None, placing: Placing) -> tuple[str | None, str | None]:
    for anchor in placing.anchors:
        if layer and anchor.root == layer.root:
            return bare_path(join(anchor.path, layer.path).removesuffix(".")), anchor.model
    return None, None
