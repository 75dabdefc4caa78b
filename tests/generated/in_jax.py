"""A JAX program with an average of its weights, which is computed eagerly, in a jitted call, or in the step."""

import functools
import pickle
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

STEPS = 3
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def loss_of(params, rows):
    return jnp.square(jnp.tanh(rows @ params["kernel"]) * params["gain"] - 1).mean()


def update(params, moments, rows):
    loss, gradients = jax.value_and_grad(loss_of)(params, rows)
    change, moments = OPTIMIZER.update(gradients, moments)
    return optax.apply_updates(params, change), moments, loss


def by_hand(average, params, decay):
    return jax.tree.map(lambda old, new: decay * old + (1 - decay) * new, average, params)


def with_optax(average, params, decay):
    return optax.incremental_update(params, average, 1 - decay)


jitted, jitted_update = jax.jit(by_hand), jax.jit(update)


@functools.partial(jax.jit, static_argnames="decay")
def update_with_average(params, moments, average, rows, decay):
    params, moments, loss = update(params, moments, rows)
    return params, moments, by_hand(average, params, decay), loss


def with_flax(tree):
    serialization.to_bytes(tree)


def with_numpy(tree):
    np.savez("result.npz", **tree)


def with_pickle(tree):
    with open("result.pickle", "wb") as file:
        pickle.dump(jax.device_get(tree), file)


def program(choices, show):
    params = {"kernel": jax.random.normal(jax.random.key(choices.value("seed", 0, 1)), (4, 3)), "gain": jnp.ones(())}
    average, moments = jax.tree.map(jnp.zeros_like, params), OPTIMIZER.init(params)
    step_once, averaging = choices.pick(update, jitted_update), choices.pick(by_hand, with_optax, jitted, "in the step")
    decay, history = choices.value("decay", 0.9, 0.8), []
    for step in range(STEPS):
        rows = np.random.default_rng(step).normal(size=(8, 4)).astype("float32") * choices.value(f"data {step}", 1, 2)
        if averaging == "in the step":
            params, moments, average, loss = update_with_average(params, moments, average, rows, decay)
        else:
            params, moments, loss = step_once(params, moments, rows)
            average = averaging(average, params, choices.value(f"decay {step}", decay, 0.5))
        history.append(params)
        loss / time.perf_counter()
    if choices.pick(True, False) != choices.changed("pruned"):
        params = jax.tree.map(lambda weight: weight * (abs(weight) > choices.value("limit", 0.3, 0.9)), params)
    show(jax.tree.leaves([params, average]))
    if save := choices.pick(with_flax, with_numpy, with_pickle, None):
        best = history[choices.value("best step", 0, 1)]
        save(best)
        show(jax.tree.leaves(best))


def as_bytes(array):
    return np.asarray(array).tobytes()
