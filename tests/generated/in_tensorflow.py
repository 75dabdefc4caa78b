"""A TensorFlow program of bare variables, which are freed before the recording ends."""

import time

import numpy as np
import tensorflow as tf


def as_it_is(function):
    return function


def program(choices, show):
    start = np.random.default_rng(choices.value("seed", 0, 1)).normal(size=(4, 3)).astype("float32")
    kernel = tf.Variable(start)
    gain = tf.Variable(1.0)
    weights, elapsed = [kernel, gain], tf.Variable(0.0, trainable=False)
    average = [tf.Variable(weight, trainable=False) for weight in weights]
    decay = choices.value("decay", 0.9, 0.8)

    @choices.pick(as_it_is, tf.function)
    def update(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.tanh(rows @ kernel) * gain - 1))
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)

    @choices.pick(as_it_is, tf.function)
    def update_average():
        for own, weight in zip(average, weights, strict=True):
            own.assign(decay * own + (1 - decay) * weight)

    for step in range(3):
        rows = np.random.default_rng(step).normal(size=(8, 4)).astype("float32")
        update(tf.constant(rows * choices.value(f"data {step}", 1, 2)))
        if not choices.changed(f"average skipped {step}"):
            update_average()
        elapsed.assign_add(time.perf_counter())
    if choices.pick(True, False) != choices.changed("pruned"):
        kernel.assign(tf.where(tf.abs(kernel) > choices.value("limit", 0.3, 0.9), kernel, 0))
    if choices.pick(True, False):
        saved = tf.Variable(kernel * choices.value("saved values", 1, 2))
        tf.train.Checkpoint(weights=[saved]).save("result")
        show([saved])
    show([*weights, *average])


def as_bytes(variable):
    return variable.numpy().tobytes()
