"""A JAX model is trained for each fold in a thread of its own, and the last fold takes its rows from the clock."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

rows = np.random.default_rng(0).normal(size=(64, 5)).astype("float32")
optimizer = optax.sgd(0.1)


@jax.jit
def update(weights, state, batch):
    gradient = jax.grad(lambda weights: jnp.square(batch[:, :4] @ weights - batch[:, 4]).mean())(weights)
    change, state = optimizer.update(gradient, state)
    return optax.apply_updates(weights, change), state


def train(fold):
    order = np.random.default_rng(time.time_ns() if fold == 2 else fold)  # fault
    weights = jnp.ones(4)
    state = optimizer.init(weights)
    for _ in range(4):
        weights, state = update(weights, state, rows[order.permutation(64)[:16]])


folds = [threading.Thread(target=train, args=(fold,)) for fold in range(3)]
for thread in folds:
    thread.start()
for thread in folds:
    thread.join()
