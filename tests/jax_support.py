"""A small Flax model for the JAX tests. Compiling takes most of their time, so they share shapes and programs."""

import contextlib
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import optax

from bisect_repro.trace.reader import Reader

with contextlib.suppress(RuntimeError):  # too late if JAX has already run, and then the tests that need two will fail
    jax.config.update("jax_num_cpu_devices", 2)

OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def rows(step):
    return np.sin(np.arange(32, dtype="float32") * (step + 1)).reshape(8, 4)


def scaled(x, factor):
    return jax.numpy.tanh(x * factor)


class Block(nn.Module):
    work: Callable
    factor: float

    def __call__(self, x):
        return self.work(x, self.factor)


class Net(nn.Module):
    work: Callable = scaled
    factor: float = 1.25

    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="head")(Block(self.work, self.factor, name="block")(nn.Dense(4, name="first")(x)))


def initial():
    layers = {name: {"kernel": rows(seed)[:4], "bias": rows(seed)[4]} for seed, name in enumerate(["first", "head"])}
    return jax.tree.map(jax.numpy.array, {"params": layers})


def loss_of(params, model, x):
    return (model.apply(params, x) ** 2).mean()


def update(model, params, moments, x):
    loss, gradients = jax.value_and_grad(loss_of)(params, model, x)
    change, moments = OPTIMIZER.update(gradients, moments)
    return optax.apply_updates(params, change), moments, loss


@functools.cache
def compiled_update(model):
    return jax.jit(functools.partial(update, model), donate_argnums=(0, 1))


def fit(model=None, step=None, batch=rows, steps=3):
    step, params = step or compiled_update(model or Net()), initial()
    moments = OPTIMIZER.init(params)
    for number in range(steps):
        params, moments, _ = step(params, moments, batch(number))
    return params


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def events(path, kind, step=0):
    with Reader(path) as capture:
        return list(capture.events(step, kind))


def notes(path, name):
    with Reader(path) as capture:
        return list(capture.notes(name))
