"""Every private TensorFlow name that we use. tests/frameworks/test_tensorflow*.py exercise each of them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.eager import backprop, context, core, execute, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import (
    auto_control_deps_utils,
    config,
    op_callbacks,
    op_def_registry,
    ops,
    random_seed,
)
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.util import nest, tf_stack

from bisect_repro.trace.arrays import Array

EagerTensor = ops.EagerTensor
SymbolicTensor = ops.SymbolicTensor
KernelError = core._NotOkStatusException
Variable = resource_variable_ops.BaseResourceVariable
AssignedVariable = resource_variable_ops._UnreadVariable  # what an assignment returns: a second object for one handle
FUNCTION_CALL = atomic_function.AtomicFunction, "call_flat"  # beneath every tf.function, saved model and gradient
NEW_ITERATOR = iterator_ops.OwnedIterator, "_create_iterator"
OP_SEEDS = random_seed, "get_seed"
GLOBAL_SEED = context.Context, "_set_global_seed"
TRACER = "func_graph_from_py_func"  # the function that calls a Python function to trace it
RECORD_GRADIENT = execute, "record_gradient"

add_op_callback = op_callbacks.add_op_callback
flatten_with_paths = nest.flatten_with_tuple_paths
op_definition = op_def_registry.get
gradient_function = backprop._gradient_function
use_gradient_function = pywrap_tfe.TFE_Py_RegisterGradientFunction
tape_is_open = record.could_possibly_record
is_on_tape = record.should_record_backprop
determinism_is_on = config.is_op_determinism_enabled
global_seed = context.global_seed
read_only_inputs = auto_control_deps_utils.get_read_only_resource_input_indices_graph


def remove_op_callback(callback: Callable[..., None]) -> None:
    if callback in context.context().op_callbacks:  # the list belongs to a thread
        op_callbacks.remove_op_callback(callback)


def run_op(op: str, inputs: Sequence[Any], attributes: tuple[Any, ...], outputs: int) -> list[Any]:
    """Run one kernel, unseen by tapes and op callbacks."""
    current = context.context()
    return pywrap_tfe.TFE_Py_Execute(current._handle, current.device_name, op, inputs, attributes, outputs) or []


def run_function(function: Any, inputs: Sequence[Any], device: str) -> list[Any]:
    """Run a concrete function that captures nothing, unseen by tapes, op callbacks and our own hooks."""
    name, outputs = function.name, len(function.outputs)
    results: list[Any] = pywrap_tfe.TFE_Py_Execute(context.context()._handle, device, name, inputs, (), outputs)
    return results


@contextmanager
def apart_from_the_script() -> Iterator[None]:
    """For tracing a function of our own, which the script's graph, tapes and op callbacks must not see."""
    callbacks = context.context().op_callbacks
    theirs = list(callbacks)
    with ops.init_scope(), record.stop_recording():
        callbacks.clear()
        try:
            yield
        finally:
            callbacks.extend(theirs)


def shape_of(tensor: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] = tensor._shape_tuple()
    return shape


def read_variables(handles: Sequence[Any], dtypes: list[int]) -> list[Any]:
    return run_op("_ReadVariablesOp", handles, ("N", len(handles), "dtypes", dtypes), len(handles))


def copy_variable(handle: Any, dtype: int) -> Any:
    """A new variable with the same value. They share memory only until one of them is written."""
    (value,) = read_variables([handle], [dtype])
    (copy,) = run_op("VarHandleOp", [], ("dtype", dtype, "shape", None, "shared_name", context.anonymous_name()), 1)
    run_op("AssignVariableOp", [copy, value], ("dtype", dtype), 0)
    return copy


def values_of(tensor: Any) -> Array:
    """A tensor's values, with no copy on the CPU.

    A variable that is written while they are held gets new memory, so let go of them soon.
    """
    array: Array = tensor._numpy_internal()
    return array


def type_number(tensor: Any) -> int:
    number: int = tensor._datatype_enum()
    return number


def handle_of(variable: Any) -> Any:
    return getattr(variable, "_handle", None)


def value_of(variable: Any) -> Any:
    """The TensorFlow variable that a Keras variable wraps, or the argument itself."""
    return variable if isinstance(variable, tf.Variable) else getattr(variable, "_value", variable)


def whole_of(variable: Any) -> Any:
    """The mirrored variable that this is one copy of, or itself."""
    container = getattr(handle_of(variable), "_distributed_container", None)
    return container() if container else variable


def iterator_resource(iterator: Any) -> Any:
    return iterator._iterator_resource


def stages_of(dataset: Any) -> Iterator[Any]:
    yield dataset
    for earlier in dataset._inputs():
        yield from stages_of(earlier)


def parallel_function_of(stage: Any) -> Any:
    """The graph that a stage of a dataset runs on several elements at once, if it does."""
    calls = getattr(stage, "_num_parallel_calls", None)
    if not isinstance(calls, EagerTensor) or values_of(calls) == 1:
        return None
    return next((wrapper.function.graph for wrapper in stage._functions()), None)


def captured_by(stage: Any) -> Iterator[Any]:
    for wrapper in stage._functions():
        yield from (given for given in wrapper.function.captured_inputs if isinstance(given, EagerTensor))


def gives_up_order(stage: Any) -> bool:
    options = getattr(stage, "_options_attr", None)
    return getattr(stage, "_deterministic", None) == "false" or getattr(options, "deterministic", None) is False


def graph_called(graph: Any, name: str) -> Any:
    """The graph of a function that an op of this graph names."""
    while graph is not None:
        if function := graph._get_function(name):
            return function.graph
        graph = getattr(graph, "outer_graph", None)
    return None


def is_stateful(op: Any) -> bool:
    return bool(op._is_stateful)


def original_line(line: tuple[str, int, str]) -> tuple[str, int, str]:
    """AutoGraph runs a rewritten copy of a function from a temporary file. This gives the user's own line."""
    if "__autograph_generated_file" not in line[0]:
        return line
    mapper = tf_stack._source_mapper_stacks[tf_stack._get_thread_key()][-1]
    file, number, function = mapper.get_effective_source_map().get(line[:2], line)
    return file, number, function or "<lambda>"


def hide_from_autograph(function: Callable[..., Any]) -> None:
    function.autograph_info__ = None  # type: ignore[attr-defined]


def tracing_graph() -> Any:
    """The graph being traced, or None while ops run at once."""
    return None if tf.executing_eagerly() else ops.get_default_graph()


def type_of(attribute: Any) -> int:
    return attribute if isinstance(attribute, int) else int(tf.as_dtype(attribute).as_datatype_enum)


_NUMBERS = {dtype.as_datatype_enum for dtype in (tf.float32, tf.float64, tf.int32, tf.int64)}


def plain_number(tensor: Any) -> int | float | None:
    """The value of a tensor with no axes, such as one made from a Python number."""
    if tensor._rank() or tensor._datatype_enum() not in _NUMBERS:
        return None
    number: int | float = values_of(tensor).item()
    return number


def is_compiled_by_xla(function: Any) -> bool:
    attributes = function.cached_definition.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def calls_xla(op: Any) -> bool:
    """Whether an op of a graph calls a function that is compiled."""
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def without_serial_numbers(name: str) -> str:
    """A gradient's or a loaded function's name holds numbers that count all the functions of the process."""
    return re.sub(r"__(inference|forward)_|_[0-9]+(?=_|$)", "", name).strip("_")


def variables_by_path(module: Any) -> Iterator[tuple[str, Any]]:
    for path, variable in module._flatten(predicate=lambda value: isinstance(value, tf.Variable), with_path=True):
        yield ".".join(map(str, path)), variable
