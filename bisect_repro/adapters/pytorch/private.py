"""Every private PyTorch name that the adapter uses. tests/frameworks/test_pytorch_private.py checks each one."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import filterfalse
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch, worker

_OLDEST = "2.6.0a0"

OpOverload = torch._ops.OpOverload
no_torch_function = torch._C.DisableTorchFunction
no_dispatch = torch._C._DisableTorchDispatch
running_node: Callable[[], Any] = torch._C._current_autograd_node  # type: ignore[attr-defined]
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]
multiply_bytes = torch._int_mm
is_jit_tracing = torch._C._is_tracing
deterministic_algorithms = torch._C._get_deterministic_algorithms

# (owner, attribute) of each function that the adapter wraps.
MODULE_CALL = torch.nn.Module, "_call_impl"
RUN_BACKWARD = type(torch.autograd.Variable._execution_engine), "run_backward"
SET_BENCHMARK = (vars(type(torch.backends.cudnn))["benchmark"], "setter"), (torch._C, "_set_cudnn_benchmark")
SET_FP32_PRECISION = torch._C, "_set_fp32_precision_setter"
HAS_FP32_PRECISION = hasattr(*SET_FP32_PRECISION)  # from 2.9
START_PROFILER = (torch.autograd.profiler, "_prepare_profiler"), (torch.autograd.profiler, "_enable_profiler")
NEXT_BATCH = dataloader._BaseDataLoaderIter, "__next__"
LOADER_START = dataloader._BaseDataLoaderIter.__init__.__qualname__
WORKER_LOOP = worker, "_worker_loop"
FETCHES = (fetch._MapDatasetFetcher, "fetch"), (fetch._IterableDatasetFetcher, "fetch")
FETCH_FILE = fetch.__file__
FUTURE_THEN = torch._C.Future, "then"
DYNAMO_MODULE = "torch._dynamo.eval_frame"
DYNAMO_SWITCH = "_maybe_set_eval_frame"
# The module, class and method of a `with` block around all compiling, even that of a backward graph at its first use.
COMPILING = "torch._dynamo.callback", "CompilationCallbackHandler", "install_callbacks"
# Before 2.8 that block leaves a backward graph out, and this (module, function) makes one around it.
COMPILING_BACKWARD = "torch._functorch._aot_autograd.runtime_wrappers", "track_graph_compiling"
COMPILES_BACKWARD_APART = torch.__version__ < "2.8.0a0"
# The module, class and method by which Dynamo decides what each value in the program is.
CLASSIFY_VALUE = "torch._dynamo.variables.builder", "VariableBuilder", "_wrap"
# (module, function) of each way to trace the user's code without running it.
TRACERS = ("torch.export._trace", "_export"), ("torch._dynamo.convert_frame", "fullgraph_capture")


def check_release() -> None:
    """Raises for a release on which nothing shows that recording leaves the bits alone."""
    if torch.__version__ < _OLDEST:
        raise RuntimeError(f"it is older than {_OLDEST.removesuffix('.0a0')}")


def push_mode(mode: TorchDispatchMode) -> None:
    """Unlike `with mode`, this sets none of the flags by which other code detects a mode and changes course."""
    torch._C._push_on_torch_dispatch_stack(mode)


def top_mode() -> TorchDispatchMode | None:
    """The mode that this thread's ops meet first."""
    depth = torch._C._len_torch_dispatch_stack()
    return torch._C._get_dispatch_stack_at(depth - 1) if depth else None


def pop_mode(mode: TorchDispatchMode) -> bool:
    """Take the mode off this thread's stack, unless it is not there or the user's own mode is above it."""
    depth = torch._C._len_torch_dispatch_stack()
    if not depth or torch._C._get_dispatch_stack_at(depth - 1) is not mode:
        return False
    torch._C._pop_torch_dispatch_stack(None)
    return True


def in_users_mode() -> bool:
    """Whether a `with` block has entered a dispatch mode. `push_mode` does not count."""
    return is_in_torch_dispatch_mode()


