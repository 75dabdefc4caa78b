"""Notes the numbers that change between one load and the next, or the first use. The load may have been undone."""

import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.hooking.signals import pass_on_if_theirs
from bisect_repro.recording.state.pieces import Piece, is_a_name, lines_that_read
from bisect_repro.recording.state.snapshots import Snapshots
from bisect_repro.trace.events import Stack
from bisect_repro.trace.notes import Overwritten

_MOST_LOADS = 8
_MOST_TABLES = 8  # in one list, as an optimizer's groups are
_MOST_NOTED = 64


class AfterLoad(NamedTuple):
    numbers: dict[str, str]  # by path
    code: CodeType  # the user's function that loads
    line: int


class Overwrites:
    def __init__(self, recorder: Recorder, snapshots: Snapshots) -> None:
        self._recorder = recorder
        self._snapshots = snapshots
        self._last: AfterLoad | None = None
        self._loads = 0
        recorder.training.on_begin.append(self._first_use)

    def loaded(self, frame: FrameType) -> None:
        """An object has just taken its state from a checkpoint."""
        self._loads += 1
        users: FrameType | None = frame
        while users and not self._recorder.stacks.is_own(users.f_code.co_filename):
            users = users.f_back
        if users and self._loads <= _MOST_LOADS and not self._recorder.training.has_begun:
            self._last = AfterLoad(self._look(frame), users.f_code, users.f_lineno)

    def _first_use(self) -> None:
        if self._last:
            self._look(sys._getframe(1))
            self._last = None

    def _look(self, frame: FrameType) -> dict[str, str]:
        numbers: dict[str, str] = {}
        try:
            for piece in self._snapshots.pieces.in_scope(frame):
                numbers.update(self._numbers_in(piece))
        except Exception as error:  # another thread may change a container
            pass_on_if_theirs(error)
        if last := self._last:
            changed = [path for path, shown in last.numbers.items() if numbers.get(path, shown) != shown]
            for path in changed[:_MOST_NOTED]:
                self._recorder.note(Overwritten(path, last.numbers[path], numbers[path], self._line_for(path, last)))
        return numbers

    def _numbers_in(self, piece: Piece) -> Iterator[tuple[str, str]]:
        tables = piece.value[:_MOST_TABLES] if type(piece.value) is list else []
        entries = [(piece.path, piece.key, piece.value)]
        for place, table in enumerate(tables):
            items = table.items() if type(table) is dict else ()
            entries += [(f"{piece.path}[{place}][{key!r}]", key, value) for key, value in items if is_a_name(key)]
        for path, key, value in entries:
            if type(value) in (int, float) and (shown := self._snapshots.shown(key, value)):
                yield path, shown

    def _line_for(self, path: str, load: AfterLoad) -> Stack:
        """The first line after a load that reads a name in the path."""
        later = [line for line in lines_that_read(load.code, re.findall(r"\w+", path)) if line > load.line]
        return (self._recorder.stacks.frame(load.code.co_filename, min(later), load.code.co_name),) if later else ()
