"""The contract's program in JAX. tests/frameworks/test_contract.py says what each fault must do."""

import hashlib
import sys
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax

fault = sys.argv[1]


class Hidden(nn.Module):
    faulty: bool

    @nn.compact
    def __call__(self, features):
        features = features @ self.param("kernel", nn.initializers.ones, (16, 16)) / 16
        return features * 1.001 if self.faulty else features


class Net(nn.Module):
    faulty: bool = False

    @nn.compact
    def __call__(self, inputs):
        features = nn.BatchNorm(use_running_average=False, name="norm")(nn.Dense(16, name="first")(inputs))
        features = Hidden(self.faulty, name="hidden")(features + self.variables["batch_stats"]["norm"]["mean"])
        return nn.Dense(2, name="head")(nn.Dropout(0.2, deterministic=False)(nn.relu(features)))


def forward(model, params, stats, inputs, key):
    variables = {"params": params, "batch_stats": stats}
    outputs, changed = model.apply(variables, inputs, rngs={"dropout": key}, mutable="batch_stats")
    return (outputs**2).mean(), changed["batch_stats"]


@partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def update(model, params, state, stats, inputs, key):
    gradients, stats = jax.grad(forward, argnums=1, has_aux=True)(model, params, stats, inputs, key)
    change, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, change), state, stats


key = jax.random.key(0)
variables = jax.jit(Net().init)(key, np.ones((12, 8), "float32"))
params, stats = variables["params"], variables["batch_stats"]
optimizer = optax.sgd(0.1)
state = optimizer.init(params)
for step in range(5):
    inputs = np.random.default_rng(step).normal(size=(12, 8)).astype("float32")
    if step == 2 and fault == "rng":
        key, _ = jax.random.split(key)
    if step == 2 and fault == "data":
        inputs = inputs[::-1]
    if step == 2 and fault == "state":
        _, stats = jax.jit(forward, static_argnums=0)(Net(), params, stats, np.ones((4, 8), "float32"), key)
    key, dropout = jax.random.split(key)
    params, state, stats = update(Net(step >= 2 and fault == "layer"), params, state, stats, inputs, dropout)
print("result", hashlib.sha256(b"".join(np.asarray(p).tobytes() for p in jax.tree.leaves(params))).hexdigest())
