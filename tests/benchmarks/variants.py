"""The ways in which `overhead.py` runs a step. Each is given a model's training and yields the function to time."""

import contextlib
import sys
from functools import partial
from typing import Any, NamedTuple

import torch
from models import MODELS
from torch.utils._debug_mode import DebugMode
from xxhash import xxh3_64_intdigest

import bisect_repro
from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.memory.tensors import ADDRESS_SPACE, to_array
from bisect_repro.adapters.pytorch.ops.dispatch import QuietMode
from bisect_repro.trace.sketch import sketch


class Training(NamedTuple):
    model: Any
    optimizer: Any
    step: Any


def training_of(name, device):
    torch.manual_seed(0)
    model, loss = MODELS[name](device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return Training(model, optimizer, step)


@contextlib.contextmanager
def recorded(training, path, **options):
    with bisect_repro.capture(path, model=training.model, budget=0, force=True, **options):
        yield training.step


@contextlib.contextmanager
def in_debug_mode(training, path):
    def step():
        with DebugMode(), DebugMode.log_tensor_hashes(hash_fn="hash_tensor"):
            training.step()

    yield step


def digest(tensor):
    start = tensor.data_ptr()
    return xxh3_64_intdigest(ADDRESS_SPACE[start : start + tensor.nbytes])


def read_carried_state(optimizer):
    """Digest what may have changed between steps with no op, and sketch the gradients."""
    for weights, state in optimizer.state.items():
        for tensor in (weights, state["exp_avg"], state["exp_avg_sq"]):
            digest(tensor)
        sketch(to_array(weights.grad))


@contextlib.contextmanager
def state_alone(training, path):
    """The least that `steps` must read: the state that is carried over, the gradients and the new weights."""

    def step():
        training.step()
        read_carried_state(training.optimizer)
        for weights in training.optimizer.state:
            digest(weights.grad)
            digest(weights)

    yield step


class IdleMode(QuietMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return private.bare_call(op)(*args, **(kwargs or {}))


class ResultsMode(QuietMode):
    """Keeps each op's caller and the shapes and digests of its results. It reads no input, setting or layer."""

    latest = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = private.bare_call(op)(*args, **(kwargs or {}))
        caller = sys._getframe(1)
        self.latest = [op, caller.f_code, caller.f_lasti]
        for each in result if type(result) is tuple else [result]:
            if isinstance(each, torch.Tensor):
                is_new = not op.is_view and each.is_contiguous()
                self.latest += each.shape, is_new and digest(each)
        return result


@contextlib.contextmanager
def in_mode(mode, step):
    private.push_mode(mode)
    yield step
    private.pop_mode(mode)


@contextlib.contextmanager
def results_alone(training, path):
    """The least that `ops` must read: the state that is carried over, and each op's results. It uses no recorder."""

    def step():
        with in_mode(ResultsMode(), training.step):
            training.step()
        read_carried_state(training.optimizer)

    yield step


VARIANTS = {
    "DebugMode": in_debug_mode,
    "ops": recorded,
    "layers": partial(recorded, level="layers"),
    "steps": partial(recorded, level="steps"),
    "outside window": partial(recorded, steps="1000000:"),
    "idle mode": lambda training, path: in_mode(IdleMode(), training.step),
    "results alone": results_alone,
    "state alone": state_alone,
}
THIN_OUT = {"ops", "layers"}  # these keep less in a long run
NEED_EAGER_OPS = {"DebugMode", "idle mode", "results alone"}
NEED_A_CPU = {"results alone", "state alone"}
