"""One way in which two runs' outputs differ, and how much it weighs."""

import math
import re
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from bisect_repro.comparison.output.tokens import Looks, Token
from bisect_repro.trace.output import Maker, Origin, Timing

_SMALLEST_SHARE = 1e-2  # of the relative limit. Numbers that are closer than that are noise around zero
_DECIMALS = re.compile(r"\.(\d+)(?:[eE]([-+]?\d+))?")


class Weight(IntEnum):
    SURROUNDINGS = auto()
    LISTED = auto()  # text in a tolerant comparison
    TIME = auto()
    TRACED_TIME = auto()
    EXTRA = auto()  # only one run has it
    UNCLEAR = auto()  # a time or a result
    LOST = auto()  # a baseline has it, and the run does not
    UNREAD = auto()
    RESULT = auto()


@dataclass(frozen=True, kw_only=True)
class Difference:
    weight: Weight
    origin: Origin
    step: int
    file: str  # empty for what was printed
    part: str = ""  # the member or the column
    a: str | None  # None if the run lacks it
    b: str | None
    line_a: str = ""  # the whole line that holds the value
    line_b: str = ""
    spot: str  # names this value in every run of the program
    order: int = 0
    saved_as: int | None = None
    is_reordered: bool = False
    could_be_a_time: bool = False  # by its value alone


class Limit(NamedTuple):
    """How far apart two numbers may be in a tolerant comparison."""

    rtol: float
    atol: float | None = None

    def allows(self, distance: float, size: float) -> bool:
        atol = self.rtol * _SMALLEST_SHARE if self.atol is None else self.atol
        return distance <= atol + self.rtol * size

    def allows_printed(self, a: Token, b: Token) -> bool:
        """Two numbers that are all but equal can be rounded to either side of their last digit."""
        assert a.number is not None and b.number is not None
        distance = abs(a.number - b.number) - 1.001 * min(last_digit(a.text), last_digit(b.text))
        return self.allows(distance, max(abs(a.number), abs(b.number)))


def last_digit(text: str) -> float:
    """What one in a printed number's last place is worth. Nothing for a count, or for as few places as 0.5 has."""
    decimals = _DECIMALS.search(text)
    if decimals is None or len(decimals[1]) < 2:
        return 0.0
    return math.pow(10, min(int(decimals[2] or 0), 300) - len(decimals[1]))


@dataclass(frozen=True)
class Terms:
    """What two runs have in common, which decides what a difference in their output means."""

    limit: Limit | None = None
    is_same_program: bool = True  # the same source and the same command, and neither run failed on the way
    is_resumed: bool = False
    has_ranks: bool = False
    saves_were_measured: bool = False  # by the tolerant comparison of the events, which knows each tensor's dtype
    settings: tuple[frozenset[str], frozenset[str]] = (
        frozenset(),
        frozenset(),
    )  # the words in which the commands differ
    facts: frozenset[tuple[str, str]] = frozenset()  # about the machines, as each run has them
    leftovers: frozenset[str] = field(default_factory=frozenset)  # the files that one run read and the other wrote

    def is_a_setting(self, a: str, b: str, label: str) -> bool:
        """Whether two values only repeat how the commands or the machines differ."""
        only_a, only_b = self.settings
        is_named = re.split(r"[ .]", label)[-1] in only_a | only_b and "." not in a + b
        return a in only_a or b in only_b or is_named or (a, b) in self.facts


def weigh(looks: Looks, origin: Origin) -> Weight:
    """The weight of one value that differs."""
    if looks <= Looks.TRACED_TIME:
        return Weight[looks.name]
    if origin.is_concurrent or origin.timing is Timing.DECIDES:
        return Weight.UNCLEAR
    if origin.maker is Maker.USER and origin.timing is Timing.NONE:
        return Weight.RESULT
    return Weight.RESULT if looks is Looks.RESULT else Weight.UNCLEAR
