"""What recording one step asks of a device under JAX, TensorFlow and Keras on JAX. It prints a Markdown table.

    python tests/benchmarks/device_cost_xla.py [jax] [tensorflow] [keras] [--layers N] [--width N]

A launch is a call of one of our programs, which may be several kernels. A wait is a read of device memory by the host:
one array, or all that a commit fetches together. A CPU's memory counts as a device's, so this needs no GPU.
The step is a steady one of Adam on dense layers, with a commit after it, and beyond the budget for values.
"""

import argparse
import os
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import bisect_repro

WARM_UP = 3
ROWS = 64


@contextmanager
def watching(owner, name, note):
    """Call `note(result, *arguments)` after each call of a function."""
    original = getattr(owner, name)

    def watched(*arguments):
        result = original(*arguments)
        note(result, *arguments)
        return result

    with mock.patch.object(owner, name, watched):
        yield


@contextmanager
def counting(framework):
    cost, fetching = Counter(), []

    def read(size):
        cost.update(bytes=size, waits=0 if fetching else 1)

    def to_host(self, arrays):
        fetching.append(True)
        fetched = original(self, arrays)
        fetching.pop()
        cost.update(waits=1, bytes=0 if framework == "tensorflow" else sum(each.nbytes for each in fetched))
        return fetched

    with ExitStack() as stack:
        if framework == "tensorflow":
            from bisect_repro.adapters.tensorflow import private
            from bisect_repro.adapters.tensorflow.device import TensorFlowDevice as Device

            stack.enter_context(watching(private, "run_function", lambda *_: cost.update(launches=1)))
            stack.enter_context(watching(private, "values_of", lambda values, _: read(np.asarray(values).nbytes)))
        else:
            from bisect_repro.adapters.jax import arrays
            from bisect_repro.adapters.jax.device import JaxDevice as Device

            def examined(seen, array, *_):
                if not seen.spec.digest:
                    read(array.nbytes)

            stack.enter_context(watching(Device, "launch", lambda *_: cost.update(launches=1)))
            stack.enter_context(watching(arrays, "_examine_array", examined))
        if framework == "keras":
            from bisect_repro.adapters.keras import on_jax

            stack.enter_context(watching(on_jax, "digest_array", lambda _, values: read(values.nbytes)))
        original = Device.to_host
        stack.enter_context(mock.patch.object(Device, "to_host", to_host))
        yield cost


def batch(step, width):
    return np.random.default_rng(step).normal(size=(ROWS, width)).astype("float32")


def in_jax(layers, width):
    import jax
    import optax

    optimizer = optax.adam(1e-3)

    def loss_of(params, x):
        for kernel, bias in params:
            x = jax.numpy.tanh(x @ kernel + bias)
        return (x**2).mean()

    @jax.jit
    def update(params, moments, x):
        loss, gradients = jax.value_and_grad(loss_of)(params, x)
        change, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, change), moments, loss

    params = jax.device_put([(np.eye(width, dtype="float32"), np.zeros(width, "float32")) for _ in range(layers)])
    state = [params, optimizer.init(params)]

    def step(x):
        state[:] = update(*state, jax.device_put(x))[:2]

    return step


def in_tensorflow(layers, width):
    import tensorflow as tf

    weights = [tf.Variable(start) for _ in range(layers) for start in (tf.eye(width), tf.zeros(width))]
    moments = [(tf.Variable(tf.zeros_like(each)), tf.Variable(tf.zeros_like(each))) for each in weights]

    @tf.function(autograph=False)
    def update(x):
        with tf.GradientTape() as tape:
            for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
                x = tf.tanh(x @ kernel + bias)
            loss = tf.reduce_mean(x**2)
        for weight, gradient, (mean, square) in zip(weights, tape.gradient(loss, weights), moments, strict=True):
            mean.assign(0.9 * mean + 0.1 * gradient)
            square.assign(0.999 * square + 0.001 * gradient**2)
            weight.assign_sub(1e-3 * mean / (tf.sqrt(square) + 1e-7))
        return loss

    return lambda x: update(tf.constant(x))


def in_keras(layers, width):
    import keras

    model = keras.Sequential([keras.Input((width,)), *(keras.layers.Dense(width, "tanh") for _ in range(layers))])
    model.compile("adam", "mse")
    return lambda x: model.train_on_batch(x, x)


BUILDERS = {"jax": in_jax, "tensorflow": in_tensorflow, "keras": in_keras}


def cost_of_a_step(framework, digest, layers, width):
    with tempfile.TemporaryDirectory() as folder, bisect_repro.capture(Path(folder, "run.h5"), digest=digest, budget=0):
        step = BUILDERS[framework](layers, width)
        for number in range(WARM_UP):
            step(batch(number, width))
        with counting(framework) as cost:
            step(batch(WARM_UP, width))
    return cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=list(BUILDERS))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=512)
    options = parser.parse_args()
    os.environ["KERAS_BACKEND"] = "jax"
    print("| Framework | Digests on the | Launches | Bytes fetched | Waits |\n|---|---|---|---|---|")
    for framework in options.frameworks:
        for digest in ("host", "device"):
            cost = cost_of_a_step(framework, digest, options.layers, options.width)
            print(f"| {framework} | {digest} | {cost['launches']} | {cost['bytes']:,} | {cost['waits']} |", flush=True)


if __name__ == "__main__":
    main()
