"""Every private name of Inductor's that the adapter uses. tests/frameworks/test_inductor.py checks them."""

import operator
import re
import sys
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import fx

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.compiling.inductor.chart import Buffer, Chart, Kernel, Layer, Line, Node

# (module, class) of each owner of a method that the adapter wraps.
GRAPH = "torch._inductor.output_code", "CompiledFxGraph"
CACHE_KEY = "torch._inductor.codecache", "FxGraphHashDetails"
GENERATORS = ("torch._inductor.codegen.cpp", "CppScheduling"), ("torch._inductor.codegen.triton", "TritonScheduling")

_MAX_WRAPPERS = 4
_LINE = re.compile(r'File "(.+)", line (\d+), in (.+)')
_ROOT = re.compile(r"[LG]\['[^']*'\]|\w+")
_PART = re.compile(r"\w+")
_NOT_IN_A_PATH = ("getattr", "_modules", "__dict__", "_orig_mod")
_RESHAPES = ("view", "reshape", "_unsafe_view", "clone", "alias", "squeeze", "unsqueeze")
_CASTS = ("convert_element_type", "_to_copy")
_SIZES = ("size", "shape", "stride", "input_sizes", "bias_sizes")
_CONSTANTS = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def graph_being_compiled() -> Any:
    return sys.modules["torch._inductor.virtualized"].V.graph


def buffers_of_scheduled(nodes: Any) -> list[str]:
    """A Triton kernel's schedule also holds markers, which write nothing."""
    return [name for node in nodes if hasattr(node, "get_buffer_names") for name in node.get_buffer_names()]


def places_in(module: Any) -> str:
    """The lines and layers of a graph, which the compiler's own cache key leaves out."""
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    return repr([(_lines(node), _layers(node)) for node in nodes])


def draw_chart(lowering: Any, kernels: list[Kernel]) -> Chart:
    *nodes, output = lowering.module.graph.nodes
    nodes.sort(key=lambda node: node.op != "placeholder")
    positions = {node: position for position, node in enumerate(nodes)}
    results = output.args[0]
    shown = output.meta.get("user_visible_output_idxs", range(len(results)))
    returned = {results[position] for position in shown if isinstance(results[position], fx.Node)}
    buffers = {
        buffer.get_name(): Buffer(
            positions.get(buffer.get_origin_node()),
            sorted(positions[origin] for origin in buffer.origins if origin in positions),
            list(buffer.get_mutation_names()),
        )
        for buffer in lowering.buffers
    }
    return Chart([_node(node, positions, node in returned) for node in nodes], buffers, kernels, lowering.is_backward)


def _node(node: fx.Node, positions: dict[fx.Node, int], returned: bool) -> Node:
    op: Any = node.target
    is_op = isinstance(op, private.OpOverload)
    name = str(op) if is_op else getattr(op, "__name__", "") if node.op == "call_function" else ""
    base = name.split(".")[1] if is_op else ""
    names = [argument.name for argument in private.schema(op).arguments] if is_op else []
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    constants = {key: value for key, value in given.items() if key not in _SIZES and _is_constant(value)}
    value = node.meta.get("val")
    return Node(
        name=node.name,
        op=name,
        code=_code(node),
        reads=[positions[read] for read in node.all_input_nodes],
        dtype=str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else "",
        numbers=[repr(value) for value in constants.values() if type(value) is float],
        arguments={key: str(value) for key, value in constants.items() if type(value) is not float},
        layers=_layers(node),
        lines=_lines(node),
        random=is_op and (torch.Tag.nondeterministic_seeded in op.tags or "rand" in base or "seed" in base),
        moves_values=is_op and (op.is_view or base in _RESHAPES or base in _CASTS),
        reshapes=base in _RESHAPES,
        returned=returned,
    )


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, list | tuple) else isinstance(value, _CONSTANTS)


def _code(node: fx.Node) -> str:
    if node.op != "call_function":
        return ""
    if isinstance(node.target, private.OpOverload):
        function = f"torch.ops.{node.target}"
    elif getattr(operator, getattr(node.target, "__name__", ""), None) is node.target:
        function = f"operator.{node.target.__name__}"
    else:
        return ""
    arguments = [*map(_text, node.args), *(f"{name}={_text(value)}" for name, value in node.kwargs.items())]
    return f"{function}({', '.join(arguments)})"


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, torch.dtype):
        return f"wide({value})"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    return repr(value)


def _lines(node: fx.Node) -> list[Line]:
    found = _LINE.findall(node.meta.get("stack_trace") or "")
    return [(file, int(number), function) for file, number, function in reversed(found)]


def _layers(node: fx.Node) -> list[Layer]:
    """The compiler names a module by the expression that reached it, such as `L['self']._modules['0'].fc`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    layers = []
    for key, (expression, kind) in stack.items():
        root = _ROOT.search(expression.replace("getattr(", ""))
        if root:
            parts = _PART.findall(root.string[root.end() :])
            path = ".".join(part for part in parts if part not in _NOT_IN_A_PATH)
            name = kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__
            layers.append(Layer(root[0], path, name, str(key).partition("@")[2]))
    return layers


def source_of(graph: Any) -> str:
    source: str = graph.source_code
    return source


def namespace_of(graph: Any) -> dict[str, Any] | None:
    """The globals of the generated Python that launches a graph's kernels. Its function may be inside wrappers."""
    waiting = [graph.current_callable]
    for _ in range(_MAX_WRAPPERS):
        functions = [each.__func__ if isinstance(each, MethodType) else each for each in waiting]
        functions = [each for each in functions if isinstance(each, FunctionType)]
        for function in functions:
            if function.__globals__.get("key") == graph.cache_key:
                return None if "cpp_wrapper_src" in function.__globals__ else function.__globals__
        waiting = [cell.cell_contents for function in functions for cell in function.__closure__ or ()]
    return None


def runs_as_cuda_graph(graph: Any) -> bool:
    return graph.cudagraph_info is not None


def tuning_of(kernel_run: Any) -> str | None:
    """The configuration that autotuning chose for a Triton kernel, given its bound `run`."""
    launchers: list[Any] = getattr(getattr(kernel_run, "__self__", None), "launchers", [])
    return str(launchers[0].config) if len(launchers) == 1 else None


def runs_a_graph(frame: FrameType | None) -> bool:
    """Whether a frame is the Python code of a traced graph, which other back ends than Inductor run op by op."""
    return frame is not None and frame.f_code.co_filename.startswith("<eval_with_key>")
