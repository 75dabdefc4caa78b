"""Python runs a signal's handler in the middle of whatever is running, our hooks included."""

import inspect
import os
import signal
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import FrameType

_ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGALRM") if hasattr(signal, name)]
_LONGEST_HOLD = 0.05  # seconds
_held: list[int] = []


def is_handler(frame: FrameType) -> bool:
    """A handler is given a number and the frame that it interrupted. It may have uninstalled itself since."""
    code, local = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)]
    if any(name not in local for name in names):  # it has deleted the arguments that it does not use
        return any(_code_of(signal.getsignal(number)) is code for number in signal.valid_signals())
    given = [each for name in names for each in (local[name] if type(local[name]) is tuple else (local[name],))]
    return bool(frame.f_back) and any(type(number) is int and at is frame.f_back for number, at in pairwise(given))


def _code_of(handler: object) -> object:
    function = handler.func if isinstance(handler, partial) else handler
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def any_handler(frames: Iterable[tuple[FrameType, int]]) -> bool:
    return any(is_handler(frame) for frame, _ in frames)


def pass_on_if_theirs(error: Exception) -> None:
    """What a handler raises, as for a time limit or pre-emption, is meant for the script."""
    if any_handler(traceback.walk_tb(error.__traceback__)):
        raise error


@contextmanager
def holding_signals() -> Iterator[None]:
    """For a look at the result of a call that has used up its inputs. A handler could then save neither.

    The signal comes again at `release_signals`, or a moment later, when the script has the result.
    """
    numbers = _ENDING if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}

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


def release_signals() -> None:
    while _held:
        try:
            number = _held.pop()
        except IndexError:  # the timer's thread has taken it
            return
        os.kill(os.getpid(), number)
