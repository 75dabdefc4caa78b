"""Captures of Keras on JAX with digests from the device. Prints the weights with which each equal run ends."""

import json

import keras
import numpy as np

import bisect_repro
from bisect_repro.adapters.jax import arrays
from bisect_repro.adapters.keras import on_jax

ROWS = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def capture(name, rows=ROWS, **options):
    with bisect_repro.capture(f"{name}.h5", **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, use_bias=False)])
        model.compile("sgd", "mse")
        for _ in range(2):
            model.train_on_batch(rows, rows[:, :3])
        model.predict_on_batch(rows)
    return model.get_weights()[0].tobytes().hex()


print(json.dumps([capture("host"), capture("a", digest="device"), capture("b", digest="device")]))
capture("reversed", ROWS[::-1], digest="device")
arrays._forms.clear()
arrays.device_name = on_jax.device_name = lambda _: "cuda:0"
capture("gpu")
