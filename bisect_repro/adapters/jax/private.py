"""Everything that this adapter takes from JAX's internals. tests/frameworks/test_jax*.py check each assumption."""

import ctypes
import inspect
import math
import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from types import CodeType, FrameType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import api, config, core, literals, pjit, source_info_util, stages, tree_util, xla_bridge
from jax._src.array import ArrayImpl
from jax._src.lib import _jax, jax_jit  # type: ignore[attr-defined]

try:
    from jax._src.random import prng
except ImportError:  # where it was before it moved
    from jax._src import prng  # type: ignore[attr-defined, no-redef]

FOLDER = os.path.dirname(jax.__file__) + os.sep
PMAP_FILE = os.path.join(FOLDER, "_src", "pmap.py")

Array: Any = ArrayImpl
KeyArray: Any = prng.PRNGKeyArray
Literal: Any = core.Literal
# Every piece of work that JAX executes, a single eager op included, is a call of one of these.
Jitted: Any = _jax.PjitFunction

# Each is an owner and the name of a function in it.
TRANSFORMED_JIT = pjit.jit_p, "impl"  # runs a jitted function that grad or vmap has rewritten
SEEDING = prng, "random_seed"
PULLBACK = api, "_vjp" if hasattr(api, "_vjp") else "vjp"  # whichever `jax.grad` calls
LOWERING = stages.Traced, "lower"
COMPILING = stages.Lowered, "compile"
COMPILED_CALL = stages.Compiled, "__call__"

GRADIENT_FUNCTION = "value_and_grad_f"  # the caller of PULLBACK in `jax.grad`
RECOMPUTATION_SCOPE = "rematted_computation"

_OLDEST = (0, 8)
# Older releases flatten a call's arguments for tracing as they do everywhere else.
_REGISTRY = getattr(tree_util, "tracing_registry", tree_util.default_registry)
_TRACERS = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic")  # the functions that call a body in order to trace it
_HAS_VECTORCALL = 1 << 11
_FLAGS_POSITION = 21  # of tp_flags in a type object, counted in pointers


def check() -> None:
    """Raises unless everything is there that is patched, or used where an error would reach the user's script."""
    if jax.__version_info__ < _OLDEST:
        raise RuntimeError(f"it is older than {'.'.join(map(str, _OLDEST))}")
    for owner, name in (TRANSFORMED_JIT, SEEDING, PULLBACK, LOWERING, COMPILING, COMPILED_CALL):
        getattr(owner, name)
    for use in (executes, outside_transformations, current_name_stack, backend_started):
        use()
    _flags_of(Jitted)


def _flags_of(kind: type) -> ctypes.c_ulong:
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_POSITION * ctypes.sizeof(ctypes.c_void_p))
    if flags.value != kind.__flags__:
        raise RuntimeError("this Python lays out its types in an unknown way")
    return flags


def set_vectorcall(kind: type, enabled: bool) -> None:
    """With this flag on, Python 3.11 bypasses a replaced `__call__`. Later versions clear it by themselves."""
    flags = _flags_of(kind)
    flags.value = flags.value | _HAS_VECTORCALL if enabled else flags.value & ~_HAS_VECTORCALL


def is_native(method: Any) -> bool:
    return isinstance(method, WrapperDescriptorType)


def is_tracer(value: Any) -> bool:
    return issubclass(type(value), core.Tracer)  # `isinstance` would ask a proxy for its class


def executes() -> bool:
    """Whether a jitted function called now runs compiled, as opposed to being traced or run as plain Python."""
    return bool(core.trace_ctx.trace is core.eval_trace and not config.disable_jit.value)


def outside_transformations() -> bool:
    return bool(core.trace_state_clean())


@contextmanager
def apart_from_the_script() -> Iterator[None]:
    """For work of our own, which must not join the script's trace or mesh, nor trip its checks."""
    with (
        core.eval_context(),
        jax.set_mesh(None),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
        jax.transfer_guard("allow"),
    ):
        yield


@contextmanager
def compiling_quietly() -> Iterator[None]:
    """Keeps a program of ours out of the script's logs, and out of its compilation cache on disk."""
    with (
        jax.log_compiles(False),
        jax.no_tracing(False),
        config.explain_cache_misses(False),
        config.persistent_cache_min_compile_time_secs(math.inf),
    ):
        yield


def array_of_literal(value: Any) -> Any:
    """The NumPy array of a constant. In older releases the constant only wraps it. Other values pass through."""
    if type(value) is literals.TypedNdArray and not isinstance(value, np.ndarray):
        return value.val
    return value


def modules_in(nnx: ModuleType, root: Any) -> Iterator[tuple[Any, Any]]:
    """The path and the module of each NNX module in a model. Older releases of Flax have only a method for it."""
    iterate = getattr(nnx, "iter_modules", None) or nnx.Module.iter_modules
    yield from iterate(root)


def key_data(key: Any) -> Any:
    return key._base_array


def source_of(function: Any) -> str | None:
    """Where a jitted function is defined, as `name at file:line`. None if it wraps a finished executable."""
    info = getattr(function, "_jit_info", None)
    return None if info is None else str(info.fun_sourceinfo)


def source_of_jaxpr(jaxpr: Any) -> str:
    return str(opened(jaxpr)[0].debug_info.func_src_info or "")


