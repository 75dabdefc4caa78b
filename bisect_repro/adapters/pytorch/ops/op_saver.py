"""Saves one op's inputs beside a script that replays it. The format is JSON and raw bytes, with no pickle."""

import json
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.memory.layouts import locate
from bisect_repro.adapters.pytorch.memory.tensors import to_array
from bisect_repro.plan import OpToSave
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.trace.arrays import as_bytes
from bisect_repro.trace.notes import SavedOp

_FLAGS = ("mkldnn.enabled", "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic")


class NotReplayableError(Exception):
    pass


class Encoder:
    """Describes values in JSON, and collects the bytes of the tensors among them."""

    def __init__(self) -> None:
        self.data = bytearray()

    def encode(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.encode(item) for item in value]
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"constant": str(value).removeprefix("torch.")}
        if value is None or isinstance(value, int | float | str | torch.device):
            return str(value) if isinstance(value, torch.device) else value
        raise NotReplayableError(f"it takes a {type(value).__name__}")

    def _encode_tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        located = locate(tensor)
        if located is None:
            raise NotReplayableError("it takes a sparse, nested or subclassed tensor")
        layout = located[1][1]
        # The whole span is saved, gaps included, because strides can decide the kernel.
        values = to_array(tensor.as_strided((layout.span // layout.itemsize,), (1,)))
        if values is None:
            raise NotReplayableError("one of its tensors cannot be read")
        start = len(self.data)
        self.data += as_bytes(values).data
        described = {"dtype": layout.dtype, "shape": layout.shape, "strides": layout.strides, "device": layout.device}
        return described | {"bytes": [start, len(self.data)]}


class OpSaver:
    def __init__(self, wanted: OpToSave, recorder: Recorder) -> None:
        self._wanted = wanted
        self._recorder = recorder
        self._seen = 0

    def offer(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (self._recorder.training.rank, self._recorder.steps.number, name) != (
            self._wanted.rank,
            self._wanted.step,
            self._wanted.op,
        ):
            return
        self._seen += 1
        if self._seen != self._wanted.occurrence + 1:
            return
        folder = Path(self._wanted.folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._save(folder, op, args, kwargs)
        except NotReplayableError as error:
            self._recorder.note(SavedOp(problem=str(error)))
        else:
            self._recorder.note(SavedOp(python=sys.executable))

    def _save(self, folder: Path, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if op.namespace != "aten":
            raise NotReplayableError("it is not one of PyTorch's own ops")
        encoder = Encoder()
        call = {
            "op": op.__name__,
            "torch": torch.__version__,
            "args": encoder.encode(args),
            "kwargs": {name: encoder.encode(value) for name, value in kwargs.items()},
            "settings": {
                "threads": torch.get_num_threads(),
                "deterministic": torch.are_deterministic_algorithms_enabled(),
            }
            | {flag: _read_flag(flag) for flag in _FLAGS}
            | private.precision_settings(),
        }
        (folder / "inputs.bin").write_bytes(json.dumps(call).encode() + b"\n" + encoder.data)
        (folder / "reproduce.py").write_bytes(files(__package__).joinpath("reproduce.py").read_bytes())


def _read_flag(flag: str) -> Any:
    value: Any = torch.backends
    for part in flag.split("."):
        value = getattr(value, part)
    return value
