"""What an ONNX graph says of the layers that it was exported from."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_ON_INTEGERS = re.compile(rb"(?:MatMul|Conv)Integer|MatMulNBits|QLinear[A-Z][A-Za-z]+|QGemm|DequantizeLinear")
_NODES_END_BY = 2**23  # bytes. A file has its nodes before its weights
_SCOPES = "pkg.torch.onnx.name_scopes"
# A quantiser names these after the layer that they follow, and they belong to the next.
_NO_LAYERS_OUTPUT = ("Constant", "Shape", "DynamicQuantizeLinear", "QuantizeLinear")


class Layer(NamedTuple):
    path: str
    op: str  # that gives its output
    output: str  # the name of that value in the graph
    quantised: str  # its ops on integers


def ops_on_integers(model: str | bytes) -> str:
    """Read without the `onnx` package, which few users of the runtime have."""
    if isinstance(model, str):
        with open(model, "rb") as file:
            model = file.read(_NODES_END_BY)
    return _listed(_ON_INTEGERS.findall(model, 0, _NODES_END_BY))


def _listed(ops: Iterable[bytes]) -> str:
    return ", ".join(sorted({op.decode() for op in ops}))


def layers_of(graph: Any) -> list[Layer]:
    """In the order in which they end, the inner first. A layer's output is the last value that leaves it."""
    scopes = [list(_scopes_of(node)) for node in graph.node]
    readers = defaultdict(list)
    for node, its_scopes in zip(graph.node, scopes, strict=True):
        for name in node.input:
            readers[name].append([] if node.op_type in _NO_LAYERS_OUTPUT else its_scopes)
    for output in graph.output:
        readers[output.name].append([])
    ends: dict[str, tuple[int, Any]] = {}
    on_integers: dict[str, list[bytes]] = defaultdict(list)
    for number, (node, its_scopes) in enumerate(zip(graph.node, scopes, strict=True)):
        for path in its_scopes:
            on_integers[path] += _ON_INTEGERS.findall(node.op_type.encode())
            is_read_outside = any(path not in theirs for name in node.output[:1] for theirs in readers[name])
            if is_read_outside and node.op_type not in _NO_LAYERS_OUTPUT:
                ends[path] = number, node
    in_order = sorted(ends.items(), key=lambda end: (end[1][0], -len(end[0])))
    return [Layer(path, node.op_type, node.output[0], _listed(on_integers[path])) for path, (_, node) in in_order]


def _scopes_of(node: Any) -> Iterator[str]:
    """The paths of the layers that a node lies in. One that names none is a layer of its own."""
    stated = next((entry.value for entry in node.metadata_props if entry.key == _SCOPES), None)
    if stated is not None:
        yield from filter(None, ast.literal_eval(stated)[:-1])
        return
    if "/" not in node.name:
        yield from filter(None, [node.name])
        return
    parts: list[str] = []
    for part in filter(None, node.name.split("/")[:-1]):
        if parts and part.startswith(f"{parts[-1]}."):  # a numbered layer repeats the name of the one around it
            parts.pop()
        parts.append(part)
        yield ".".join(parts)
