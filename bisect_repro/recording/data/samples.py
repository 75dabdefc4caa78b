"""Digests of a data set's samples, and of what the functions that make them return."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from bisect_repro.recording.core.stacks import Owner, Stacks
from bisect_repro.recording.objects.inert import Classes, is_a
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.events import Stack
from bisect_repro.trace.notes import Stage

_PLAIN = Classes(int, float, bool, str, bytes)
_TEXT = Classes(str, bytes)
_SHORT = 2**32  # digests of samples only point at a difference that a batch's full digest has shown
_CALLED_OBJECT = ("__call__", "forward")

# A profile function slows all Python down, so it is on for the first samples of a pass only.
_MAX_STAGES = 128
_MAX_RETURNS = 5_000


class SampleDigests:
    def __init__(self, is_tensor: Callable[[Any], bool], digest_tensor: Callable[[Any], int]) -> None:
        self._is_tensor = is_tensor
        self._digest_tensor = digest_tensor

    def of(self, sample: Any) -> tuple[int, int]:
        """One digest of its numbers and one of its text, which often holds a path or an id that does not matter."""
        numbers, text = xxh3_64(), xxh3_64()
        for _, part in leaves(sample, "", self._is_part):
            if (digest := self._of_array(part)) is not None:
                numbers.update(digest.to_bytes(8))
            else:
                is_text = type(part) in _TEXT or (type(part) is list and type(part[0]) in _TEXT)
                (text if is_text else numbers).update(ascii(part).encode())
        if numbers.intdigest() == text.intdigest():  # both are empty: it is an object whose parts cannot be seen
            return 0, 0
        return numbers.intdigest() % _SHORT, text.intdigest() % _SHORT

    def of_arrays(self, value: Any) -> int | None:
        """None if it holds no array, image or list of numbers."""
        parts = [part for _, part in leaves(value, "", self._is_part) if type(part) not in _PLAIN]
        return self.of(parts)[0] if parts else None

    def _is_part(self, value: Any) -> bool:
        kind = type(value)
        if kind is list:
            return bool(value) and _PLAIN.hold_all(value)
        return kind in _PLAIN or self._is_array(value)

    def _is_array(self, value: Any) -> bool:
        return is_a(value, (np.ndarray, np.generic)) or _is_loaded_image(value) or self._is_tensor(value)

    def _of_array(self, value: Any) -> int | None:
        if is_a(value, (np.ndarray, np.generic)):
            array = np.asarray(value)
            return 0 if array.dtype.hasobject else xxh3_64_intdigest(array.tobytes())
        if _is_loaded_image(value):
            return xxh3_64_intdigest(value.tobytes())
        return self._digest_tensor(value) if self._is_tensor(value) else None


def _is_loaded_image(value: Any) -> bool:
    """Reading one of Pillow's before it is loaded would take away the script's chance to load a draft of it."""
    image = sys.modules.get("PIL.Image")
    return image is not None and is_a(value, image.Image) and not vars(value).get("tile")


class Stages:
    """What the user's functions and a library's transforms return while the first samples of a pass are made."""

    def __init__(self, stacks: Stacks, digests: SampleDigests) -> None:
        self._stacks = stacks
        self._digests = digests
        self._noted: list[Stage] = []
        self._sample = 0
        self._stages = 0
        self._returns = 0
        self._profile: Callable[..., None] | None = None

    @property
    def has_room(self) -> bool:
        return self._stages < _MAX_STAGES and self._returns < _MAX_RETURNS

    def start(self, profile: Callable[..., None]) -> None:
        self._sample, self._profile = 0, profile
        sys.setprofile(profile)

    def stop(self) -> None:
        if self._profile is not None and sys.getprofile() is self._profile:
            sys.setprofile(None)
        self._profile = None

    def take(self) -> list[Stage]:
        noted, self._noted = self._noted, []
        return noted

    def returned(self, frame: FrameType, value: Any, *, ends_a_sample: bool) -> None:
        file = frame.f_code.co_filename
        self._returns += self._stacks.owner(file) is not Owner.OURS
        if (name := self._name_of_stage(frame)) and (digest := self._digests.of_arrays(value)) is not None:
            self._stages += 1
            stack = self._stacks.at(frame).frames[:2]
            self._noted.append(Stage(self._sample, name, stack, digest))
        self._sample += ends_a_sample
        if not self.has_room:
            self.stop()

    def _name_of_stage(self, frame: FrameType) -> str:
        code = frame.f_code
        is_users = self._stacks.owner(code.co_filename) is Owner.USER
        if (
            code.co_name in _CALLED_OBJECT
            and code.co_argcount
            and (is_users or self._stacks.is_plain_library(code.co_filename))
        ):
            return type(frame.f_locals.get(code.co_varnames[0])).__name__
        is_comprehension = code.co_name.startswith("<") and code.co_name != "<lambda>"
        return code.co_qualname.rpartition("<locals>.")[2] if is_users and not is_comprehension else ""


def describe_function(function: Any, stacks: Stacks) -> tuple[str, Stack]:
    """The name of something that can be called and, if it is the user's, the line that defines it."""
    while is_a(function, functools.partial):
        function = function.func
    if is_a(function, MethodType):
        function = function.__func__
    is_function = is_a(function, FunctionType)
    name = function.__name__ if is_function else type(function).__name__
    body = function if is_function else inspect.getattr_static(type(function), "__call__", None)
    code = body.__code__ if is_a(body, FunctionType) else None
    if code is None or not stacks.is_own(code.co_filename):
        return name, ()
    return name, (stacks.frame(code.co_filename, code.co_firstlineno, code.co_name),)
