"""The contract's program in NumPy alone. tests/frameworks/test_contract.py says what each fault must do."""

import hashlib
import sys

import numpy as np

import bisect_repro

fault = sys.argv[1]
rng = np.random.default_rng(0)
weights = {"hidden": rng.normal(size=(8, 16)), "head": rng.normal(size=(16, 2))}
mean = np.zeros(8)

with bisect_repro.capture() as run:
    run.parameters(weights)
    for step in range(5):
        now = fault if step == 2 else ""
        batch = np.random.default_rng(step).normal(size=(12, 8))
        if now == "rng":
            rng.random()
        if now == "data":
            batch = batch[::-1]
        if now == "state":
            mean = 0.9 * mean + 0.1
        run.data("batch", batch)
        run.state("mean", mean)

        centred = batch - mean
        hidden = np.tanh(centred @ weights["hidden"]) * (1.001 if now == "layer" else 1)
        run.record("hidden", hidden, inputs={"x": centred, "w": weights["hidden"]})
        mask = rng.random(hidden.shape) > 0.2
        dropped = hidden * mask
        run.record("dropout", dropped, inputs={"x": hidden, "p": 0.2})

        error = dropped @ weights["head"] / 12
        gradients = {
            "head": dropped.T @ error,
            "hidden": centred.T @ (error @ weights["head"].T * mask * (1 - hidden**2)),
        }
        run.gradients(gradients)
        weights = {name: weights[name] - 0.01 * gradients[name] for name in weights}
        mean = 0.9 * mean + 0.1 * batch.mean(axis=0)
        run.state("mean", mean)
        run.step(weights)
print("result", hashlib.sha256(weights["hidden"].tobytes() + weights["head"].tobytes()).hexdigest())
