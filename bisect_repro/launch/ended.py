"""What is known of a command once it has ended."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bisect_repro.launch.taps import Log


class Ended(NamedTuple):
    """How a command ended, and where its output is."""

    command: Sequence[str]
    status: int  # the exit status, or minus the signal
    logs: list[Log]
    written: Mapping[str, str] | None = None  # if it had a private view: where each file lies, by its path there
    signals: Sequence[int] = ()  # with which it was asked to end


@dataclass(frozen=True)
class Captured:
    status: int  # the exit status, or minus the signal
    files: list[Path]  # one for each process that trained, the main one first
    problem: str  # why there is none
    steps: int = 0
    events: int = 0
    was_interrupted: bool = False


def describe_status(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    return f"it was killed by {signal.Signals(-status).name if -status in set(signal.Signals) else f'signal {-status}'}"
