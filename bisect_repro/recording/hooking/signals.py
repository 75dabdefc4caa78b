"""Python runs a signal's handler in the middle of whatever is running, our hooks included."""

import _signal  # type: ignore[import-not-found]  # built in, so it cannot displace a signal.py of the script's
import inspect
import traceback
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from types import FrameType


def is_handler(frame: FrameType) -> bool:
    """Whether a frame is that of a signal handler.

    A handler is given a number and the frame that it interrupted. It may have uninstalled itself since.
    """
    code, local = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)]
    if any(name not in local for name in names):  # it has deleted the arguments that it does not use
        return any(_code_of(_signal.getsignal(number)) is code for number in _signal.valid_signals())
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
