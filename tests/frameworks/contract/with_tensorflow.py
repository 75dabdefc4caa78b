"""The contract's program as an eager TensorFlow loop. test_contract.py says what each fault must do."""

import hashlib
import sys

import numpy as np
import tensorflow as tf
from keras import layers, optimizers, utils

fault = sys.argv[1]


class Hidden(layers.Dense):
    faulty = False

    def call(self, features):
        features = super().call(features)
        return features * 1.001 if self.faulty else features


class Net(layers.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.norm = layers.Dense(16), layers.BatchNormalization()
        self.hidden, self.head = Hidden(16), layers.Dense(2)

    def call(self, inputs):
        features = self.norm(self.first(inputs), training=True) + self.norm.moving_mean
        return self.head(tf.nn.dropout(tf.nn.relu(self.hidden(features)), 0.2))


utils.set_random_seed(0)
model, optimizer = Net(), optimizers.SGD(0.1)
for step in range(5):
    inputs = np.random.default_rng(step).normal(size=(12, 8)).astype("float32")
    model.hidden.faulty = step >= 2 and fault == "layer"
    if step == 2 and fault == "rng":
        tf.random.uniform([1])
    if step == 2 and fault == "data":
        inputs = inputs[::-1]
    if step == 2 and fault == "state":
        model.norm(tf.ones((4, 16)), training=True)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(tf.constant(inputs)) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
print("result", hashlib.sha256(b"".join(weights.tobytes() for weights in model.get_weights())).hexdigest())
