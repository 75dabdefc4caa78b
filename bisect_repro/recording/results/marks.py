"""Marks what a process prints, logs and writes with the line and the step that did it.

The launcher sees the text and the files themselves, whoever made them. These marks add what only Python knows.
"""

import contextlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from bisect_repro.plan import marks_path
from bisect_repro.recording.core.stacks import Node, Owner, Stacks
from bisect_repro.recording.hooking.patches import Patches
from bisect_repro.recording.hooking.signals import pass_on_if_theirs

# A mark costs several times a print. So a run may spend this many, and earns a few more with each step.
_MOST_LINES = 5_000
_LINES_PER_STEP = 10
_MOST_FILES = 20_000
_BATCH = 500
# A profile, or a warning from compiled code, has the user's line right above it, and is not the user's text.
_HAVE_THEIR_OWN_WORDS = ("warnings", "pstats")
_END_OF_LINE = re.compile(r"[\r\n]")


class Moment(NamedTuple):
    rank: int = 0
    step: int = 0
    counts_updates: bool = False


class Caller(NamedTuple):
    node: Node
    is_user: bool  # as opposed to a library that the user's line called
    is_concurrent: bool  # in a thread or a worker, whose turn depends on timing


class Marks:
    def __init__(self, spool: Path, stacks: Stacks, moment: Callable[[], Moment]) -> None:
        self.moment = moment
        self._spool = spool
        self._stacks = stacks
        self._streams = Patches()
        self._logging = Patches()
        self._lines_left = _MOST_LINES
        self._files_left = _MOST_FILES
        self._begin(is_forked=False)

    def _begin(self, *, is_forked: bool) -> None:
        self._is_forked = is_forked
        self._numbers: dict[Caller, int] = {}
        self._waiting: list[list[Any]] = [["process", os.getpid()]]
        self._unfinished: dict[tuple[str, int], tuple[Caller, str]] = {}  # lines, by stream and thread
        if is_forked:  # a worker may never print, and its parent may print its process id
            self._flush()

    def install(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # it is closed
                status = os.fstat(stream.fileno())
                write = partial(self._write, stream.write, f"{status.st_dev}:{status.st_ino}")
                self._streams.replace(stream, "write", write)
        os.register_at_fork(after_in_child=partial(self._begin, is_forked=True))

    def watch_log_files(self, logging: ModuleType) -> None:
        """A log file is opened once, and then written from many lines."""
        inherited = logging.FileHandler.format

        def format(handler: Any, record: Any) -> Any:
            text = inherited(handler, record)
            if self._lines_left > 0 and isinstance(text, str):
                self._printed(handler.baseFilename, text + "\n", sys._getframe().f_back)
            return text

        self._logging.replace(logging.FileHandler, "format", format)

    def step_began(self) -> None:
        if self._lines_left <= 0:
            self._streams.reapply()
        self._lines_left = min(self._lines_left + _LINES_PER_STEP, _MOST_LINES)

    def wrote(self, file: object, caller: FrameType | None, start: int = 0) -> None:
        """Mark a file that has been opened for writing, or saved. What lies before `start` was there already."""
        if self._files_left > 0 and isinstance(file, str | bytes | os.PathLike):
            self._files_left -= 1
            self._add("file", self._caller(caller), os.path.abspath(os.fsdecode(file)), start)

    def _write(self, write: Callable[[str], int], stream: str, text: str, /) -> int:
        written = write(text)
        self._printed(stream, text, sys._getframe().f_back)
        return written

    def _printed(self, stream: str, text: str, frame: FrameType | None) -> None:
        try:
            self._mark_lines(stream, text, frame)
        except Exception as error:  # the text is then compared without its line
            pass_on_if_theirs(error)

    def _mark_lines(self, stream: str, text: str, frame: FrameType | None) -> None:
        key = stream, threading.get_ident()
        caller, begun = self._unfinished.pop(key, (None, ""))
        if caller is None or text != "\n":
            earlier, caller = caller, self._caller(frame)
            if earlier and earlier != caller:
                self._add("text", earlier, stream, begun)
                begun = ""
        *lines, rest = _END_OF_LINE.split(begun + text)
        for line in filter(None, lines):
            self._add("text", caller, stream, line)
        if rest:
            self._unfinished[key] = caller, rest
        # The clock decides how often a library redraws its progress bar.
        self._lines_left -= len(lines) if caller.is_user else text.count("\n")
        if self._lines_left <= 0 and not rest:
            self._streams.lift()

    def _caller(self, frame: FrameType | None) -> Caller:
        inner = frame
        while inner and self._stacks.owner(inner.f_code.co_filename) in (Owner.STANDARD, Owner.OURS):
            inner = None if inner.f_globals.get("__name__") in _HAVE_THEIR_OWN_WORDS else inner.f_back
        is_user = inner is not None and self._stacks.owner(inner.f_code.co_filename) is Owner.USER
        in_thread = threading.get_ident() != threading.main_thread().ident
        return Caller(self._stacks.at(frame).users, is_user, in_thread or self._is_worker())

    def _is_worker(self) -> bool:
        parent_process = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
        return self._is_forked or bool(parent_process and parent_process())

    def _add(self, kind: str, caller: Caller, *details: object) -> None:
        number = self._numbers.get(caller)
        if number is None:
            number = self._numbers[caller] = id(caller)  # the key lives on, so no other gets this id
            folder = self._stacks.folder
            self._waiting.append(["caller", number, folder, caller.node.frames, caller.is_user, caller.is_concurrent])
        self._waiting.append([kind, number, self.moment(), *details])
        if caller.is_concurrent or len(self._waiting) > _BATCH:  # a worker is killed without warning
            self._flush()

    def close(self) -> None:
        self._streams.remove()
        for (stream, _), (caller, text) in list(self._unfinished.items()):
            self._add("text", caller, stream, text)
        self._flush()

    def _flush(self) -> None:
        """The file is opened anew each time, since a script may close descriptors and use their numbers again."""
        waiting, self._waiting = self._waiting, []
        try:
            descriptor = os.open(marks_path(self._spool), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, json.dumps(waiting).encode() + b"\n")
            finally:
                os.close(descriptor)
        except OSError as error:  # the launcher still sees the output, without its line
            pass_on_if_theirs(error)
