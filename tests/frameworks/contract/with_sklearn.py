"""The contract's program in scikit-learn. tests/frameworks/test_contract.py says what each fault must do."""

import hashlib
import sys

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

fault = sys.argv[1]


class Hidden(TransformerMixin, BaseEstimator):
    gain = 1.0

    def fit(self, X, y=None):
        self.weights_ = np.random.default_rng(0).normal(size=(X.shape[1], 16))
        return self

    def transform(self, X):
        return np.tanh(X @ self.weights_) * Hidden.gain


np.random.seed(0)
features = Pipeline([("scaler", StandardScaler()), ("hidden", Hidden())]).fit(np.eye(8))
model = SGDRegressor()
for step in range(5):
    inputs = np.random.default_rng(step).normal(size=(12, 8))
    if step == 2 and fault == "layer":
        Hidden.gain = 1.001
    if step == 2 and fault == "rng":
        np.random.rand()
    if step == 2 and fault == "data":
        inputs = inputs[::-1]
    if step == 2 and fault == "state":
        features["scaler"].partial_fit(np.ones((12, 8)))
    model.partial_fit(features.transform(inputs), np.arange(12.0))
print("result", hashlib.sha256(model.coef_.tobytes()).hexdigest())
