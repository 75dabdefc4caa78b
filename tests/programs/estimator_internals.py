"""Checks what the adapter assumes of scikit-learn, joblib, XGBoost and LightGBM, and what a script sees of it.

Prints the outcome of each check as JSON. The tests are in tests/frameworks/test_sklearn.py.
"""

import inspect
import json
import pickle
import traceback

import joblib
import lightgbm
import numpy as np
import xgboost
from sklearn import config_context, model_selection
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.linear_model import Ridge
from sklearn.neighbors import BallTree, KDTree
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils import all_estimators
from sklearn.utils.parallel import Parallel, delayed

import bisect_repro
from bisect_repro.adapters.sklearn import private
from bisect_repro.recording.hooking.patches import patched_names

X = np.random.default_rng(0).normal(size=(60, 3))
y = X[:, 0] ** 2


def contents(value):
    return [part.tolist() if isinstance(part, np.ndarray) else part for part in private.compiled_contents(value)]


def check_bases():
    class Mixed(TransformerMixin):
        pass

    kinds = [kind for _, kind in all_estimators()]
    kinds += [Mixed, model_selection.KFold, model_selection.ShuffleSplit, xgboost.XGBRanker, lightgbm.LGBMRanker]
    assert all(issubclass(kind, private.BASES) for kind in kinds)
    assert all("__init_subclass__" in vars(base) for base in private.BASES)


def check_conditional_methods():
    method = vars(Pipeline)["predict"]
    assert private.is_conditional(method)
    assert getattr(method, private.CONDITIONAL_FUNCTION).__qualname__ == "Pipeline.predict"
    assert not private.is_conditional(vars(Pipeline)["fit"])


def check_tasks():
    task, _, _ = delayed(abs)(-1)
    assert type(task) is private.Task
    assert list(inspect.signature(Parallel.__call__).parameters) == ["self", "iterable"]


def check_worker_count():
    assert private.worker_count(Parallel()) == 1
    assert private.worker_count(Parallel(3)) == 3
    with joblib.parallel_config(backend="threading", n_jobs=2):
        assert private.worker_count(Parallel()) == 2


def check_worker_module():
    assert not private.runs_a_task_of_joblib()
    assert joblib.Parallel(2)([joblib.delayed(private.runs_a_task_of_joblib)()]) == [True]


def check_more_parameters():
    models = xgboost.XGBRegressor(eta=0.5), lightgbm.LGBMRegressor(eta=0.5)
    for model, holder in zip(models, private.MORE_PARAMETERS, strict=True):
        assert vars(model)[holder] == {"eta": 0.5}


def check_bookkeeping():
    with config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_output(transform="pandas").set_fit_request(sample_weight=True)
    added = vars(scaler).keys() - vars(StandardScaler()).keys()
    assert added and added <= private.BOOKKEEPING

    class Step(Ridge):
        def fit(self, X, y):
            assert vars(self).keys() - vars(Ridge()).keys() <= private.BOOKKEEPING
            return self

    make_pipeline(Step()).fit(X, y)


def check_compiled_trees():
    first, again, other = (DecisionTreeRegressor(random_state=0).fit(X, target).tree_ for target in (y, y, -y))
    assert contents(first) == contents(again) != contents(other)
    for kind in (KDTree, BallTree):
        queried = kind(X)
        queried.query(X)
        assert contents(queried) == contents(kind(X)) != contents(kind(-X))


def check_compiled_boosters():
    def of_xgboost(target, threads):
        return xgboost.train({"nthread": threads}, xgboost.DMatrix(X, target), 2)

    def of_lightgbm(target, threads):
        return lightgbm.train({"num_threads": threads, "verbose": -1}, lightgbm.Dataset(X, target), 2)

    for train in (of_xgboost, of_lightgbm):
        assert contents(train(y, 1)) == contents(train(y, 2)) != contents(train(-y, 1))


def check_boosters_data():
    assert all(map(private.is_boosters_data, (xgboost.DMatrix(X), xgboost.QuantileDMatrix(X), lightgbm.Dataset(X))))
    assert not private.is_boosters_data(X)


class Own(TransformerMixin, BaseEstimator):
    def __init__(self, gain=2):
        self.gain = gain

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X * self.gain


def what_a_script_sees():
    model = make_pipeline(Own(), Ridge()).fit(X, y)
    signatures = [inspect.getfullargspec(each) for each in (Ridge.__init__, Own.__init__, model[0].fit)]
    signatures += [inspect.signature(each) for each in (model.predict, model[0].transform, Ridge.fit)]
    return pickle.dumps(model), repr(model.get_params()), signatures, hasattr(model, "predict_proba")


def check_a_script_sees_the_same():
    plain = what_a_script_sees()
    with bisect_repro.capture("same.h5"):
        assert what_a_script_sees() == plain
        assert any(name.startswith("sklearn.") for name in patched_names())
    assert patched_names() == []


def outcome(check):
    try:
        check()
    except Exception:
        return traceback.format_exc()
    return "ok"


checks = {name.removeprefix("check_"): each for name, each in globals().items() if name.startswith("check_")}
print(json.dumps({name: outcome(check) for name, check in checks.items()}))