def is_one_primitive(function: Any) -> bool:
    return hasattr(function._fun, "_apply_primitive")


def signature(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    """What decides which program a call runs, and the call's leaves in that program's order."""
    info = function._jit_info
    structure, leaves = jax_jit.parse_arguments(
        args,
        tuple(kwargs.values()),
        tuple(kwargs),
        info.static_argnums,
        info.static_argnames,
        _REGISTRY,
    )
    types = tuple([leaf.aval if type(leaf) is ArrayImpl else core.shaped_abstractify(leaf) for leaf in leaves])
    return (structure, types, config.trace_context()), leaves


class Traced(NamedTuple):
    jaxpr: Any
    hoisted: Sequence[Any] = ()  # closed-over values that come before the arguments
    argument_paths: Sequence[str] = ()  # where the jaxpr's own say nothing


def trace(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    """The real call shares this trace, so the user's Python still runs once."""
    return traced_of(function.trace(*args, **kwargs))


def traced_of(stage: Any) -> Traced:
    if hasattr(stage, "_consts"):
        return Traced(stage.jaxpr, stage._consts)
    return Traced(stage.jaxpr, stage._args_flat[: stage._num_consts])  # older releases keep them with the arguments


def static_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    info = function._jit_info
    names = list(info.fun_signature.parameters) if info.fun_signature else []
    for position in sorted(number % len(args) for number in info.static_argnums if -len(args) <= number < len(args)):
        yield names[position] if position < len(names) else str(position), args[position]
    yield from ((name, kwargs[name]) for name in sorted(info.static_argnames) if name in kwargs)


def pmapped_call(frame: FrameType | None) -> tuple[str, list[str], list[tuple[str, Any]]] | None:
    """`pmap` hands a bare list of arrays to `jit`. Its frame has the function's name, paths and static arguments."""
    if frame is None or frame.f_code.co_filename != PMAP_FILE:
        return None
    args, kwargs = frame.f_locals["args"], frame.f_locals["kwargs"]
    made_with = inspect.getclosurevars(frame.f_locals["infer_params"]).nonlocals
    info, fixed = made_with["wrapped_fun"].debug_info, made_with["static_broadcasted_tuple"]
    values = [value for position, value in enumerate(args) if position not in fixed]
    names = [*(info.arg_names or ()), *(f"args[{position}]" for position in range(len(values)))]
    named = [*zip(names, values, strict=False), *sorted(kwargs.items())]
    paths = [name + jax.tree_util.keystr(path) for name, tree in named for path, _ in jax.tree.leaves_with_path(tree)]
    return info.func_name, paths, [(f"number {position}", args[position]) for position in fixed]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, and the values that it closes over."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def paths_of(jaxpr: Any, arguments: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The pytree path of each argument and each result, or "" where a transformation has lost it."""
    inner = opened(jaxpr)[0]
    info = inner.debug_info.resolve_result_paths()
    names, results = list(arguments or info.arg_names or ()), list(info.result_paths or ())
    return (
        [""] * (len(inner.invars) - len(names)) + names
        if len(names) <= len(inner.invars)
        else [""] * len(inner.invars),
        results if len(results) == len(inner.outvars) else [""] * len(inner.outvars),
    )


def current_name_stack() -> Any:
    return source_info_util.current_name_stack()


def split_name_stack(stack: Any) -> tuple[list[str], list[str]]:
    """The named scopes, and the transformations such as jvp and transpose."""
    scopes = [entry.name for entry in stack.stack if type(entry) is source_info_util.Scope]
    return scopes, [entry.name for entry in stack.stack if type(entry) is not source_info_util.Scope]


def frames_of(equation: Any) -> list[tuple[CodeType, int]]:
    """The code and the instruction of each frame at the time of tracing, innermost first, up to the traced body."""
    traceback = equation.source_info.traceback
    if not traceback:
        return []
    # Newer releases end the traceback there themselves.
    frames = zip(*traceback.raw_frames(), strict=True)
    return list(takewhile(lambda frame: frame[0].co_name not in _TRACERS, frames))


def line_of(code: CodeType, instruction: int) -> int:
    return int(_jax.Traceback.code_addr2line(code, instruction))


def evaluate(equation: Any, *operands: Any) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        functions, parameters = (), primitive.get_bind_params(equation.params)
        if isinstance(parameters, tuple):  # older releases pass a primitive's inner functions by position
            functions, parameters = parameters
        result = primitive.bind(*functions, *operands, **parameters)
    return list(result) if primitive.multiple_results else [result]


def evaluate_jaxpr(jaxpr: Any, *operands: Any) -> list[Any]:
    return core.eval_jaxpr(*opened(jaxpr), *operands)


def equations_within(equation: Any) -> Iterator[Any]:
    for jaxpr in core.jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from equations_within(inner)


def has_effects(equation: Any) -> bool:
    """A "pure" callback declares no effect, but runs the user's Python. A collective declares one, and is pure."""
    if any(not isinstance(effect, core.NamedAxisEffect) for effect in equation.effects):
        return True
    return any(each.primitive.name.endswith("callback") for each in (equation, *equations_within(equation)))


def backend_started() -> bool:
    return bool(xla_bridge.backends_are_initialized())
