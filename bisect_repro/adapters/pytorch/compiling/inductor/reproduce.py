"""Checks one kernel that torch.compile generated against the same ops in float64. Needs only PyTorch.

    python reproduce.py [--json]

inputs.bin, beside this file, is one line of JSON, then the raw bytes of what the kernel read and wrote.
"""

import argparse
import json
import operator  # noqa: F401
from functools import partial
from math import inf, nan  # noqa: F401
from pathlib import Path
from typing import Any

import torch


def work(*inputs: Any, wide: Any) -> Any:
    raise NotImplementedError  # the kernel's ops are written here


def as_it_is(dtype: torch.dtype) -> torch.dtype:
    return dtype


def as_float64(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def build(value: Any, data: bytes, wide: Any) -> Any:
    if not isinstance(value, dict):
        return value
    raw, dtype = bytearray(data[slice(*value["bytes"])]), getattr(torch, value["dtype"])
    flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
    return flat.to(value["device"], wide(dtype), copy=True).as_strided(value["shape"], value["strides"])


def errors(results: list[torch.Tensor], exact: list[torch.Tensor]) -> list[float]:
    """The relative error of each result."""
    sizes = []
    for result, right in zip(results, exact, strict=True):
        result, right = result.double().reshape(right.shape), right.double()
        wrong = torch.where((result == right) | (result.isnan() & right.isnan()), 0, result - right)
        size = float(wrong.norm() / right.nan_to_num(0, 0, 0).norm().clamp(min=1e-300))
        sizes.append(min(size, 1e300) if size == size else 1e300)
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    header, _, data = Path(__file__).with_name("inputs.bin").read_bytes().partition(b"\n")
    call = json.loads(header)

    def run(function: Any, wide: Any) -> Any:
        return function(*(build(value, data, wide) for value in call["inputs"]))

    exact = run(partial(work, wide=as_float64), as_float64)
    plain = partial(work, wide=as_it_is)
    found = {
        "the recorded kernel": errors([build(value, data, as_it_is) for value in call["outputs"]], exact),
        "eager": errors(run(plain, as_it_is), exact),
        "compiled here": errors(run(torch.compile(plain), as_it_is), exact),
    }
    if options.json:
        print(json.dumps({"errors": found, "dtypes": [value["dtype"] for value in call["outputs"]]}))
        return
    print(f"{call['kernel']}, saved with torch {call['torch']} and run with {torch.__version__}")
    for name, sizes in found.items():
        print(f"  {name}: relative error {max(sizes):.1e} against float64")


if __name__ == "__main__":
    main()
