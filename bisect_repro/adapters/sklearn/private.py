"""Every private name of scikit-learn, joblib, XGBoost and LightGBM that the adapter uses."""

import traceback
from collections.abc import Iterator
from typing import Any

from sklearn.utils._available_if import _AvailableIfDescriptor
from sklearn.utils._metadata_requests import _MetadataRequester
from sklearn.utils._set_output import _SetOutputMixin
from sklearn.utils.parallel import _FuncWrapper

from bisect_repro.recording.objects.inert import is_a, stored_attribute

# Every estimator and splitter derives from one of these, and each changes a subclass as it is defined.
BASES: tuple[type, ...] = (_MetadataRequester, _SetOutputMixin)
ConditionalMethod: type = _AvailableIfDescriptor
CONDITIONAL_FUNCTION = "fn"  # the attribute in which a conditional method keeps its function
Task: type = _FuncWrapper  # what scikit-learn hands to a worker of joblib
MORE_PARAMETERS = ("kwargs", "_other_params")  # the dicts in which XGBoost and LightGBM keep further parameters
# Attributes that say how an estimator is to be called, and nothing of what it has learned.
BOOKKEEPING = frozenset({"_metadata_request", "_parent_callback_ctx", "_sklearn_output_config", "_skl_callbacks"})

_WORKER_MODULE = "joblib.externals.loky.process_executor"
_BOOSTERS_DATA = {("xgboost.core", "DMatrix"), ("lightgbm.basic", "Dataset")}
_TREE = "sklearn.tree._tree"
_SEARCH_TREES = ("sklearn.neighbors._kd_tree", "sklearn.neighbors._ball_tree")


def worker_count(parallel: Any) -> int:
    """How many workers a `Parallel` will use. With one, it runs its tasks in the calling thread."""
    return int(parallel._effective_n_jobs())


def compiled_contents(value: Any) -> Iterator[Any]:
    """What an object holds in compiled code, where no `__dict__` shows it. Nothing for any other object."""
    module = type(value).__module__
    if module == _TREE and type(value).__name__ == "Tree":
        state = value.__getstate__()
        yield state["nodes"]
        yield state["values"]
    elif module in _SEARCH_TREES:
        # The rest of its state counts the queries, which threads do in no fixed order.
        data, order, *_ = value.get_arrays()
        yield data
        yield order
    elif module == "xgboost.core" and type(value).__name__ == "Booster":
        yield bytes(value.save_raw())
    elif module == "lightgbm.basic" and type(value).__name__ == "Booster":
        trees, _, _ = value.model_to_string(num_iteration=-1).partition("\nparameters:")
        yield trees


def is_boosters_data(value: object) -> bool:
    return any((kind.__module__, kind.__name__) in _BOOSTERS_DATA for kind in type(value).__mro__)


def runs_a_task_of_joblib() -> bool:
    return any(frame.f_globals.get("__name__") == _WORKER_MODULE for frame, _ in traceback.walk_stack(None))


def is_conditional(method: object) -> bool:
    return is_a(method, ConditionalMethod) and callable(stored_attribute(method, CONDITIONAL_FUNCTION))
