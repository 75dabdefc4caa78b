"""Makes the draws at some lines come out low or high, so that a branch which they seldom take is taken."""

from collections import Counter
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from bisect_repro.recording.core.stacks import Stacks

_TRIES = 200
_MOST_PER_LINE = 100  # a loop that draws until it is lucky must end


class Extremes:
    def __init__(self, stacks: Stacks, low_at: Iterable[tuple[str, int]], high_at: Iterable[tuple[str, int]]) -> None:
        self._stacks = stacks
        self._picks: dict[tuple[str, int], Any] = dict.fromkeys(low_at, min) | dict.fromkeys(high_at, max)
        self._draws: Counter[tuple[str, int]] = Counter()

    def draw(self, caller: FrameType | None, draw: Callable[[], Any]) -> Any:
        """The least or the greatest of many draws, which is a number that one draw could have given."""
        first = draw()
        if caller is None or not isinstance(first, int | float):
            return first
        line = caller.f_code.co_filename.removeprefix(self._stacks.folder), caller.f_lineno
        if line not in self._picks or self._draws[line] >= _MOST_PER_LINE:
            return first
        self._draws[line] += 1
        others = (draw() for _ in range(_TRIES))
        return self._picks[line]([first, *(other for other in others if isinstance(other, int | float))])
