"""Notes the ops that make a NaN or an infinity out of numbers that have none. Ops keep no values to show it later."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from bisect_repro.adapters.pytorch.memory.layouts import Layout
from bisect_repro.adapters.pytorch.memory.tensors import shared_array, to_array
from bisect_repro.adapters.pytorch.ops.catalog import OpInfo
from bisect_repro.adapters.pytorch.ops.op_events import named_results
from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.trace.arrays import all_finite
from bisect_repro.trace.notes import MadeNotFinite

_MOST_NOTES = 1_000  # of each sort. A mask may make harmless infinities at every step


class Worst(IntEnum):
    FINITE = 0
    INFINITY = 1
    NAN = 2


class NotFinite:
    """For the ops that `can_leave_the_range`. On a GPU it would have to wait for each, and so looks at none."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._noted: Counter[Worst] = Counter()

    def after(self, info: OpInfo, args: tuple[Any, ...], result: Any) -> None:
        """The op is the last event. One that works in place has lost what its first argument held."""
        made = _worst_in(value for _, value in named_results(result)[:1])
        if made and self._noted[made] < _MOST_NOTES and made > _worst_in(args[info.updates :]):
            self._noted[made] += 1
            self._recorder.note(MadeNotFinite(self._recorder.writer.count - 1, is_nan=made is Worst.NAN))


def is_finite(tensor: torch.Tensor, layout: Layout) -> bool:
    """For a tensor that has just been digested, and whose layout `is_array`."""
    return all_finite(shared_array(tensor, layout))


def _worst_in(values: Iterable[Any]) -> Worst:
    worst = Worst.FINITE
    for value in values:
        is_readable = isinstance(value, torch.Tensor) and value.is_cpu and value.is_floating_point()
        array = to_array(value) if is_readable else None
        if array is not None and not all_finite(array):
            worst = max(worst, Worst.NAN if np.isnan(array).any() else Worst.INFINITY)
    return worst
