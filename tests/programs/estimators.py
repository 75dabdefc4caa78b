"""Pairs of scikit-learn runs, in a process that has no other framework. Writes NAME.a.h5 and NAME.b.h5 for each.

Each scenario is given False for run A and True for run B. The tests are in tests/frameworks/test_sklearn.py.
"""

import pickle
import sys
import threading
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import joblib
import lightgbm
import numpy as np
import pandas
import threadpoolctl
import xgboost
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.metrics import accuracy_score
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    RandomizedSearchCV,
    ShuffleSplit,
    cross_val_score,
    cross_validate,
    learning_curve,
    train_test_split,
)
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import bisect_repro

X, y = make_classification(90, 6, random_state=0)
FRAME = pandas.DataFrame({"age": X[:, 0], "height": X[:, 1], "city": [f"c{row % 7}" for row in range(90)]})
TEXTS = [f"w{row % 11} w{row % 5} w{row}" for row in range(90)]
SCENARIOS = {}


def scenario(function=None, **options):
    if function is None:
        return lambda function: scenario(function, **options)
    SCENARIOS[function.__name__] = function, options
    return function


class Timed(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.started, self.fit_seconds_, self.run_name_ = time.time(), time.perf_counter(), uuid.uuid4().hex
        self.centre_ = X.mean(axis=0)
        return self

    def transform(self, X):
        return X - self.centre_


class Noisy(Timed):
    def transform(self, X):
        return X + np.random.default_rng().normal(size=X.shape)


class Clocked(Timed):
    def transform(self, X):
        return X + time.perf_counter()


@scenario
def unseeded_forest(_):
    forest = RandomForestClassifier(3)
    make_pipeline(StandardScaler(), forest).fit(X, y)


@scenario(level="steps")
def unseeded_boosting(_):
    boosting = GradientBoostingClassifier(n_estimators=3, max_features=1)
    boosting.fit(X, y)


@scenario
def unseeded_folds(_):
    folds = KFold(3, shuffle=True)
    for train, _ in folds.split(X):
        LogisticRegression().fit(X[train], y[train])


@scenario
def unseeded_folds_in_threads(_):
    folds = ShuffleSplit(6)
    with joblib.parallel_config(backend="threading"):
        cross_val_score(Ridge(), X, y, cv=folds, n_jobs=2)


@scenario
def unseeded_data(_):
    features, labels = make_classification(30, 6)
    SVC().fit(features, labels)


@scenario
def unseeded_search(_):
    search = RandomizedSearchCV(SVC(), {"C": np.linspace(0.1, 9, 5000)}, n_iter=2, cv=2)
    search.fit(X, y)


@scenario
def unseeded_in_workers(_):
    np.random.seed(0)
    forest = RandomForestRegressor(3)
    # With labels of 0 and 1 the scores take few values, and one pair of runs in 60 would agree by luck.
    cross_val_score(make_pipeline(Timed(), forest), X, X[:, 0], cv=2, n_jobs=2)


@scenario
def other_seed(second):
    train_test_split(X, y, random_state=int(second))


@scenario
def extra_draw(second):
    np.random.seed(0)
    if second:
        np.random.rand()
    RandomForestClassifier(3).fit(X, y)


@scenario
def own_generator(_):
    make_pipeline(Noisy(), Ridge()).fit(X, y)


@scenario
def draw_in_a_function(_):
    jitter = FunctionTransformer(lambda values: values + np.random.rand())
    make_pipeline(jitter, Ridge()).fit(X, y)


@scenario
def other_parameter(second):
    machine = SVC(C=2.0 if second else 1.0)  # it draws a seed, and does not use it
    make_pipeline(StandardScaler(), machine).fit(X, y)


@scenario
def other_parameter_in_workers(second):
    ridge = Ridge(alpha=2.0 if second else 1.0)
    cross_val_score(make_pipeline(StandardScaler(), ridge), X, y, cv=2, n_jobs=2)


@scenario
def integer_or_fraction(second):
    RandomForestClassifier(3, max_features=1.0 if second else 1, random_state=0).fit(X, y)


@scenario
def other_columns(second):
    columns = ColumnTransformer([("numbers", StandardScaler(), ["height"] if second else ["age"])])
    make_pipeline(columns, Ridge()).fit(FRAME, y)


@scenario
def extra_step(second):
    make_pipeline(*[StandardScaler()] * second, Ridge()).fit(X, y)


@scenario
def other_class(second):
    (DummyClassifier() if second else GaussianNB()).fit(X, y)


@scenario
def other_test_size(second):
    train_test_split(X, y, test_size=0.5 if second else 0.2, random_state=0)


@scenario
def xgboost_parameter(second):
    xgboost.XGBClassifier(n_estimators=2, n_jobs=1, max_depth=1 + second).fit(X, y)


@scenario
def lightgbm_seed(second):
    model = lightgbm.LGBMClassifier(n_estimators=2, colsample_bytree=0.3, random_state=int(second), verbose=-1)
    model.fit(X, y)


@scenario
def native_booster(second):
    xgboost.train({"nthread": 1, "eta": 0.1 + second / 10}, xgboost.DMatrix(X, y), 2)


@scenario
def changed_cell(second):
    frame = FRAME.copy()
    frame.loc[4, "city"] = "c0" if second else "c4"
    encode = ColumnTransformer([("city", OneHotEncoder(), ["city"])])
    make_pipeline(encode, Ridge()).fit(frame, y)


@scenario
def reordered_texts(second):
    make_pipeline(TfidfVectorizer(), MultinomialNB()).fit(TEXTS[::-1] if second else TEXTS, y)


@scenario
def changed_after_a_harmless_draw(second):
    model = SVC().fit(X, y)
    model.decision_function(X + second)


@scenario
def other_true_labels(second):
    predicted = GaussianNB().fit(X, y).predict(X)
    accuracy_score(1 - y if second else y, predicted)


@scenario
def warm_start(second):
    model = SGDClassifier(random_state=0, warm_start=True, max_iter=2, tol=None)
    if second:
        model.partial_fit(X[:9], y[:9], classes=[0, 1])
    model.fit(X, y)


@scenario
def scaler_fitted_again(second):
    scaler = StandardScaler().fit(X[:60])
    if second:
        scaler.fit_transform(X[60:])
    scaler.transform(X[60:])


@scenario
def changed_before_use(second):
    model = Ridge().fit(X, y)
    model.coef_ *= 1 + second
    model.predict(X)


@scenario
def other_leaves(second):
    RandomForestClassifier(2, random_state=0).fit(X, y).apply(X + second)


@scenario
def other_parameter_beside_a_cache(second):
    make_pipeline(StandardScaler(), Ridge(1 + second), memory="cache").fit(X, y)


@scenario
def loaded_models(second):
    pickle.loads(MODELS[second]).predict(X)


@scenario
def clock_in_a_step(_):
    make_pipeline(Clocked(), Ridge()).fit(X, y)


@scenario
def blas_threads(second):
    with threadpoolctl.threadpool_limits(1 + second, "blas"):
        Ridge(solver="lsqr").fit(TALL, TALL[:, 0] ** 2)


@scenario
def changed_at_the_end(second):
    model = Ridge().fit(X, y)
    model.coef_[0] += second
    return model


@scenario(steps="0")
def outside_the_window(second):
    model = SGDClassifier(random_state=0)
    for _ in range(3):
        model.partial_fit(X, y, classes=[0, 1])
    cross_val_score(Ridge(1 + second), X, y)
    return model


@scenario
def extra_model(second):
    return Ridge().fit(X, y), second and GaussianNB().fit(X, y)


@scenario
def extra_model_that_is_freed(second):
    for alpha in range(1, 3 + second):
        Ridge(alpha).fit(X, y)


@scenario
def only_preparation(second):
    train, _ = train_test_split(StandardScaler().fit_transform(X), random_state=0)
    return np.linalg.lstsq(train, train[:, 0] + second)


@scenario
def only_a_decomposition(_):
    PCA(2).fit_transform(X)


@scenario
def native_prediction(second):
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, y), 2)
    booster.predict(X + second)


