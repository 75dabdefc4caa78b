"""Import this before torch to give its CPU build a `cuda:0` in host memory. Needs g++ once, for about a minute.

Real: `is_cuda` branches, CUDA autocast, GradScaler, foreach optimizers, the choice of the cuDNN back end, and
autograd's device thread. Not real: kernels, asynchrony, streams, pinned memory, NCCL, and the CUDA generator,
for which the CPU's stands in. A fault is planted with `replace_kernel`, so a result shows how the product reacts
to it, and says nothing about what a GPU does.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path

import numpy as np


def _built():
    source = Path(__file__).with_suffix(".cpp")
    root = Path(importlib.util.find_spec("torch").origin).parent
    if any(root.glob("lib/libc10_cuda.*")):  # its own CUDA hooks would clash with ours, and abort the process
        raise ImportError("The stand-in device needs a CPU build of torch: see docs/contributing/testing.md.")
    key = hashlib.sha256(source.read_bytes() + f"{root}{importlib.metadata.version('torch')}".encode()).hexdigest()
    library = Path(tempfile.gettempdir(), f"stand-in-cuda-{key[:16]}.so")
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        flags = f"-std=c++20 -shared -fPIC -w -I{root}/include -L{root}/lib -Wl,-rpath,{root}/lib".split()
        flags.append(f"-I{sys.prefix}/include")  # where conda keeps torch's headers
        subprocess.run(["g++", source, *flags, "-ltorch_cpu", "-lc10", "-o", partial], check=True)
        partial.replace(library)
    return library


_native = ctypes.CDLL(str(_built()), ctypes.RTLD_GLOBAL)

import torch  # noqa: E402  (it must find the device already registered)

_native.install()
torch.cuda._lazy_init = lambda: None
torch.cuda._initialized = True
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 1
torch.cuda.current_device = lambda: 0
torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda _: 0
torch._C._cuda_getDevice = lambda: 0
torch._C._cuda_synchronize = lambda: None
torch.cuda.is_bf16_supported = lambda *_, **__: True
torch.cuda.default_generators = (torch.default_generator,)
torch.cuda.random._lazy_call = lambda *_, **__: None
torch.cuda.is_current_stream_capturing = torch.cuda.graphs.is_current_stream_capturing = lambda: False
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(name="Stand-in", major=8, minor=0)
torch.backends.cudnn.version = lambda: 91000
_kernels = torch.library.Library("aten", "IMPL")


def replace_kernel(name):
    """Make the decorated function the CUDA kernel of `aten.<name>`."""

    def register(kernel):
        with warnings.catch_warnings(action="ignore"):
            _kernels.impl(name, kernel, "CUDA", allow_override=True)

    return register


def raw(tensor):
    """A float32 tensor's memory, as a Triton or extension kernel reaches it: through the pointer, with no op."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())).reshape(
        tensor.shape
    )


def jitter(shape):
    """Factors within two ULP of 1 that no seed controls: what adding in another order does."""
    steps = np.frombuffer(os.urandom(int(np.prod(shape))), np.uint8).reshape(shape) % 3
    return 1 + steps.astype(np.float32) * 2**-23
