"""What the TensorFlow and Keras tests share."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bisect_repro
from bisect_repro.trace.reader import Reader

ROWS = np.random.default_rng(0).normal(size=(32, 9)).astype("float32")
X, Y = ROWS[:, :8], ROWS[:, 8:]


@pytest.fixture(autouse=True)
def unseeded_afterwards():
    yield
    keras.backend.clear_session(free_memory=False)
    tf.random.set_seed(None)


def bits(variables):
    return [np.asarray(variable).tobytes() for variable in variables]


def captured(name, train, **options):
    """The bits of the variables that `train` returns."""
    with bisect_repro.capture(name, **options):
        variables = train()
    with Reader(name) as run:
        assert run.finished, run.ending
    return bits(variables)


def steps_of(path):
    with Reader(path) as run:
        assert run.finished, run.ending
        return run.ending["step"]


def blind_spots(path):
    with Reader(path) as run:
        return " ".join(run.notes("blind spot"))


def verdict(a, b):
    return bisect_repro.compare(a, b).verdict
