"""Runs several distributed jobs on real gloo ranks, each recorded on every rank. One start-up serves them all.

ranks.py FOLDER [JOB...]    writes FOLDER/JOB/SIDE.h5 and the other ranks beside it
"""

import contextlib
import hashlib
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # the optimizers import it, and forked ranks need not each do so
from torch import distributed, multiprocessing, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import bisect_repro

RANKS = 3
DDP = nn.parallel.DistributedDataParallel


def layers():
    return nn.Sequential(nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 3))


def train(model, change=None, call=None):
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for step in range(4):
        inputs = torch.randn(12, 48)
        optimizer.zero_grad()
        (call or model)(change(step, inputs) if change else inputs).square().mean().backward()
        optimizer.step()
    return [getattr(parameter, "to_local", parameter.detach)().detach() for parameter in model.parameters()]


def extra_draw(faulty):
    def change(step, inputs):
        if faulty and (step, distributed.get_rank()) == (2, 1):
            torch.rand(1)
        return inputs + torch.rand(48)

    return change


def ddp(faulty):
    return train(DDP(layers()), extra_draw(faulty))


def ddp_at_layers(faulty):
    return ddp(faulty)


def compressed(faulty):
    model = DDP(layers())
    model.register_comm_hook(None, fp16_compress_hook)  # finishes in gloo's own thread
    return train(model, extra_draw(faulty))


def fsdp(faulty):
    model, mesh = layers(), init_device_mesh("cpu", (RANKS,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return train(model, extra_draw(faulty))


def tensor_parallel(faulty):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    torch.manual_seed(0)
    return train(parallelize_module(layers(), init_device_mesh("cpu", (RANKS,)), plan), extra_draw(faulty))


def buckets(faulty):
    return train(DDP(layers(), bucket_cap_mb=0.005 if faulty else 25))


def slow_reduction(faulty):
    """A view is taken while the sum is on its way, which for the faulty side is much longer."""

    def change(step, inputs):
        if distributed.get_rank() == 2:
            time.sleep(0.1 * faulty)
        work = distributed.all_reduce(inputs, async_op=True)
        rows = inputs[:6]
        work.wait()
        return rows

    return train(layers(), change)


def arrival_order(faulty):
    def change(step, inputs):
        for turn in (2, 1) if faulty and step == 1 else (1, 2):
            if distributed.get_rank() == 0:
                received = torch.empty(12, 48)
                distributed.recv(received)
                inputs = inputs + received
            elif distributed.get_rank() == turn:
                distributed.send(inputs, 0)
            distributed.barrier()
        return inputs

    return train(layers(), change)


def server(faulty):
    """Rank 2 sends values that its own model never sees."""

    def change(step, inputs):
        shared = torch.rand(48)
        if distributed.get_rank() != 2:
            distributed.broadcast(shared, 2)
            return inputs + shared
        distributed.broadcast(shared * (2.0 if faulty and step == 1 else 1.0), 2)
        return inputs

    return train(layers(), change)


def bypass(faulty):
    model = DDP(layers())
    return train(model, call=model.module if faulty else None)


def rank_main(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=RANKS)
    jobs = ddp, ddp_at_layers, compressed, fsdp, tensor_parallel, buckets, slow_reduction, arrival_order, server, bypass
    for job in (job for job in jobs if job.__name__ in sys.argv[2:] or not sys.argv[2:]):
        (folder / job.__name__).mkdir(exist_ok=True)
        for side in ("plain", "a", "b", "faulty"):
            path = folder / job.__name__ / f"{side}{f'.rank{rank}' * bool(rank)}.h5"
            level = "layers" if job is ddp_at_layers else "ops"
            with contextlib.nullcontext() if side == "plain" else bisect_repro.capture(path, level=level):
                torch.manual_seed(rank)
                weights = job(side == "faulty")
            digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights)).hexdigest()
            path.with_suffix(".txt").write_text(digest)
    distributed.destroy_process_group()


if __name__ == "__main__":
    multiprocessing.start_processes(rank_main, (Path(sys.argv[1]).absolute(),), RANKS, start_method="fork")
