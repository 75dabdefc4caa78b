"""Tells a time, a speed or the memory in use from a result, by what it is called and by whether it fits the run."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from bisect_repro.trace.secrets.names import words_of


class Quantity(Enum):
    DURATION = auto()  # it cannot be much longer than the run
    RESOURCE = auto()  # a speed, a forecast or memory, which can be of any size
    RESULT = auto()


def _table(quantity: Quantity, words: str) -> dict[str, Quantity]:
    return dict.fromkeys(words.split(), quantity)


_WORDS = (
    _table(Quantity.DURATION, "time times timing timings timer elapsed duration durations took runtime walltime wall")
    | _table(
        Quantity.DURATION,
        "latency latencies tottime cumtime percall overhead seconds secs sec millis milliseconds ms ns us minutes",
    )
    | _table(Quantity.RESOURCE, "eta remaining speed speedup throughput fps sps qps ips tps tflops mfu second")
    | _table(Quantity.RESOURCE, "mem memory ram rss maxrss vram allocated reserved util utilization")
    | _table(Quantity.RESULT, "loss losses acc accuracy error err score scores mse mae rmse auc precision recall")
    | _table(Quantity.RESULT, "reward return perplexity ppl result weight weights bias embed embedding prediction")
    | _table(Quantity.RESULT, "predictions predicted pred steps step norm series")
    | _table(Quantity.RESULT, "checksum digest fingerprint md5 sha256 crc")
)
SECONDS_IN = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "μs": 1e-6,
    "ms": 1e-3,
    "msec": 1e-3,
    "millis": 1e-3,
    "milliseconds": 1e-3,
}
SECONDS_IN |= dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0)
SECONDS_IN |= dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0)
SECONDS_IN |= dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0)
_PER = re.compile(r"(?i)[\s_.]per[\s_.]?(?!s(?:ec|econd)?\b)\w+|/\s*(?:step|it|batch)\w*")
_A_SPEED = re.compile(r"(?i)(?:per[\s_]?|/\s*)(?:s|sec|second)\b")
_BAR = re.compile(r"[█━▏▎▍▌▋▊▉]|\d%\||\[=*>?\.*\] |\d(?:it/s|s/it)\b|\?it/s")
_CLOCK_UNITS = (1, 1e3, 1e6, 1e9)  # in a second
_OVERLAP = 16  # how often a sum of times, as over workers, can count each second
_SLACK = 3600  # seconds, for a time that another machine gives


@lru_cache(maxsize=2**12)
def quantity_of(label: str) -> Quantity | None:
    """What a name, or the words before a number, say that it is. The last word that says anything decides."""
    if _A_SPEED.search(label):
        return Quantity.RESOURCE
    words = words_of(_PER.sub("", label))
    if words[-1:] in (["step"], ["steps"]) and words[0] == "time" and len(words) > 2:
        return Quantity.DURATION  # as in "time for this step", and not "time step"
    return next((_WORDS[word] for word in reversed(words) if word in _WORDS), None)


def is_an_address(number: float) -> bool:
    """Whether a number could be what `id` gives."""
    return 2**46 <= number < 2**48 and number % 8 == 0


def is_progress_bar(line: str) -> bool:
    return _BAR.search(line) is not None


class Period(NamedTuple):
    """When a run was running, in seconds since 1970."""

    started: float
    ended: float

    def holds(self, number: float) -> bool:
        """Whether a number is a reading of the clock during the run."""
        return any(self.started - _SLACK <= number / unit <= self.ended + _SLACK for unit in _CLOCK_UNITS)

    def could_last(self, seconds: float) -> bool:
        return 0 <= seconds <= _OVERLAP * max(self.ended - self.started, 1)

    def explains(self, label: str, low: float, high: float) -> bool:
        """Whether numbers within these bounds are times or resources of this run."""
        if self.holds(low) and self.holds(high):
            return True
        quantity = quantity_of(label)
        if quantity is Quantity.DURATION:
            units = [SECONDS_IN[word] for word in words_of(label) if len(word) > 1 and word in SECONDS_IN]
            unit = min(units, default=1.0)
            return low >= 0 and self.could_last(high * unit)
        return quantity is Quantity.RESOURCE and low >= 0
