"""A Keras program, on whichever back end is in use, whose models are freed before the recording ends."""

import gc

import keras
import numpy as np

ROWS = np.random.default_rng(0).normal(size=(16, 5)).astype("float32")


def build():
    layers = [keras.Input((4,)), keras.layers.Dense(6), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    return keras.Sequential(layers)


def program(choices, show):
    _train(choices, show)
    if choices.pick(True, False):
        keras.backend.clear_session()
        gc.collect()


def _train(choices, show):
    keras.utils.set_random_seed(choices.value("seed", 0, 1))
    model, average = build(), build()
    model.compile(keras.optimizers.SGD(choices.value("rate", 0.1, 0.05)), "mse", run_eagerly=choices.pick(True, False))
    history = []
    for step in range(2):
        model.train_on_batch(ROWS[:, :4] * choices.value(f"data {step}", 1, 2), ROWS[:, 4:])
        decay = choices.value(f"decay {step}", 0.9, 0.8)
        history.append(model.get_weights())
        average.set_weights(
            [decay * a + (1 - decay) * b for a, b in zip(average.get_weights(), history[-1], strict=True)]
        )
    if choices.pick(True, False) != choices.changed("best restored"):
        model.set_weights(history[0])
    kernel = model.layers[0].kernel
    if choices.pick(True, False) != choices.changed("pruned"):
        kernel.assign(kernel * (np.random.default_rng(choices.value("mask", 0, 1)).random((4, 6)) > 0.4).astype("f4"))
    if choices.changed("buffer"):
        model.layers[1].moving_mean.assign_add(np.ones(6, "float32"))
    if choices.pick(True, False):
        before = model.get_weights()
        model.set_weights([weight * choices.value("saved values", 1, 2) for weight in before])
        model.save_weights("result.weights.h5")
        show(model.weights)
        model.set_weights(before)
    show([*model.weights, *average.weights])


def as_bytes(variable):
    return keras.ops.convert_to_numpy(variable).tobytes()
