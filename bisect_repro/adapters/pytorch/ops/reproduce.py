"""Runs one PyTorch op many times on the same saved inputs, then changes one thing at a time. Needs only PyTorch.

    python reproduce.py [--json] [--threads N]

inputs.bin, beside this file, is one line of JSON that describes the call, then the tensors' raw bytes.
"""

import argparse
import functools
import hashlib
import json
import time
from pathlib import Path
from typing import Any

import torch

REPEATS, SECONDS = 30, 2.0


def build(value: Any, data: bytes, change: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [build(item, data, change) for item in value]
    if not isinstance(value, dict):
        return value
    if "constant" in value:
        return getattr(torch, value["constant"])
    raw, dtype = bytearray(data[slice(*value["bytes"])]), getattr(torch, value["dtype"])
    flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
    flat = flat.to(
        value["device"], torch.float64 if change.get("float64") and dtype.is_floating_point else dtype, copy=True
    )
    tensor = flat.as_strided(value["shape"], value["strides"])
    return tensor.contiguous() if change.get("contiguous") else tensor


def run(call: dict[str, Any], data: bytes, change: dict[str, Any]) -> list[torch.Tensor]:
    settings = {name: change.get(name, value) for name, value in call["settings"].items()}
    torch.set_num_threads(settings.pop("threads"))
    torch.use_deterministic_algorithms(settings.pop("deterministic"))
    if "matmul precision" in settings:  # saved with a release before 2.9
        torch.set_float32_matmul_precision(settings.pop("matmul precision"))
    for flag, value in settings.items():
        *owner, name = flag.split(".")
        setattr(functools.reduce(getattr, owner, torch.backends), name, value)
    torch.manual_seed(0)
    op: Any = functools.reduce(getattr, call["op"].split("."), torch.ops.aten)
    args = build(call["args"], data, change)
    result = op(*args, **{name: build(value, data, change) for name, value in call["kwargs"].items()})
    result = args[0] if result is None else result
    return [item.cpu() for item in (result if isinstance(result, list | tuple) else [result]) if torch.is_tensor(item)]


def digest(tensors: list[torch.Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        raw = bytearray(tensor.nbytes)
        if raw:
            torch.frombuffer(raw, dtype=tensor.dtype).copy_(tensor.reshape(-1))
        hasher.update(raw)
    return hasher.hexdigest()[:12]


def trial(call: dict[str, Any], data: bytes, change: dict[str, Any], exact: list[torch.Tensor]) -> dict[str, Any]:
    digests: list[str] = []
    started = time.monotonic()
    try:
        while len(digests) < 3 or (len(digests) < REPEATS and time.monotonic() - started < SECONDS):
            outputs = run(call, data, change)
            digests.append(digest(outputs))
    except RuntimeError as error:
        return {"failed": str(error).splitlines()[0]}
    errors = [
        float((a - b).norm() / b.norm())
        for a, b in zip(outputs, exact, strict=False)
        if b.is_floating_point() and a.shape == b.shape
    ]
    error_size = max((size for size in errors if size < float("inf")), default=None)
    return {"runs": len(digests), "results": len(set(digests)), "digest": digests[0], "error": error_size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--threads", type=int, default=1, help="the other thread count to try")
    options = parser.parse_args()
    header, _, data = Path(__file__).with_name("inputs.bin").read_bytes().partition(b"\n")
    call = json.loads(header)
    backend = "cudnn.enabled" if b'"device": "cuda' in header else "mkldnn.enabled"
    changes: dict[str, dict[str, Any]] = {
        "as recorded": {},
        "other threads": {"threads": options.threads},
        "other back end": {backend: not call["settings"][backend]},
        "deterministic mode": {"deterministic": True},
        "contiguous inputs": {"contiguous": True},
    }
    try:
        exact = run(call, data, {"float64": True})
    except RuntimeError:
        exact = []
    trials = {name: trial(call, data, change, exact) for name, change in changes.items()}
    if options.json:
        print(json.dumps(trials))
        return
    print(f"aten.{call['op']}, saved with torch {call['torch']} and run with {torch.__version__}")
    for name, found in trials.items():
        against = f", relative error {found['error']:.1e} against float64" if found.get("error") is not None else ""
        outcome = (
            found.get("failed")
            or f"{found['results']} distinct in {found['runs']} runs, first {found['digest']}{against}"
        )
        print(f"  {name} {changes[name] or ''}: {outcome}")


if __name__ == "__main__":
    main()
