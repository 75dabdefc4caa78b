"""Facts about the process and machine that can change a result."""

import os
import platform
from pathlib import Path

import numpy as np

from bisect_repro.trace.events import Setting
from bisect_repro.trace.facts import Fact

# Variables can hold secrets, so only these are ever stored.
ALLOWED_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "DNNL_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "LOCAL_RANK",
    "MKL_CBWR",
    "MKL_DYNAMIC",
    "MKL_ENABLE_INSTRUCTIONS",
    "MKL_NUM_THREADS",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_DYNAMIC",
    "OMP_NUM_THREADS",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "OPENBLAS_NUM_THREADS",
    "PYTHONHASHSEED",
    "RANK",
    "TF_ENABLE_ONEDNN_OPTS",
    "TF_NUM_INTEROP_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_XLA_FLAGS",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_CUDNN_V8_API_DISABLED",
    "WORLD_SIZE",
)


def describe_environment() -> dict[str, Setting]:
    return {
        "python": platform.python_version(),
        **describe_machine(),
        "numpy": np.__version__,
        # Setting PYTHONHASHSEED inside a script does nothing, so look at its effect.
        Fact.STRING_HASH: f"{hash('bisect-repro') % 2**32:08x}",
        **{name: os.environ[name] for name in ALLOWED_VARIABLES if name in os.environ},
    }


def describe_machine() -> dict[str, Setting]:
    return {"system": f"{platform.system()} {platform.release()}", "cpu": _cpu_name(), "cpu count": os.cpu_count()}


def rank_from_environment() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, as launchers such as torchrun set them."""
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() else None


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_name() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    except OSError:
        name = ""
    return f"{name} ({platform.machine()})" if name else platform.machine()
