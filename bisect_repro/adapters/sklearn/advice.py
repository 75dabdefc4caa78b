"""What the capture tells a reader about scikit-learn: the settings that change its numbers, and their fixes."""

from bisect_repro.recording.advice import SAME_MACHINE, Library, influence
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Tag
from bisect_repro.trace.notes import AdviceNote

JOBS = "n_jobs"
OPENMP = "OpenMP threads"
BLAS_THREADS = "BLAS threads"

_REACH = [Tag.ESTIMATOR]
_POOLS = Library("sklearn", "import sklearn\nimport threadpoolctl")
_JOBLIB = Library("sklearn", "import joblib")
_ONE_OPENMP_THREAD = 'threadpoolctl.threadpool_limits(1, "openmp")'

ADVICE = AdviceNote(
    influences=[
        _POOLS.switch(BLAS_THREADS, "threads", 'threadpoolctl.threadpool_limits({}, "blas")', _REACH),
        _POOLS.switch(OPENMP, "threads", 'threadpoolctl.threadpool_limits({}, "openmp")', _REACH),
        influence(JOBS, "threads", "Give n_jobs the same value in both runs.", _REACH),
        *(influence(fact, "platform", SAME_MACHINE, _REACH) for fact in ("BLAS", "CPU")),
    ],
    fixes={
        Topic.RACE.about(JOBS): ["Call set_params(n_jobs=1) on the forest after its fit, before it predicts."],
        Topic.RACE.about(OPENMP): [_ONE_OPENMP_THREAD],
    },
    remedies_for={
        Topic.RACE.about(JOBS): [_JOBLIB.recipe("no parallel jobs", 'joblib.parallel_config(backend="sequential")')],
        Topic.RACE.about(OPENMP): [_POOLS.recipe("one OpenMP thread", _ONE_OPENMP_THREAD, sets=(OPENMP, 1))],
    },
)
