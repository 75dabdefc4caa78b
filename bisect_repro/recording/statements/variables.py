"""Reads the variables of a running frame, and leaves the frame as it was."""

import ctypes
import inspect
import sys
from collections import ChainMap
from collections.abc import Mapping
from types import CodeType, FrameType, MethodType, ModuleType
from typing import Any, NamedTuple

from bisect_repro.recording.objects.inert import is_a, stored_attribute
from bisect_repro.recording.statements.outline import Path

# Before Python 3.13, a function's `f_locals` is the very dict that `locals()` returns.
_SHARES_ITS_DICT = sys.version_info < (3, 13)
_USE_THAT_DICT = frozenset({"locals", "vars", "exec", "eval"})


class Found(NamedTuple):
    name: str  # as much of the path as is stored, as opposed to computed by a property
    value: Any
    holder: Any  # the variable with which the path begins


def can_be_read(code: CodeType) -> bool:
    """Whether reading this code's variables is sure to change nothing."""
    is_a_function = code.co_flags & inspect.CO_OPTIMIZED
    return not (_SHARES_ITS_DICT and is_a_function) or _USE_THAT_DICT.isdisjoint(code.co_names)


def variables_of(frame: FrameType) -> Mapping[str, Any]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return ChainMap(frame.f_locals, frame.f_globals) if type(frame.f_locals) is dict else frame.f_globals
    stored = frame.f_locals
    copy = dict(stored)
    if _SHARES_ITS_DICT:
        # The dict would keep deleted variables alive. Python would also write it back into the frame after a trace
        # function, and so undo what another thread has done to a shared variable. This writes back an empty one.
        stored.clear()
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return ChainMap(copy, frame.f_globals)


def find(path: Path, variables: Mapping[str, Any]) -> Found | None:
    """Follow a path for as long as its attributes are stored. None if its variable is not set."""
    if path[0] not in variables:
        return None
    holder = value = variables[path[0]]
    length = 1
    for name in path[1:]:
        part = vars(value).get(name) if is_a(value, (ModuleType, type)) else stored_attribute(value, name)
        if part is None:
            break
        value, length = part, length + 1
    if type(value) is MethodType:
        value = value.__self__
    return Found(".".join(path[:length]), value, holder)
