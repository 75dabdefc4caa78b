"""The contract's program in Keras. tests/frameworks/test_contract.py says what each fault must do."""

import hashlib
import sys

import keras
import numpy as np

fault = sys.argv[1]


class Hidden(keras.layers.Dense):
    faulty = False

    def call(self, features):
        features = super().call(features)
        return features * 1.001 if self.faulty else features


keras.utils.set_random_seed(0)
memory, hidden, dropout = (
    keras.layers.SimpleRNN(16, stateful=True),
    Hidden(16, name="hidden"),
    keras.layers.Dropout(0.2),
)
sequences = keras.Input((1, 8), batch_size=12)
features = memory(sequences)
model = keras.Model(sequences, keras.layers.Dense(2)(dropout(features + hidden(features))))
model.compile(keras.optimizers.SGD(0.1), "mse")
for step in range(5):
    inputs = np.random.default_rng(step).normal(size=(12, 1, 8)).astype("float32")
    if step == 2 and fault == "layer":
        hidden.faulty = True
        model.make_train_function(force=True)
    if step == 2 and fault == "rng":
        dropout.seed_generator.next()
    if step == 2 and fault == "data":
        inputs = inputs[::-1]
    if step == 2 and fault == "state":
        model.predict_on_batch(np.ones((12, 1, 8), "float32"))
    model.train_on_batch(inputs, np.zeros((12, 2), "float32"))
print("result", hashlib.sha256(b"".join(weights.tobytes() for weights in model.get_weights())).hexdigest())
