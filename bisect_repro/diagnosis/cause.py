"""The table of causes, and all that is fixed about each."""

from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    """Each has a module of its name in `causes`.

    Of causes that have equal support, the report leads with the one that is higher here and names the others. The
    higher ones change a result whenever they are present, and the lower ones only sometimes.
    """

    RNG = "rng"
    CORRUPTION = "corruption"
    COLLECTIVE = "collective"
    UNINITIALIZED = "uninitialized"
    CONFIG = "config"
    STATE_REUSE = "state-reuse"
    HASH_ORDER = "hash-order"
    ATOMIC_REDUCTION = "atomic-reduction"
    PRECISION = "precision"
    KERNEL_CHOICE = "kernel-choice"
    PLATFORM = "platform"
    CUDNN_ALGORITHM = "cudnn-algorithm"
    THREADS = "threads"
    DATA = "data"
    CONTROL_FLOW = "control-flow"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class CauseInfo:
    name: Cause
    title: str  # as the subject of a sentence
    only_rounds: bool = False  # so it cannot explain a large error
    rounds_like: str = ""  # a type whose rounding it can reach even in tensors of a finer one
    may_follow: bool = False  # an earlier difference can produce the same signs

    @property
    def page(self) -> str:
        return f"docs/causes.md#{self.name}"