# What the dispatcher does to an op before a mode sees it.
_Key = torch._C.DispatchKey
Features = tuple[_Key, ...]
LAZY_VALUES: Features = (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor)
VIEWS_AND_VERSIONS: Features = (_Key.ADInplaceOrView,)
AUTOCAST_ON_CPU: Features = (_Key.AutocastCPU,)
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastMPS", "AutocastXPU")
AUTOCAST: Features = tuple(getattr(_Key, name) for name in _AUTOCAST_KEYS if hasattr(_Key, name))
_is_wrapped_by_functorch = torch._C._functorch.is_functorch_wrapped_tensor
_is_on = torch._C._dispatch_tls_is_dispatch_key_included
_is_off = torch._C._dispatch_tls_is_dispatch_key_excluded
_set_off = torch._C._dispatch_tls_set_dispatch_key_excluded


def switch_on_again(features: Features) -> Features:
    """In a mode's handler, switch on those features that were on when the op was called. Returns them."""
    if not _is_off(_Key.Conjugate):
        return ()  # Python code called the handler, and switched nothing off
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        were_on = tuple(filterfalse(_is_off, features))
    for feature in were_on:
        _set_off(feature, False)
    return were_on


def switch_off(features: Features) -> None:
    for feature in features:
        _set_off(feature, True)


def is_composite(op: Any) -> bool:
    """Whether an op has no kernel for dense tensors but one that calls other ops."""
    own_kernels = (_Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd)
    return _has_kernel(op, _Key.CompositeImplicitAutograd) and not any(_has_kernel(op, key) for key in own_kernels)


def is_python_custom_op(op: Any) -> bool:
    """Whether an op was made with `torch.library.custom_op`."""
    return op._schema.name in torch._library.custom_ops.OPDEFS


def tracks_own_views_and_versions(op: Any) -> bool:
    return _has_kernel(op, _Key.ADInplaceOrView)


def _has_kernel(op: Any, key: _Key) -> bool:
    # A few ops, such as `prim.device`, exist only in TorchScript, and asking about their kernels raises.
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def in_backward() -> bool:
    """Unlike `running_node`, this also holds in the callbacks that end a backward pass, as DDP's and FSDP's do."""
    return torch._C._current_graph_task_id() != -1


_apply = vars(torch.autograd.Function)["apply"]
_APPLY = _apply.__func__.__code__ if isinstance(_apply, classmethod) else None  # from 2.14 it is written in C


def function_applied_in(frame: FrameType) -> tuple[type, tuple[Any, ...]] | None:
    """The custom autograd function and its arguments, if this is the frame by which its call is known."""
    if _APPLY is None:
        return function_whose_forward_runs_in(frame)
    if frame.f_code is not _APPLY:
        return None
    return frame.f_locals["cls"], tuple(frame.f_locals["args"])


def function_whose_forward_runs_in(frame: FrameType) -> tuple[type, tuple[Any, ...]] | None:
    """The custom autograd function, and its arguments as they now are, if this is the frame of its `forward`."""
    function = _function_with_forward(frame.f_code) if frame.f_code.co_name == "forward" else None
    if function is None:
        return None
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names[: frame.f_code.co_argcount]]
    if rest and type(values.get(rest)) is tuple:
        arguments += values[rest]
    # With `setup_context`, it takes no context.
    if arguments and (subclass := function_behind(arguments[0])):
        return subclass, tuple(arguments[1:])
    return function, tuple(arguments)


@lru_cache(maxsize=1024)
def _function_with_forward(code: CodeType) -> type | None:
    waiting: list[type] = [torch.autograd.Function]
    while waiting:
        function = waiting.pop()
        forward = inspect.unwrap(vars(function).get("forward", object))
        if getattr(forward, "__code__", None) is code:
            return function
        waiting += type.__subclasses__(function)
    return None


def function_behind(node: Any) -> type | None:
    """The custom autograd function that a node of the graph belongs to."""
    return type(node)._forward_cls if issubclass(type(node), torch.autograd.function.BackwardCFunction) else None  # type: ignore[attr-defined]


def node_that_changed(tensor: torch.Tensor) -> Any:
    """The autograd node of a tensor that has been changed in place. A view's would have to be built anew."""
    return tensor.grad_fn if version(tensor) and not tensor._is_view() else None


def schema(op: Any) -> Any:
    return op._schema


def bare_call(op: Any) -> Callable[..., Any]:
    """What calling an op comes to, with no Python in between."""
    return op._op if type(op) is OpOverload else op  # type: ignore[no-any-return]


