"""Which adapter serves which framework. An adapter is imported only after the script has imported its framework."""

from importlib import import_module
from types import ModuleType

ADAPTERS = {
    "jax": "jax",
    "keras": "keras",
    "onnxruntime": "onnx",
    "sklearn": "sklearn",
    "tensorflow": "tensorflow",
    "torch": "pytorch",
}


def adapter_module(framework: str, part: str) -> ModuleType:
    return import_module(f"bisect_repro.adapters.{ADAPTERS[framework]}.{part}")
