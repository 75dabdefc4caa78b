"""Keras step time over a plain step, interleaved in one run. KERAS_BACKEND chooses the back end.

    python tests/benchmarks/overhead_tensorflow.py [--threads 1] [--rounds 5] [--cpu-time] [MODEL ...]

The value budget is zero, as it is once spent. Times include writing the file.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import bisect_repro

WARM_UP_STEPS = 3
SECONDS_PER_BLOCK = 1.0


def mlp():
    """Three 256-wide layers, batch 64."""
    hidden = [layers.Dense(256, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((256,)), *hidden, layers.Dropout(0.1), layers.Dense(256)]), 64


def resnet():
    """Six residual blocks of 32 to 128 channels, on 16 images of 32x32."""
    images = features = keras.Input((32, 32, 3))
    for width in (32, 64, 128):
        features = layers.Conv2D(width, 3, 1 if width == 32 else 2, "same")(features)
        for _ in range(2):
            branch = features
            for _ in range(2):
                branch = layers.Conv2D(width, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(branch)))
            features = layers.Add()([features, branch])
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(features))), 16


MODELS = {"mlp": mlp, "resnet": resnet}


def loops(model, rows):
    """Each trains for a number of steps, and calls `tick` after every one."""
    source = np.random.default_rng(0)
    x, y = (source.standard_normal((rows, *shape[1:]), "float32") for shape in (model.input_shape, model.output_shape))

    class Ticker(keras.callbacks.Callback):
        def __init__(self, tick):
            self.on_train_batch_end = lambda *_, **__: tick()

    def fit(steps, tick):
        batches = tf.data.Dataset.from_tensors((x, y)).repeat(steps)
        model.fit(batches, shuffle=False, callbacks=[Ticker(tick)], verbose=0)

    def update(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    def repeating(step):
        def loop(steps, tick):
            for _ in range(steps):
                float(step(tf.constant(x), tf.constant(y)))
                tick()

        return loop

    by_hand = {"tf.function": repeating(tf.function(update)), "eager": repeating(update)}
    return {"fit": fit} | (by_hand if keras.config.backend() == "tensorflow" else {})


def seconds_per_step(loop, steps, clock):
    times = []
    loop(WARM_UP_STEPS + steps, lambda: times.append(clock()))
    return (times[-1] - times[WARM_UP_STEPS - 1]) / steps


def measure(loop, variants, options):
    clock = time.process_time if options.cpu_time else time.perf_counter
    steps = max(2, round(SECONDS_PER_BLOCK / seconds_per_step(loop, 3, clock)))
    plain, ratios = [], {label: [] for label in variants}
    for _ in range(options.rounds):
        plain.append(seconds_per_step(loop, steps, clock))
        for label, start in variants.items():
            with start():
                taken = seconds_per_step(loop, max(2, steps // 10) if label == "inside" else steps, clock)
            ratios[label].append(taken / plain[-1])
    return statistics.median(plain), {label: statistics.median(found) for label, found in ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--loop", action="append", help="time only this loop; can be repeated")
    parser.add_argument("--only", action="append", help="time only this variant; can be repeated")
    options = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(options.threads)
    tf.config.threading.set_inter_op_parallelism_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:

        def recording(**more):
            return lambda: bisect_repro.capture(Path(folder, "benchmark.h5"), budget=0, force=True, **more)

        variants = {"default": recording(), "layers": recording(level="layers"), "inside": recording(inside=True)}
        variants = {label: variants[label] for label in options.only or variants}
        for name in options.models:
            model, rows = MODELS[name]()
            model.compile(keras.optimizers.Adam(1e-5), "mse")
            for kind, loop in loops(model, rows).items():
                if kind in (options.loop or [kind]):
                    plain, ratios = measure(loop, variants, options)
                    cells = "  ".join(f"{label} {ratio:.2f}" for label, ratio in ratios.items())
                    print(f"{name:8}{kind:13}plain {plain * 1000:.2f} ms  {cells}", flush=True)


if __name__ == "__main__":
    main()
