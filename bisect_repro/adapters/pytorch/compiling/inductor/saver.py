"""Saves what one kernel read and wrote, beside a script that computes the same with plain PyTorch ops."""

import json
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from bisect_repro.adapters.pytorch.compiling.inductor.chart import Chart, Node
from bisect_repro.adapters.pytorch.compiling.inductor.graphs import Graph
from bisect_repro.adapters.pytorch.observer import is_tensor
from bisect_repro.adapters.pytorch.ops.op_saver import Encoder, NotReplayableError
from bisect_repro.plan import OpToSave
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.trace.notes import SavedOp

_PLACEHOLDER = """def work(*inputs: Any, wide: Any) -> Any:
    raise NotImplementedError  # the kernel's ops are written here
"""


class KernelSaver:
    def __init__(self, wanted: OpToSave, recorder: Recorder) -> None:
        self._wanted = wanted
        self._recorder = recorder
        self._seen = 0
        self._chart: Chart | None = None
        self._values: dict[int, Any] = {}  # copies of what is known of the running graph, by node

    def begin(self, graph: Graph, inputs: Sequence[Any]) -> None:
        is_due = (self._recorder.training.rank, self._recorder.steps.number) == (self._wanted.rank, self._wanted.step)
        is_due &= self._seen <= self._wanted.occurrence
        self._chart = graph.chart if is_due and any(each.name == self._wanted.op for each in graph.launches) else None
        self._values = dict(enumerate(map(_copy, inputs))) if self._chart else {}

    def offer(self, kernel: str, written: list[tuple[str, torch.Tensor]]) -> None:
        """Called after each kernel, with the buffers that it wrote."""
        chart = self._chart
        if chart is None:
            return
        mutated = {name for buffer in chart.buffers.values() for name in buffer.mutates}
        whole = [
            (chart.buffers[name].node, tensor) for name, tensor in written if name in chart.buffers.keys() - mutated
        ]
        results = {node: _copy(tensor) for node, tensor in whole if node is not None}
        self._seen += kernel == self._wanted.op
        if self._seen <= self._wanted.occurrence:
            self._values |= results
            return
        try:
            self._save(chart, results)
        except NotReplayableError as error:
            self._recorder.note(SavedOp(problem=str(error)))
        else:
            self._recorder.note(SavedOp(python=sys.executable))
        self._chart, self._values = None, {}

    def _save(self, chart: Chart, results: dict[int, torch.Tensor]) -> None:
        if not results:
            raise NotReplayableError("what it writes is no whole value of the graph")
        needed = sorted(self._needed_for(chart, set(results)))
        given = [position for position in needed if position in self._values]
        computed = [chart.nodes[position] for position in needed if position not in self._values]
        encoder = Encoder()
        call = {
            "kernel": self._wanted.op,
            "torch": torch.__version__,
            "inputs": encoder.encode([self._values[position] for position in given]),
            "outputs": encoder.encode(list(results.values())),
        }
        work = _function([chart.nodes[each] for each in given], computed, [chart.nodes[each] for each in results])
        script = files(__package__).joinpath("reproduce.py").read_text(encoding="utf-8")
        folder = Path(self._wanted.folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "inputs.bin").write_bytes(json.dumps(call).encode() + b"\n" + encoder.data)
        (folder / "reproduce.py").write_text(script.replace(_PLACEHOLDER, work), encoding="utf-8")

    def _needed_for(self, chart: Chart, results: set[int]) -> set[int]:
        """The nodes from the results back to values that are known."""
        needed, waiting = set(results), list(results)
        while waiting:
            position = waiting.pop()
            node = chart.nodes[position]
            if position in self._values:
                continue
            if node.random:
                raise NotReplayableError("it draws random numbers")
            if not node.code:
                raise NotReplayableError(f"it uses {node.op or node.name}, which cannot be written as an op")
            waiting += [read for read in node.reads if read not in needed]
            needed.update(node.reads)
        return needed


def _copy(value: Any) -> Any:
    return value.detach().clone() if is_tensor(value) else value


def _function(given: list[Node], computed: list[Node], results: list[Node]) -> str:
    parameters = [*(node.name for node in given), "*", "wide"]
    lines = [f"def work({', '.join(parameters)}):"]
    lines += [f"    {node.name} = {node.code}" for node in computed]
    lines.append(f"    return [{', '.join(node.name for node in results)}]")
    return "\n".join(lines) + "\n"