def call_composite(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a composite op's own kernel. While the compiler traces, that is the one written in Python, if any."""
    if _is_on(_Key.PythonDispatcher):
        return op.decompose(*args, **kwargs)
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor is neither a subclass with a dispatch of its own nor a wrapper made by `torch.func`."""
    return not (torch._C._dispatch_keys(tensor).has(_Key.Python) or _is_wrapped_by_functorch(tensor))


def override_kernel(library: torch.library.Library, op_name: str, kernel: Callable[..., Any], key: str) -> None:
    """Register a kernel even if another library already has one for this op and key."""
    if "allow_override" in inspect.signature(library.impl).parameters:
        library.impl(op_name, kernel, key, allow_override=True)
    else:
        # Before 2.8 the Python method refuses a second kernel, though the dispatcher beneath it takes one.
        registry: Any = library.m
        registry.impl(op_name, key, kernel, False)


_retired_kernels: list[object] = []


def remove_kernels(library: torch.library.Library, ops: Sequence[Any], keys: Sequence[str]) -> None:
    """Undo `override_kernel` for these ops and keys, but never free the kernels.

    Another thread may have looked one up and be waiting for the interpreter's lock. It would crash on a freed kernel.
    """
    if not hasattr(torch.library, "get_kernel"):  # before 2.9, only the library can hold them
        _retired_kernels.append(library)
        return
    _retired_kernels.extend(torch.library.get_kernel(op, key) for op in ops for key in keys)
    library._destroy()
    for op in ops:
        op._dispatch_cache.clear()  # where the compiler has noted that the op has our kernel


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def generator_identity(generator: torch.Generator) -> int:
    """Ops receive a fresh Python object for the user's generator."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parameters and buffers, read without calling methods that a subclass may have overridden."""
    return vars(module).get("_parameters", {}), vars(module).get("_buffers", {})


def children(module: torch.nn.Module) -> dict[str, Any]:
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


# The attributes of a module that are PyTorch's own, and no state of the model.
BOOKKEEPING = frozenset({*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs", "_all_weights"})


def set_optimizer_hooks(key: object, before: Callable[..., Any] | None, after: Callable[..., Any] | None) -> None:
    """Add or remove a pair of global hooks. Another thread may be looping over them, so their table is replaced."""
    module = sys.modules["torch.optim.optimizer"]
    for name, hook in (("_global_optimizer_pre_hooks", before), ("_global_optimizer_post_hooks", after)):
        table = getattr(module, name)
        if not any(type(other) is int for other in table):  # else a user's handle refers to this very table
            table = table.copy()
        table.pop(key, None)
        table.update({key: hook} if hook else {})
        setattr(module, name, table)


def loss_scale(scaler: Any) -> torch.Tensor | None:
    return scaler._scale  # type: ignore[no-any-return]


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """The dense tensors that hold a sparse tensor or a wrapper subclass, or None if it has none."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
        return [part for part in parts if isinstance(part, torch.Tensor)]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    return None


def local_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's part of a distributed tensor, or None if a collective may still be filling it."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return tensor.elem if tensor.completed else None  # type: ignore[attr-defined]
    return local_tensor(tensor._local_tensor) if is_distributed(type(tensor)) else tensor  # type: ignore[attr-defined]


def is_distributed(kind: type) -> bool:
    return kind.__module__.startswith("torch.distributed.") and kind.__name__ in ("DTensor", "AsyncCollectiveTensor")


def working_out_shapes() -> bool:
    """DTensor runs each new op on fake tensors first, and remembers the result."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


_FAKE = torch._C._TorchDispatchModeKey.FAKE


def join_group() -> tuple[Any, str]:
    return sys.modules["torch.distributed.distributed_c10d"], "_update_default_pg"


def group_rank(boxed_group: Any) -> int:
    return int(torch.distributed.ProcessGroup.unbox(boxed_group).rank())


def describe_object(argument: str, value: Any) -> str:
    """An op's argument that is neither a tensor nor a plain value."""
    if argument == "reduce_op" and isinstance(value, torch.ScriptObject) and hasattr(value, "op"):
        return str(torch.distributed.ReduceOp.RedOpType(value.op()).name)  # type: ignore[attr-defined]
    return type(value).__name__


def current_stream(gpu: int) -> int:
    """Its number. The public call checks its argument in Python, and this runs several times for each op."""
    return torch._C._accelerator_getStream(gpu).stream_id


def raw_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, outside autograd and with no lazy conjugation or negation."""
    view = tensor.detach()
    torch._C._set_conj(view, False)
    torch._C._set_neg(view, False)
    return view


def without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as an ordinary tensor, outside autograd."""
    with no_torch_function():
        return torch.Tensor._make_subclass(torch.Tensor, tensor)


def has_own_dispatch(kind: type) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def convolution_backend(arguments: dict[str, Any]) -> str:
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    choice = torch._C._select_conv_backend(
        arguments["input"],
        arguments["weight"],
        arguments.get("bias"),
        *(arguments[name] for name in names),
        arguments.get("bias_sizes"),
    )
    return str(choice.name)


def fp32_precision(backend: str, op: str) -> str:
    """How float32 is computed by one kind of op, such as "conv" in "cudnn": "ieee", "tf32" or "bf16"."""
    if not HAS_FP32_PRECISION:
        return _precision_by_old_flags(backend, op)
    # The older flags raise after ordinary use of the newer setters. This getter never does.
    precision = torch._C._get_fp32_precision_getter("cuda" if backend == "cudnn" else backend, op)
    return "ieee" if precision == "none" else precision


def _precision_by_old_flags(backend: str, op: str) -> str:
    if backend == "cudnn":
        return "tf32" if torch.backends.cudnn.allow_tf32 else "ieee"
    if backend == "cuda":
        return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"
    if op == "matmul":
        return {"highest": "ieee", "high": "tf32", "medium": "bf16"}[torch.get_float32_matmul_precision()]
    return "ieee"


def precision_settings() -> dict[str, Any]:
    """The precision of float32 in the form that `reproduce.py` sets again on this release."""
    backends: Any = torch.backends
    if not HAS_FP32_PRECISION:
        return {"cudnn.allow_tf32": backends.cudnn.allow_tf32, "matmul precision": torch.get_float32_matmul_precision()}
    return {
        "cudnn.conv.fp32_precision": backends.cudnn.conv.fp32_precision,
        "cuda.matmul.fp32_precision": backends.cuda.matmul.fp32_precision,
        "mkldnn.matmul.fp32_precision": backends.mkldnn.matmul.fp32_precision,
    }


def accumulates_in_float16() -> bool:
    """Whether CUDA's matrix products may. Before 2.7 they cannot."""
    return bool(getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))


def hide_from_dynamo(function: Any, *, with_what_it_calls: bool = False) -> None:
    """Dynamo must not compile our function as though it were the user's. What a wrapper calls may be the user's."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # before 2.7
        frames.skip_code(function.__code__)
        return
    beneath = frames._FrameAction.SKIP if with_what_it_calls else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, beneath))


def forget_tensor_methods() -> None:
    """Have Dynamo list the built-in methods of a tensor anew. The list that it keeps lacks any that we wrap."""
    list_methods = getattr(sys.modules.get("torch._dynamo.trace_rules"), "get_tensor_method", None)
    if list_methods is not None:
        list_methods.cache_clear()


def dynamo_is_on() -> bool:
    """Whether it would compile a Python function that is called now."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def is_compiled_call(frame: FrameType) -> bool:
    """Whether a frame that switches Dynamo on or off belongs to a function made by `torch.compile`."""
    code = frame.f_code
    if code.co_name == "_fn":
        # Its name before 2.8, which the wrapper of `torch.compiler.disable` has too.
        return "saved_dynamic_layer_stack_depth" in code.co_varnames
    return code.co_name == "compile_wrapper"


def has_saved_dispatch_keys(frame: FrameType) -> bool:
    """Whether a compiled call puts back the dispatcher's state from before the switch. Then no mode may leave."""
    return "saved_include_set" in frame.f_code.co_varnames


def compiled_call_parts(frame: FrameType) -> tuple[Any, Any, Any]:
    """The function, arguments and keyword arguments of a compiled call."""
    names = frame.f_locals
    return names.get("fn"), names.get("args", ()), names.get("kwargs", {})


def with_compiled_result(frame: FrameType, callback: Callable[[Any], None]) -> None:
    """For the end of a compiled call. Older versions keep the result in no variable, so it is caught on return."""
    if "result" in frame.f_code.co_varnames or sys.getprofile() is not None:
        callback(frame.f_locals.get("result"))
        return

    def catch(returning: FrameType, event: str, result: Any) -> None:
        if returning is frame and event == "return":
            sys.setprofile(None)
            callback(result)

    sys.setprofile(catch)


def profiler_running() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)
