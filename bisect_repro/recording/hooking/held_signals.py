"""Keeps a signal's handler out of a moment that only the recording makes long.

A call that is given donated buffers uses them up. Until the script has stored the result, a handler finds no weights
to save, and the recording waits for that result and digests it. A signal that comes then is held. It is sent again at
`release_signals`, or a moment after the hold has ended.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in Python code, in which a handler could run
import _thread
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_ENDING = [getattr(signal, name) for name in ("SIGALRM", "SIGUSR1", "SIGTERM", "SIGINT") if hasattr(signal, name)]
_TIME_TO_STORE_THE_RESULT = 0.05  # seconds
_handlers: dict[int, Any] = {}  # the script's own, while ours stands in for them
_held: list[int] = []


def hold_signals() -> None:
    """Stand in for the script's handlers until `stop_holding`."""
    if threading.current_thread() is not threading.main_thread():
        return
    for number in _ENDING:
        handler = _signal.getsignal(number)
        if handler is not _hold and _acts_at_once(handler):
            _handlers[number] = handler
            _signal.signal(number, _hold)


def stop_holding() -> None:
    """Give the script its handlers back. Call it last: all that follows is time in which they find no weights."""
    if not _handlers or threading.current_thread() is not threading.main_thread():
        return
    for number, handler in _handlers.items():
        try:
            _signal.signal(number, handler)
        except KeyboardInterrupt:
            if handler is not _signal.default_int_handler:
                raise
            # It came during that very system call. Python's own handler has done nothing but raise, so it can wait.
            _signal.signal(number, handler)
            _send_later(number)
    _handlers.clear()


@contextmanager
def holding_signals() -> Iterator[None]:
    try:
        hold_signals()
        yield
    finally:
        stop_holding()


def release_signals() -> None:
    """Send the held signals again, now that the script has its result."""
    while _held:
        try:
            number = _held.pop()
        except IndexError:  # the other thread has taken it
            return
        os.kill(os.getpid(), number)


def _hold(number: int, frame: FrameType | None) -> None:
    if number in _held:  # the user insists, and the call may hang
        _held.remove(number)
        _handlers[number](number, frame)
    else:
        _send_later(number)


def _send_later(number: int) -> None:
    _held.append(number)
    # Unlike a `Thread`, this takes no lock that the interrupted code could have.
    _thread.start_new_thread(_release_after_the_hold, (number,))


def _release_after_the_hold(number: int) -> None:
    while _signal.getsignal(number) is _hold and number in _held:
        time.sleep(_TIME_TO_STORE_THE_RESULT / 10)
    time.sleep(_TIME_TO_STORE_THE_RESULT)
    release_signals()


def _acts_at_once(handler: object) -> bool:
    """An event loop learns of a signal through a pipe, and would learn of a held one twice."""
    return callable(handler) and not str(getattr(handler, "__module__", "")).startswith(("asyncio", "uvloop"))
