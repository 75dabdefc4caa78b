"""Decides at which calls each thread pauses.

Some traps are *late*: they are far more frequent than the rest, and of no interest until the run has changed something.
A filter cannot be taken off again, and they are often needed only for a moment, as for a temporary file. So at first
the threads *step*, which is to pause at every call. Once that has gone on for long, each gets a second filter.
"""

from enum import Enum, auto

_STEPS_BEFORE_A_FILTER = 500


class Filter(Enum):
    NONE = auto()  # the system allows none
    WITHOUT_LATE_TRAPS = auto()
    WHOLE = auto()


class Pacing:
    def __init__(self, *, is_filtered: bool, needs_late_traps: bool) -> None:
        self.needs_late_traps = needs_late_traps
        self._first = Filter.WITHOUT_LATE_TRAPS if is_filtered else Filter.NONE
        self._filters: dict[int, Filter] = {}
        self._steps_taken = 0

    @property
    def is_settled(self) -> bool:
        """Whether the late traps are on for good."""
        return self._steps_taken > _STEPS_BEFORE_A_FILTER

    def count_step(self) -> None:
        if self.needs_late_traps:
            self._steps_taken += 1

    def steps(self, thread: int) -> bool:
        if self.needs_late_traps:
            return self._filter_of(thread) is not Filter.WHOLE
        return self._filter_of(thread) is Filter.NONE

    def lacks_late_traps(self, thread: int) -> bool:
        """Whether a thread has a filter that lets those calls pass."""
        return self._filter_of(thread) is Filter.WITHOUT_LATE_TRAPS

    def added_filter(self, thread: int, worked: bool) -> None:
        self._filters[thread] = Filter.WHOLE if worked else Filter.NONE

    def made_child(self, parent: int, child: int) -> None:
        """The child has its parent's filters. If we hear of the child first, it merely gets one twice."""
        self._filters.setdefault(child, self._filter_of(parent))

    def changed_id(self, former: int, thread: int) -> None:
        self._filters[thread] = self._filters.pop(former, self._first)

    def ended(self, thread: int) -> None:
        self._filters.pop(thread, None)

    def _filter_of(self, thread: int) -> Filter:
        return self._filters.get(thread, self._first)
