"""How the script ended, judged from inside: a shell wrapper or a pipe can hide its exit status from the launcher."""

import builtins
import dis
import functools
import sys
import threading
import traceback
from types import FrameType
from typing import Any, NoReturn

from bisect_repro.recording.hooking.patches import Patches
from bisect_repro.recording.hooking.signals import any_handler
from bisect_repro.recording.objects.inert import built_in, is_a


class Ending:
    def __init__(self) -> None:
        self._patches = Patches()
        self._block_failed = ""
        self._outermost: FrameType | None = None
        self._in_child = False
        self._exit_called: str | None = None  # why that exit would cut the run short

    def watch_exits(self) -> None:
        """Exit handlers are not told the status."""
        original = sys.exit

        @functools.wraps(original)
        def exit(status: Any = None, /) -> NoReturn:
            self._note_exit("sys.exit", status)
            original(status)

        exit.__module__ = "sys"
        self._patches.replace(sys, "exit", exit)
        if quitter := getattr(builtins, "exit", None):
            self._watch_quitter(type(quitter))

    def _watch_quitter(self, kind: Any) -> None:
        original = kind.__call__

        @functools.wraps(original)
        def call(quitter: Any, code: Any = None) -> None:
            self._note_exit(quitter.name, code)
            original(quitter, code)

        self._patches.replace(kind, "__call__", call)

    def _note_exit(self, function: str, status: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            frames = list(traceback.walk_stack(sys._getframe()))
            code = _exit_status(status)
            failure = f"it called {function}({code})" if code else ""
            self._outermost = self._outermost or frames[-1][0]
            self._exit_called = "a signal ended it" if any_handler(frames) else failure

    def carried_on(self) -> None:
        """Forget a call of `sys.exit` once the script makes a step, unless that step is part of its clean-up."""
        if self._exit_called is not None and sys.exception() is None:
            self._exit_called = None

    def in_forked_child(self) -> None:
        """multiprocessing catches a child's errors, so there the outermost frame is the one that it called."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        self._outermost = next((frame for frame in frames if frame.f_back and _starts_a_child(frame.f_back)), None)
        self._in_child, self._exit_called, self._block_failed = bool(self._outermost), None, ""

    def block_ended(self, reason: str) -> None:
        """Of a `with bisect_repro.capture()` block. The script may catch what ended it."""
        self._block_failed = self._block_failed or reason

    def why_cut_short(self) -> str:
        left_early = ""
        if self._outermost and not _returned(self._outermost):
            otherwise = "it ended with an error" if self._in_child else ""
            left_early = otherwise if self._exit_called is None else self._exit_called
        return describe_error(_uncaught()) or left_early or self._block_failed


def describe_error(error: BaseException | None) -> str:
    """Empty for a clean end."""
    if error is None:
        return ""
    if isinstance(error, SystemExit) and not _exit_status(error.code):
        return "a signal ended it" if any_handler(traceback.walk_tb(error.__traceback__)) else ""
    return f"it ended with {type(error).__name__}"


def _exit_status(given: object) -> int:
    """The status with which Python exits when `sys.exit` is given this.

    As Python reads it. Anything but None or an integer is a failure, even an empty list or an array of zeros.
    """
    if given is None:
        return 0
    return int(built_in(given)) if is_a(given, int) else 1


def _uncaught() -> BaseException | None:
    """pytest and IPython leave errors there too, which never reached the outermost frame."""
    trace = getattr(sys, "last_traceback", None)
    outermost = (
        trace and not trace.tb_frame.f_back and trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    )
    return getattr(sys, "last_value", None) if outermost else None


def _starts_a_child(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap")


def _returned(frame: FrameType) -> bool:
    """Whether a finished frame returned, and was not left by an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
