"""What the recorder asks of a GPU: launches, bytes moved, and waits for the device. It prints a Markdown table.

    python tests/benchmarks/device_cost.py [--largest MIB]
    python tests/stand_in/run.py tests/benchmarks/device_cost.py     # with no GPU

A launch is an op that is no view and no allocation. Bytes are those of its operands, over those that were digested.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bisect_repro.adapters.pytorch.device import formulas
from bisect_repro.adapters.pytorch.memory.digests import Digests
from bisect_repro.adapters.pytorch.memory.layouts import locate
from bisect_repro.options import Options
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.core.stacks import Stacks


@dataclass
class Cost:
    launches: int = 0
    moved: int = 0
    waits: int = 0


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.cost = Cost()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given, made = ([each for each in tree_leaves(part) if torch.is_tensor(each)] for part in (args, result))
        if not (op.is_view or "empty" in op.name() or op.name().startswith("aten::set_")) and any(
            each.is_cuda for each in given + made
        ):
            self.cost.launches += 1
            self.cost.moved += sum(each.nbytes for each in given + made)
            self.cost.waits += any(each.is_cuda for each in given) and not all(each.is_cuda for each in made)
        return result


def digesting(tensors, folder):
    digests = Digests(Recorder(Path(folder, "unused.h5"), Options(), Stacks(frameworks=set())))

    def digest_all():
        for tensor in tensors:
            located = locate(tensor)
            digests.of(tensor, *located, False) if located else digests.of_parts(tensor)
        digests.queue.settle()

    digest_all()  # the keys and the buffer are made once
    digests.queue.fetch()
    with Counting() as counting:
        digest_all()
    return counting.cost


def sketching(tensor):
    formulas.sketch_sums(tensor[:8])
    with Counting() as counting:
        formulas.sketch_sums(tensor)
    return counting.cost


class Pair(torch.Tensor):
    """Two tensors in a wrapper, as a sparse or quantised tensor has."""

    def __new__(cls, values, scales):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, device=values.device)

    def __init__(self, values, scales):
        self.values_, self.scales_ = values, scales

    def __tensor_flatten__(self):
        return ["values_", "scales_"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError(op)


def row(name, cost, size):
    print(f"| {name} | {cost.launches} | {cost.moved / size:.2f} | {cost.waits} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--largest", type=int, default=256)
    largest = parser.parse_args().largest
    print("| Work | Launches | Bytes moved for each byte | Waits |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for size in (1, largest):
            tensor = torch.ones(size * 2**18, device="cuda")
            row(f"A digest of {size} MiB", digesting([tensor], folder), tensor.nbytes)
        row(f"A sketch of {largest} MiB", sketching(tensor), tensor.nbytes)
        small = [torch.ones(4096, device="cuda") for _ in range(200)]
        row("A look at 200 small tensors", digesting(small, folder), 200 * small[0].nbytes)
        row("A digest of a wrapper tensor", digesting([Pair(*small[:2])], folder), 2 * small[0].nbytes)


if __name__ == "__main__":
    main()
