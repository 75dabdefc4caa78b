"""Decides which tensors are folded beside their sketch, so that runs which cut them differently can be compared."""

import math

from bisect_repro.recording.core.steps import Steps
from bisect_repro.recording.core.values import Keep
from bisect_repro.trace.events import Holds, Slot
from bisect_repro.trace.fold import can_be_folded, folded_shape, kept_axes
from bisect_repro.trace.layout import Clock

_MOST_UPDATES = 4  # a wrong layout shows at once, and the last weights vouch for the other steps
_ROOM = 2**25  # bytes
_LEAST_CHARGE = 2**8
_OF_WEIGHTS = (Holds.PARAMETER, Holds.BUFFER, Holds.GRADIENT)


class Folds:
    def __init__(self, steps: Steps, budget: int) -> None:
        """With no budget for values, no activation is folded either, since that tells something of each row."""
        self._steps = steps
        self._folds_activations = budget > 0
        self._updates: set[int] = set()
        self._left = _ROOM

    def wants(self, slot: Slot, what: Keep) -> bool:
        """For a tensor whose values are not kept."""
        steps = self._steps
        if steps.clock is Clock.UPDATES and steps.number not in self._updates and len(self._updates) >= _MOST_UPDATES:
            return False
        is_an_activation = what in (Keep.VALUES, Keep.GRAFT) and not slot.holds and self._folds_activations
        if not ((is_an_activation or slot.holds in _OF_WEIGHTS) and can_be_folded(slot)):
            return False
        size = max(4 * math.prod(folded_shape(slot.shape, kept_axes(slot))), _LEAST_CHARGE)
        if is_an_activation and size > self._left:
            return False
        self._left -= size
        if steps.clock is Clock.UPDATES and what is Keep.VALUES:
            self._updates.add(steps.number)
        return self._left > -_ROOM
