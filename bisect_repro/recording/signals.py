"""Python runs a signal's handler in the middle of whatever is running, our hooks included."""

import traceback
from collections.abc import Iterable
from itertools import pairwise
from types import FrameType


def is_handler(frame: FrameType) -> bool:
    """A handler is given a number and the frame that it interrupted. It may have uninstalled itself since."""
    code, local = frame.f_code, frame.f_locals
    named = [local.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]]
    given = [each for value in named for each in (value if type(value) is tuple else (value,))]
    return any(type(number) is int and after is frame.f_back for number, after in pairwise(given)) and bool(
        frame.f_back
    )


def any_handler(frames: Iterable[tuple[FrameType, int]]) -> bool:
    return any(is_handler(frame) for frame, _ in frames)


def pass_on_if_theirs(error: Exception) -> None:
    """What a handler raises, as for a time limit or pre-emption, is meant for the script."""
    if any_handler(traceback.walk_tb(error.__traceback__)):
        raise error
