"""The facts that can change what NumPy computes, and what to do about each."""

import warnings

import numpy as np

from bisect_repro.recording.advice import SAME_MACHINE, Library, influence
from bisect_repro.recording.machine.environment import describe_environment
from bisect_repro.trace.events import Settings, Tag

INFLUENCES = [
    influence("BLAS threads", "threads", "threadpoolctl.threadpool_limits({})", [Tag.BY_HAND]),
    *(influence(fact, "platform", SAME_MACHINE, [Tag.BY_HAND]) for fact in ("BLAS", "NumPy", "CPU")),
]
_NUMPY = Library("numpy", "import numpy\nimport threadpoolctl")
REMEDIES = {
    "threads": [_NUMPY.recipe("one BLAS thread", "threadpoolctl.threadpool_limits(1)", sets=("BLAS threads", 1))]
}


class Blas:
    def __init__(self) -> None:
        import threadpoolctl

        with warnings.catch_warnings(action="ignore"):  # it warns of libraries that the script has loaded
            self._libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        names = {
            f"{each.internal_api} {each.version} {getattr(each, 'architecture', None) or ''}".strip()
            for each in self._libraries
        }
        self._fixed = (
            ("BLAS", ", ".join(sorted(names)) or None),
            ("NumPy", np.__version__),
            ("CPU", describe_environment()["cpu"]),
        )

    def settings(self) -> Settings:
        return (("BLAS threads", max((each.num_threads or 0 for each in self._libraries), default=None)), *self._fixed)
