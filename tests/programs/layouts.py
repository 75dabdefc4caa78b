"""One small language model in many parallel layouts, each right or with one fault. Run it on four gloo ranks."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import bisect_repro

RANKS, PADDING = 4, 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(48, 16, bias=False)
        self.enter = self.leave = lambda hidden: hidden

    def forward(self, hidden):
        return hidden + self.leave(self.down(self.up(self.enter(self.norm(hidden))).tanh()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Embedding(30, 16), nn.Sequential(Block(), Block()), nn.Linear(16, 30)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


def start():
    torch.manual_seed(0)
    model, data = Net(), torch.randint(1, 30, (6, 8, 9))
    data[:, :2, 5:] = PADDING
    return model, data


def summed_loss(scores, labels):
    return functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), ignore_index=PADDING, reduction="sum")


def train(model, data, rows=slice(None), shares=1, rate=0.01, own_count=False, clip=None):
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, eps=1e-4, foreach=False)
    for batch in data:
        ids, labels = batch[rows, :-1], batch[rows, 1:]
        count = labels.count_nonzero() if own_count else batch[:, 1:].count_nonzero() / shares
        loss = summed_loss(model(ids), labels) / count  # the loss
        optimizer.zero_grad()
        loss.backward()
        if clip:
            clip(model)
        optimizer.step()


class Reduce(torch.autograd.Function):
    """Adds a tensor up over the ranks so many times, and its gradient so many."""

    @staticmethod
    def forward(context, tensor, forwards, backwards):
        context.backwards = backwards
        return reduced(tensor, forwards)

    @staticmethod
    def backward(context, gradient):
        return reduced(gradient, context.backwards), None, None


def reduced(tensor, times):
    tensor = tensor.clone()
    for _ in range(times):
        dist.all_reduce(tensor)
    return tensor


def cut_by_hand(model, entering=(0, 1), leaving=(1, 0)):
    """As Megatron does. The second block's reductions can be wrong."""
    for block, (before, after) in zip(model.blocks, [((0, 1), (1, 0)), (entering, leaving)], strict=True):
        for layer, name, axis in ((block.up, "weight", 0), (block.up, "bias", 0), (block.down, "weight", 1)):
            setattr(
                layer, name, nn.Parameter(getattr(layer, name).detach().chunk(RANKS, axis)[dist.get_rank()].clone())
            )
        block.enter = lambda hidden, times=before: Reduce.apply(hidden, *times)
        block.leave = lambda hidden, times=after: Reduce.apply(hidden, *times)
    return model


def tensor_parallel(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def sequence_parallel(model, mesh):
    ends = {"embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))}
    parallelize_module(
        model, mesh, ends | {"head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())}
    )
    for block in model.blocks:
        layers = {"up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel(output_layouts=Shard(1))}
        parallelize_module(block, mesh, layers | {"norm": SequenceParallel()})
    return model


def sharded(model, mesh):
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def pipeline(model, data):
    rank = dist.get_rank()
    part = nn.Sequential([model.embed, *model.blocks, model.head][rank])
    del model
    schedule = ScheduleGPipe(
        PipelineStage(part, rank, RANKS, torch.device("cpu")), RANKS, summed_loss, scale_grads=False
    )
    optimizer = torch.optim.Adam(part.parameters(), lr=0.01, eps=1e-4, foreach=False)
    for batch in data:
        optimizer.zero_grad()
        schedule.step(*[batch[:, :-1]][: rank == 0], target=batch[:, 1:] if rank == RANKS - 1 else None)
        for weight in part.parameters():
            weight.grad /= batch[:, 1:].count_nonzero()
        optimizer.step()


def accumulate(model, data, divisor=2, updates=True, rate=0.01):
    """Each rank takes its two rows one at a time."""
    model, first = DistributedDataParallel(model), 2 * dist.get_rank()
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, eps=1e-4, foreach=False)
    for batch in data:
        optimizer.zero_grad()
        for row in batch[first : first + 2].split(1):
            loss = summed_loss(model(row[:, :-1]), row[:, 1:]) * 2 * RANKS / batch[:, 1:].count_nonzero()
            (loss / divisor).backward()
        if updates:
            optimizer.step()


def clip_whole(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def clip_own_shards(model):
    norm = sum(weight.grad.to_local().square().sum() for weight in model.parameters()).sqrt()
    for weight in model.parameters():
        weight.grad.to_local().mul_(0.05 / norm)


def layouts(rank, line, square):
    block = {"rows": slice(2 * rank, 2 * rank + 2), "shares": RANKS}
    half = {"rows": slice(rank // 2, None, 2), "shares": 2}
    return {
        "ddp": lambda net, data: train(DistributedDataParallel(net), data, slice(rank, None, RANKS), RANKS),
        "fsdp": lambda net, data: train(sharded(net, line), data, **block),
        "hsdp": lambda net, data: train(sharded(net, square), data, **block),
        "tensor": lambda net, data: train(tensor_parallel(net, line), data),
        "sequence": lambda net, data: train(sequence_parallel(net, line), data),
        "mixed": lambda net, data: train(sharded(tensor_parallel(net, square["tp"]), square["dp"]), data, **half),
        "by_hand": lambda net, data: train(cut_by_hand(net), data),
        "pipeline": pipeline,
        "accumulated": accumulate,
        "undivided": lambda net, data: accumulate(net, data, divisor=1),
        "idle": lambda net, data: accumulate(net, data, updates=rank != 1),
        "faster": lambda net, data: accumulate(net, data, rate=0.011),
        "scaled": lambda net, data: train(DistributedDataParallel(net), data, block["rows"]),
        "unsynced": lambda net, data: train(net, data, **block),
        "own_tokens": lambda net, data: train(DistributedDataParallel(net), data, **block, own_count=True),
        "own_norm": lambda net, data: train(sharded(net, line), data, **block, clip=clip_own_shards),
        "drifting": lambda net, data: train(DistributedDataParallel(net), data, **block, rate=0.01 * (1 + (rank == 2))),
        "no_forward": lambda net, data: train(cut_by_hand(net, leaving=(0, 0)), data),
        "two_forward": lambda net, data: train(cut_by_hand(net, leaving=(2, 0)), data),
        "no_backward": lambda net, data: train(cut_by_hand(net, entering=(0, 0)), data),
        "two_backward": lambda net, data: train(cut_by_hand(net, leaving=(1, 1)), data),
    }


def main():
    dist.init_process_group("gloo")
    meshes = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for name, work in layouts(dist.get_rank(), *meshes).items():
        for budget in sys.argv[1:]:
            with bisect_repro.capture(
                f"{name}-{budget}.h5", budget=int(budget), level="layers" if budget == "1" else "ops"
            ):
                work(*start())
    if dist.get_rank() == 0:
        print("done")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
