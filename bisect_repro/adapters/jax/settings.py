"""The facts about JAX and its devices that can change a result."""

import os
from typing import Any

import jax
import jaxlib.version

from bisect_repro.adapters.jax import private
from bisect_repro.recording.machine.environment import usable_cpus
from bisect_repro.trace.events import Setting, Settings

_OPTIONS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable", "jax_default_prng_impl")
_UNSET = {"jax_default_matmul_precision": "default"}


def describe_platform() -> dict[str, Setting]:
    facts: dict[str, Setting] = {"jax": jax.__version__, "jaxlib": jaxlib.version.__version__}
    if "XLA_FLAGS" in os.environ:
        facts["XLA_FLAGS"] = os.environ["XLA_FLAGS"]
    # XLA makes one thread for each CPU that the process may use.
    facts["usable CPUs"] = usable_cpus()
    if private.backend_started():
        facts |= {"JAX device": jax.local_devices()[0].device_kind, "JAX device count": jax.device_count()}
    return facts


def in_force() -> Settings:
    config: Any = jax.config
    return tuple([(name, getattr(config, name) or _UNSET.get(name, False)) for name in _OPTIONS])


def asks_for_determinism() -> bool:
    flags = os.environ.get("XLA_FLAGS", "").split()
    names = ("--xla_gpu_deterministic_ops", "--xla_gpu_exclude_nondeterministic_ops")
    return any(flag.removesuffix("=true") in names for flag in flags)