@scenario
def unseeded_in_a_thread(_):
    trees = RandomForestClassifier(3)
    thread = threading.Thread(target=trees.fit, args=(X, y))
    thread.start()
    thread.join()


def fit_in_a_pool(alphas):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda alpha: Ridge(alpha).fit(X, y), alphas))


@scenario
def other_parameter_in_a_pool(second):
    fit_in_a_pool([1, 2, 3 + second, 5])


@scenario
def equal_in_a_pool(_):
    fit_in_a_pool([1, 2, 3, 5])


@scenario
def equal_with_a_global_seed(_):
    np.random.seed(0)
    with joblib.parallel_config(backend="threading"):
        cross_val_score(Ridge(), X, y, cv=ShuffleSplit(12), n_jobs=2)
    RandomForestClassifier(4, n_jobs=2).fit(X, y)


@scenario
def extra_evaluation(second):
    model = SVC().fit(X, y)
    if second:
        model.score(X, y)
    model.predict(X)


@scenario
def other_number_of_jobs(second):
    forest = RandomForestClassifier(4, random_state=0, n_jobs=1 + second).fit(X, y)
    return forest, cross_val_score(Ridge(), X, y, cv=2, n_jobs=1 + second)


def in_parallel():
    model = make_pipeline(Timed(), RandomForestClassifier(2, random_state=0))
    folds = ShuffleSplit(9, random_state=0)
    cross_validate(model, X, y, cv=folds, n_jobs=2, return_estimator=True)
    learning_curve(model, X, y, cv=2, train_sizes=[20], n_jobs=2, return_times=True)
    search = GridSearchCV(model, {"randomforestclassifier__max_depth": [1, 2]}, cv=2, n_jobs=2).fit(X, y)
    search.predict(X)
    return search


@scenario
def equal_in_processes(_):
    return in_parallel()


@scenario
def equal_in_threads(_):
    with joblib.parallel_config(backend="threading"):
        return in_parallel()


@scenario
def equal_boosters(_):
    models = xgboost.XGBRegressor(n_estimators=2, subsample=0.5), lightgbm.LGBMRegressor(n_estimators=2, verbose=-1)
    return [model.fit(X, y, eval_set=[(X, y)]).predict(X) for model in models], models


MODELS = [pickle.dumps(Ridge(alpha).fit(X, y).set_params(alpha=1)) for alpha in (1, 9)]
TALL = np.random.default_rng(0).normal(size=(30_000, 8))

warnings.simplefilter("ignore")
for name in sys.argv[1:] or SCENARIOS:
    function, options = SCENARIOS[name]
    for side in "ab":
        np.random.seed(None)
        with bisect_repro.capture(f"{name}.{side}.h5", force=True, **options):
            kept = function(side == "b")
