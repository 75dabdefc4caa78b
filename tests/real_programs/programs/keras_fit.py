"""Keras on TensorFlow: `fit` with validation and the best weights restored, then `predict`."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
from fingerprint import show
from keras import layers

keras.utils.set_random_seed(0)
images, labels = np.random.rand(32, 8, 8, 1).astype("float32"), np.random.randint(3, size=32)
np.savez("images.npz", images)
saved = np.load("images.npz")  # a global that makes some checks of its type fail
inputs = keras.Input((8, 8, 1))
features = layers.BatchNormalization()(layers.Conv2D(4, 3, activation="relu")(inputs))
model = keras.Model(inputs, layers.Dense(3, activation="softmax")(layers.Dropout(0.2)(layers.Flatten()(features))))
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
stopping = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
model.fit(images, labels, batch_size=8, epochs=2, validation_split=0.25, callbacks=[stopping], verbose=0)
show(*model.get_weights(), model.predict(images, verbose=0))
