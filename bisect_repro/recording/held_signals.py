"""Keeps a signal's handler out of a moment that only the recording makes long."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGALRM") if hasattr(signal, name)]
_LONGEST_HOLD = 0.05  # seconds
_held: list[int] = []


@contextmanager
def holding_signals() -> Iterator[None]:
    """For a call that uses up its inputs, and our look at its result. A handler could then save neither.

    The signal comes again at `release_signals`, or a moment later, when the script has the result.
    """
    numbers = _ENDING if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {
        number: handler for number in numbers if _acts_at_once(handler := signal.getsignal(number))
    }

    def hold(number: int, frame: FrameType | None) -> None:
        if number not in _held:
            _held.append(number)
        else:  # the user insists, and the call may hang
            _held.remove(number)
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if _held:
            threading.Timer(_LONGEST_HOLD, release_signals).start()


def _acts_at_once(handler: object) -> bool:
    """An event loop learns of a signal through a pipe, and would learn of a held one twice."""
    return callable(handler) and not str(getattr(handler, "__module__", "")).startswith(("asyncio", "uvloop"))


def release_signals() -> None:
    while _held:
        try:
            number = _held.pop()
        except IndexError:  # the timer's thread has taken it
            return
        os.kill(os.getpid(), number)
