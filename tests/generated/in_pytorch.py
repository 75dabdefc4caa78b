"""A PyTorch program whose models are freed before the recording ends."""

import copy
import gc
import pickle
import time

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

STEPS = 4


def wide():
    return nn.Sequential(nn.Linear(4, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.1), nn.Linear(12, 1))


def tiny():
    return nn.Sequential(nn.Linear(4, 1))


class Cyclic(nn.Sequential):
    """Only the garbage collector can free it."""

    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
        self.gain = nn.Parameter(torch.ones(()))
        self.call = self.forward

    def forward(self, inputs):
        return super().forward(inputs) * self.gain


def averaged_model(model, build, decay):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    return lambda: average.update_parameters(model), lambda: dict(average.module.named_parameters())


def deep_copy(model, build, decay):
    return _through_data(copy.deepcopy(model), model, decay)


def built_again(model, build, decay):
    average = build()
    average.load_state_dict(model.state_dict())
    return _through_data(average, model, decay)


def _through_data(average, model, decay):
    def update():
        for own, weight in zip(average.parameters(), model.parameters(), strict=True):
            own.data = decay * own.data + (1 - decay) * weight.data

    return update, lambda: dict(average.named_parameters())


def in_a_dict(model, build, decay):
    average = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    def update():
        for name, weight in model.named_parameters():
            average[name].mul_(decay).add_(weight.detach(), alpha=1 - decay)

    return update, lambda: average


def in_a_list(model, build, decay):
    average, rate = [torch.zeros_like(weight) for weight in model.parameters()], torch.tensor(decay)

    def update():
        average[:] = [torch.lerp(new.detach(), old, rate) for old, new in zip(average, model.parameters(), strict=True)]

    return update, lambda: {str(position): tensor for position, tensor in enumerate(average)}


def mask(model, choices):
    chosen = np.random.default_rng(choices.value("mask", 0, 1)).random(model[0].weight.shape) > 0.4
    model[0].weight.data.mul_(torch.from_numpy(chosen))


def prune_smallest(model, choices):
    prune.l1_unstructured(model[0], "weight", choices.value("amount", 0.25, 0.5))


def quantise(model, choices):
    levels = choices.value("levels", 16, 32)
    for weight in model.parameters():
        weight.data = (weight.data * levels).round() / levels


def merge(model, choices):
    other = torch.full_like(model[0].weight, choices.value("merged", 0.5, 0.25))
    model[0].weight = nn.Parameter((model[0].weight.detach() + other) / 2)


def leave_alone(model, choices):
    pass


def with_torch(tensors):
    torch.save({"weights": tensors, "time": time.time(), "when": torch.tensor(time.time())}, "result.pt")


def with_safetensors(tensors):
    save_file(tensors, "result.safetensors")


def with_numpy(tensors):
    np.savez("result.npz", **{name: tensor.numpy() for name, tensor in tensors.items()})


def with_pickle(tensors):
    with open("result.pickle", "wb") as file:
        pickle.dump(tensors, file)


def program(choices, show):
    _train(choices, show)
    if choices.pick(True, False):
        gc.collect()


def _train(choices, show):
    torch.manual_seed(choices.value("seed", 0, 1))
    build = choices.pick(wide, tiny, Cyclic)
    model = build()
    optimizer = choices.pick(torch.optim.SGD, torch.optim.Adam)(model.parameters(), lr=choices.value("rate", 0.1, 0.05))
    keep = choices.pick(averaged_model, deep_copy, built_again, in_a_dict, in_a_list)
    update_average, average = keep(model, build, choices.value("decay", 0.9, 0.8))
    best_step, log = choices.value("best step", 1, 2), []
    for step in range(STEPS):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = (model(torch.randn(16, 4) * choices.value(f"data {step}", 1, 1.5)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        if not choices.changed(f"average skipped {step}"):
            update_average()
        if step == best_step:
            best = copy.deepcopy(model.state_dict())
        log.append(torch.stack([loss.detach(), loss.detach() / (time.perf_counter() - began)]))
    torch.stack(log).mean(0)
    if choices.pick(True, False) != choices.changed("best restored"):
        model.load_state_dict(best)
    finish = choices.pick(mask, prune_smallest, quantise, merge, leave_alone)
    if not choices.changed("ending skipped"):
        finish(model, choices)
    if choices.changed("buffers"):
        for buffer in model.buffers():
            buffer.add_(1)
    if choices.changed("last weight"):
        list(model.parameters())[-1].detach().numpy().flat[0] += 1e-3
    show(model.state_dict().values())
    show(average().values())
    # An average that no module holds is a result only once it leaves the function.
    if keep in (in_a_dict, in_a_list) or choices.pick(True, False):
        scale = choices.value("saved values", 1, 2)
        saved = {name: tensor.detach() * scale for name, tensor in average().items()}
        choices.pick(with_torch, with_safetensors, with_numpy, with_pickle)(saved)
        show(saved.values())


def as_bytes(tensor):
    return tensor.detach().numpy().tobytes()
