"""Several captures on the back end that KERAS_BACKEND names. Prints what test_keras_back_ends.py asserts on."""

import hashlib
import json

import keras
import numpy as np

import bisect_repro
from bisect_repro.trace.reader import Reader

ROWS = np.random.default_rng(0).normal(size=(32, 9)).astype("float32")
X, Y = ROWS[:, :8], ROWS[:, 8:]


class Hidden(keras.layers.Dense):
    gain = 1.0

    def call(self, features):
        return super().call(features) * self.gain


def build(seed=0, gain=2.0):
    keras.utils.set_random_seed(seed)
    inputs, hidden = keras.Input((8,)), Hidden(8, name="hidden")
    hidden.gain = gain
    features = keras.layers.Dropout(0.2)(inputs + hidden(inputs))
    model = keras.Model(inputs, keras.layers.Dense(1)(features))
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    return model


def train(rows=slice(None), extra_call=False, **settings):
    model = build(**settings)
    model.fit(X, Y, batch_size=16, shuffle=False, verbose=0)
    if extra_call:
        model(X[:16], training=True)
    model.train_on_batch(X[rows][:16], Y[rows][:16])
    model.predict(X, verbose=0)
    return model


def capture(name, inside=False, **faults):
    with bisect_repro.capture(f"{name}.h5", inside=inside):
        return train(**faults)


def digest(model):
    return hashlib.sha256(b"".join(weights.tobytes() for weights in model.get_weights())).hexdigest()


faults = {"seed": {"seed": 1}, "data": {"rows": slice(15, None, -1)}, "draw": {"extra_call": True}}
models = [train(), capture("a"), capture("b"), capture("inside", inside=True)]
capture("layer", inside=True, gain=3.0)
for name, fault in faults.items():
    capture(name, **fault)
with Reader("a.h5") as run:
    facts = {"ending": run.ending, "back end": run.environment["Keras back end"]}
facts["digests"] = list(map(digest, models))
facts["train functions"] = [type(model.train_function).__name__ for model in models]
print(json.dumps(facts))
