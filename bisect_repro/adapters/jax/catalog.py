"""The names of JAX's ops, and what is known about each."""

import enum
import re
from functools import lru_cache
from typing import Any

import numpy as np

from bisect_repro.adapters.jax import private
from bisect_repro.recording.objects.inert import elements, is_a, plain_text
from bisect_repro.trace.events import Setting, Settings, Tag

SEEDING = "jax.random.key"
CONTROL_FLOW = ("scan", "while", "cond")

_PACKAGES = {"numpy": "jnp", "random": "jax.random", "prng": "jax.random", "nn": "jax.nn", "scipy": "jax.scipy"}
_RENAMED = {
    "lax.random_seed": SEEDING,
    "jax.random.seed": SEEDING,
    "lax.random_split": "jax.random.split",
    "lax.random_fold_in": "jax.random.fold_in",
    "lax.random_bits": "jax.random.bits",
}
_PICKS = {"slice", "dynamic_slice", "squeeze", "reshape", "transpose", "broadcast_in_dim", "unstack", "split"}
_MOVES = {"gather", "take", "concatenate", "stack", "pad", "rev", "flip", "roll", "dynamic_update_slice", "iota"}
_TAGS = {
    Tag.VIEW: _PICKS,
    Tag.COPY: {"convert_element_type", "copy", "device_put", "stage"},
    Tag.EXACT: _PICKS | _MOVES | {"select_n", "where", "copy", "device_put", "stage"},
    Tag.MATMUL: {"dot_general", "dot", "matmul", "einsum", "tensordot"},
    Tag.CONVOLUTION: {"conv_general_dilated"},
    Tag.REDUCTION: {"reduce_sum", "sum", "mean", "var", "std", "cumsum", "reduce_prod", "reduce_window_sum"},
    Tag.COLLECTIVE: {"psum", "psum_invariant", "all_gather", "reduce_scatter", "all_to_all"},
}
# A result of these is still the same state, changed: `p - lr * g` is the parameter `p`.
ADJUSTING = {"add", "sub", "subtract", "mul", "multiply", "div", "true_divide", "select_n", "where", "clip", "clamp"}
ADJUSTING |= {"convert_element_type", "copy", "reshape", "squeeze", "broadcast_in_dim", "sharding_constraint", "pvary"}
ADJUSTING |= {"stop_gradient", "psum", "psum_invariant"}
_ATOMIC_ON_GPUS = {"scatter-add", "scatter_add", "scatter-mul", "scatter", "select_and_scatter_add"}
_PLAIN = (bool, int, float, str, type(None), enum.Enum, np.dtype, np.generic)
# They say how a result is stored or which of a primitive's rules apply, not what is computed.
_NO_ARGUMENTS = {"name", "inline", "keep_unused", "donated_invars", "symbolic_zeros", "num_consts", "weak_type"}


def is_part_of_jax(source: str) -> bool:
    """What `pmap` compiles is defined in JAX too, but it is the user's function."""
    return private.FOLDER in source and private.PMAP_FILE not in source


@lru_cache(maxsize=4096)
def function_name(name: str, source: str) -> str:
    """The name by which a user knows one of JAX's own jitted functions."""
    package = re.split(r"[/\\.]", source.partition(private.FOLDER)[2].removeprefix("_src")[1:])[0]
    bare = re.sub(r"^_*(threefry_|reduce_(?=\w))?", "", name)
    full = f"{_PACKAGES.get(package, 'lax')}.{bare}"
    return _RENAMED.get(full, full)


def primitive_name(name: str) -> str:
    return _RENAMED.get(f"lax.{name}", f"lax.{name}")


def short(op: str) -> str:
    return op.rpartition(".")[2]


@lru_cache(maxsize=4096)
def tags_of(op: str) -> frozenset[str]:
    if op.startswith("jax.random."):
        return frozenset({Tag.RANDOM})
    return frozenset(tag for tag, names in _TAGS.items() if short(op) in names)


def races_on_gpus(op: str) -> bool:
    return short(op) in _ATOMIC_ON_GPUS


def arguments_of(named: Any) -> Settings:
    """Only values whose text is the same in every process, which an object's address is not."""
    texts = ((name, text_of(value)) for name, value in named if name not in _NO_ARGUMENTS)
    return tuple((name, text) for name, text in texts if text is not None)


def text_of(value: Any) -> Setting:
    if is_a(value, _PLAIN):
        return None if value is None else plain_text(value)[:200]
    if is_a(value, (tuple, list)):
        items = [text_of(item) for item in elements(value)[:32]]
        return f"({', '.join(map(str, items))})" if not items or any(items) else None
    return None
