"""What is known about scikit-learn's methods, parameters and attributes, by their names."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from bisect_repro.trace.notes import OwnSeed

FITTING_METHODS = ("fit", "partial_fit", "fit_transform", "fit_predict", "fit_resample")
METHODS = (
    *FITTING_METHODS,
    "transform",
    "inverse_transform",
    "predict",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
    "score",
    "score_samples",
    "sample",
    "sample_y",
    "kneighbors",
    "kneighbors_graph",
    "radius_neighbors",
    "radius_neighbors_graph",
    "apply",
    "decision_path",
    "predict_joint_log_proba",
    "mahalanobis",
    "aic",
    "bic",
)
# The packages whose public functions are recorded, if they take an estimator, a seed or true labels.
PACKAGES_OF_FUNCTIONS = (
    "sklearn.cluster",
    "sklearn.datasets",
    "sklearn.decomposition",
    "sklearn.feature_selection",
    "sklearn.inspection",
    "sklearn.manifold",
    "sklearn.metrics",
    "sklearn.model_selection",
    "sklearn.utils",
)
# Those whose estimators and functions give a result of their own, even where they predict nothing.
_PACKAGES_OF_MODELS = (
    "sklearn.cluster",
    "sklearn.covariance",
    "sklearn.decomposition",
    "sklearn.manifold",
    "sklearn.neighbors",
    "sklearn.neural_network",
    "umap",
)
BOOSTERS = ("xgboost", "lightgbm")
BOOSTERS_PREDICTIONS = ("predict", "inplace_predict")  # methods of their class Booster
SEED = "random_state"
TRUE_LABELS = frozenset({"y_true", "labels_true"})
DATA_ARGUMENTS = TRUE_LABELS | {
    "X",
    "Y",
    "y",
    "arrays",
    "init_model",  # the booster that a training goes on from
    "xgb_model",
    "data",
    "groups",
    "labels_pred",
    "raw_documents",
    "sample_weight",
    "self",
    "stratify",
    "y_pred",
    "y_score",
}
# These choose how the work is done and reported, and not what it is.
IMPLEMENTATION_PARAMETERS = frozenset(
    {
        "cache_size",
        "copy",
        "copy_X",
        "copy_x",
        "memory",
        "n_jobs",
        "nthread",
        "num_threads",
        "pre_dispatch",
        "verbose",
        "verbosity",
    }
)
TIMING = re.compile(r"(^|_)(time|times|timestamp|elapsed|dur|duration|seconds|secs)(_|$)")

_Parameters = Mapping[str, Any]


def only_predicts(function: str) -> bool:
    return function.rpartition(".")[2] in BOOSTERS_PREDICTIONS


def holds_models(module: str) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in _PACKAGES_OF_MODELS)


def _one_of(name: str, *choices: object) -> Callable[[_Parameters], bool]:
    def holds_one(parameters: _Parameters) -> bool:
        value = parameters.get(name)
        return any(type(value) is type(choice) and value == choice for choice in choices)

    return holds_one


_SHUFFLES = _one_of("shuffle", True)
_RANDOM_SOLVER = _one_of("solver", "sag", "saga", "liblinear")
_RANDOM_SELECTION = _one_of("selection", "random")
# Those that take a seed, and whose results depend on it only with some of their other parameters.
_NEEDS_ITS_SEED: dict[str, Callable[[_Parameters], bool]] = {
    **dict.fromkeys(("KFold", "StratifiedKFold", "GroupKFold", "StratifiedGroupKFold"), _SHUFFLES),
    **dict.fromkeys(("train_test_split", "learning_curve"), _SHUFFLES),
    **dict.fromkeys(("LogisticRegression", "LogisticRegressionCV", "Ridge", "RidgeClassifier"), _RANDOM_SOLVER),
    **dict.fromkeys(("Lasso", "LassoCV", "ElasticNet", "ElasticNetCV"), _RANDOM_SELECTION),
    **dict.fromkeys(("SVC", "NuSVC"), _one_of("probability", True)),
    **dict.fromkeys(("SVR", "NuSVR", "OneClassSVM"), lambda _: False),
    "PCA": _one_of("svd_solver", "auto", "arpack", "randomized"),
    "DummyClassifier": _one_of("strategy", "stratified", "uniform"),
}


def seed_of(name: str, package: str, parameters: _Parameters) -> OwnSeed:
    """What the `random_state` of an estimator, a splitter or a function means for its results."""
    if package == "sklearn" and name in _NEEDS_ITS_SEED and not _NEEDS_ITS_SEED[name](parameters):
        return OwnSeed.UNUSED
    if parameters.get(SEED, 0) is None and package not in BOOSTERS:  # there None stands for a fixed seed
        return OwnSeed.MISSING
    return OwnSeed.GIVEN


def seeds_its_members(parameters: _Parameters) -> bool:
    """Whether these are the parameters of an ensemble that overrides the `random_state` of its base estimator."""
    return SEED in parameters and "n_estimators" in parameters


_FORESTS = frozenset({"RandomForestClassifier", "RandomForestRegressor", "ExtraTreesClassifier", "ExtraTreesRegressor"})


def adds_up_in_jobs(name: str, method: str) -> bool:
    """Whether the threads of `n_jobs` add their results to one array, as each finishes."""
    return name in _FORESTS and method not in FITTING_METHODS


def adds_up_in_openmp(name: str, method: str) -> bool:
    """Whether OpenMP's threads add their partial sums to one total, as each finishes."""
    return name in ("KMeans", "MiniBatchKMeans", "BisectingKMeans") and method in (*FITTING_METHODS, "score")
