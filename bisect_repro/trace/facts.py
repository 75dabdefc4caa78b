"""The settings that an adapter may record and that the diagnosis knows the meaning of.

Any other setting is known to the diagnosis only through the adapter's advice.
"""

from enum import StrEnum


class Fact(StrEnum):
    """The name of a setting of a site, or of an entry of the environment."""

    MODE = "mode"  # a `Mode`
    GRAD_MODE = "grad mode"
    AUTOCAST = "autocast"
    QUANTISED = "quantised"  # the ops on integers that a layer is made of, where its ops are not recorded
    THREADS = "threads"
    STREAM = "stream"  # the number of a GPU's stream, if that is not the default one
    BACKEND = "backend"  # the library that really ran the op
    DETERMINISTIC_ALGORITHMS = "deterministic algorithms"  # "on", "off" or "warn only"
    CUDNN_BENCHMARK = "cudnn.benchmark"
    CUDNN_DETERMINISTIC = "cudnn.deterministic"
    AUTOTUNER = "autotuner"  # what can choose this work's GPU kernels by timing them
    AUTOTUNED = "autotuned"  # a `Tuned`: the ops for which it does
    LABELS = "labels"  # the entries of an optimizer's groups that its update does not read, one to a line

    PROGRAM = "program"  # the digest of a compiled call's outline
    FUSED = "jit_compile"  # whether a compiler fused the call's graph
    GRAPH_TYPES = "graph types"
    GRAPH_OPS = "graph ops"
    GRAPH_CONSTANTS = "graph constants"
    GENERATED_CODE = "generated code"  # the digest of a kernel that a compiler wrote
    FUSED_LINES = "fused lines"  # every line that such a kernel computes, if there are several
    AT_A_GRAPH_BREAK = "at a graph break"
    OWN_DRAWS = "compiler's random numbers"  # a compiled call draws otherwise than its ops would
    RACING_OP = "racing op"  # an op inside a compiled call that can race

    ESTIMATORS = "estimators"  # the number of the note that lists who takes part in a call
    PACKAGE = "package"  # the one that defines the estimator, unless the user does
    WORKERS = "workers"  # how many threads or processes ran parts of a call that were not recorded
    THREADS_FROM = "threads from"  # what makes a race that has a fix of its own, such as a setting

    PARALLEL_DRAW = "parallel draw"  # a random op that a data pipeline runs from several threads
    ORDERED = "deterministic"  # False if a data pipeline yields its elements as they finish

    STRING_HASH = "string hash"
    HASH_SEED = "PYTHONHASHSEED"


class Mode(StrEnum):
    TRAIN = "train"
    EVAL = "eval"


class Tuned(StrEnum):
    NOTHING = "nothing"
    MATRIX_PRODUCTS = "matrix products"
    CONVOLUTIONS = "convolutions"  # and perhaps matrix products


class Argument(StrEnum):
    """The name of an argument that means the same in every framework."""

    SEED = "seed"
    RANDOM_STATE = "random_state"
    CLASS = "class"  # of an estimator
    GENERATOR = "generator"  # of a seed event
    PRECISION = "precision"
