"""Time of a jitted Flax and Optax step over a plain step, by default and with --inside, interleaved in one run.

    python tests/benchmarks/overhead_jax.py [--rounds 5] [--cpu-time] [--only default] [MODEL ...]

The value budget is zero, as it is once spent. Times include writing the file.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import bisect_repro

WARM_UP_STEPS = 3
SECONDS_PER_BLOCK = 1.5
INSIDE_STEPS = 10  # at most, since each takes many times as long


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.relu(nn.Dense(256)(x))
        return nn.Dense(10)(x)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (32, 64):
            x = nn.avg_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(256)(x.reshape(len(x), -1))))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean(1))


MODELS = {
    "mlp": (Perceptron(), (64, 256)),
    "cnn": (Convolutional(), (32, 28, 28, 1)),
    "transformer": (Transformer(), (8, 128, 256)),
}


def make_step(name):
    """A step takes a NumPy batch and reads the loss, as a script that logs it does."""
    model, shape = MODELS[name]
    inputs = np.random.default_rng(0).normal(size=shape).astype("float32")
    labels = np.arange(len(inputs)) % 10
    optimizer = optax.adam(1e-5)
    params = jax.jit(model.init)(jax.random.key(0), inputs)
    state = [params, optimizer.init(params)]

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params, moments, inputs, labels):
        def loss_of(params):
            return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, inputs), labels).mean()

        loss, gradients = jax.value_and_grad(loss_of)(params)
        change, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, change), moments, loss

    def step():
        *state[:], loss = update(*state, inputs, labels)
        float(loss)

    return step


def seconds_per_step(step, steps, clock):
    for number in range(-WARM_UP_STEPS, steps):  # one loop, since a call from another line is new to the recorder
        if number == 0:
            started = clock()
        step()
    return (clock() - started) / steps


def measure(name, options, path):
    step, clock = make_step(name), time.process_time if options.cpu_time else time.perf_counter
    recording = partial(bisect_repro.capture, path, budget=0, force=True)
    variants = {"default": recording, "inside": partial(recording, inside=True)}
    variants = {"plain": contextlib.nullcontext} | {label: variants[label] for label in options.only or variants}
    steps = max(2, round(SECONDS_PER_BLOCK / seconds_per_step(step, 3, clock)))
    times = {label: [] for label in variants}
    for _ in range(options.rounds):
        for label, start in variants.items():
            with start():
                count = min(steps, INSIDE_STEPS) if label == "inside" else steps
                times[label].append(seconds_per_step(step, count, clock))
    plain = times.pop("plain")
    ratios = {label: statistics.median(map(float.__truediv__, found, plain)) for label, found in times.items()}
    return statistics.median(plain), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count the CPU time of all threads, on a busy machine")
    parser.add_argument("--only", action="append", choices=["default", "inside"], help="time only this variant")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            plain, ratios = measure(name, options, Path(folder, "benchmark.h5"))
            cells = "  ".join(f"{label} {ratio:.2f}" for label, ratio in ratios.items())
            print(f"{name:12} plain {plain * 1000:.2f} ms  {cells}", flush=True)


if __name__ == "__main__":
    main()
