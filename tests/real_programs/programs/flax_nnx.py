"""Flax NNX with Optax: a jitted step with batch statistics and dropout, and then an evaluation."""

import jax
import numpy as np
import optax
from fingerprint import show
from flax import nnx


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(6, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(16, 3, rngs=rngs)

    def __call__(self, rows):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(rows)))))


@nnx.jit
def train_step(model, optimizer, rows, labels):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(rows), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


data = np.random.default_rng(0)
model = Network(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param)
for _ in range(4):
    loss = train_step(model, optimizer, data.normal(size=(8, 6)), data.integers(3, size=8))
model.eval()
show(*jax.tree.leaves(nnx.state(model, nnx.Param, nnx.BatchStat)), loss, model(data.normal(size=(8, 6))))
