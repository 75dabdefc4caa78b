"""Notes the program's named state at a save, and 1, 2, 4 and so on steps after a save or a load.

Those are the same moments in a whole run and in one that resumed, so what the checkpoint lost differs there.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from bisect_repro.recording.core.recorder import Recorder
from bisect_repro.recording.hooking.signals import pass_on_if_theirs
from bisect_repro.recording.objects.containers import TensorFinder
from bisect_repro.recording.objects.inert import built_in, is_a
from bisect_repro.recording.state.pieces import Piece, Pieces, length_of, lines_that_read, methods_of
from bisect_repro.trace.events import Stack
from bisect_repro.trace.notes import Held, Snapshot
from bisect_repro.trace.secrets.names import is_secret

_FREE_SAVES = 8
_FREE_LATER_LOOKS = 24  # more than a step after a save or a load
_SHARE_OF_TIME = 0.02  # for the snapshots after those
_MOST_NOTED = 1000  # pieces in one snapshot
_LONGEST_READ = 4096  # items. A longer container is taken for a data set
_MOST_TENSORS = 64  # of one piece
_MOST_NUMBERS = 2**24  # that are digested for one snapshot
_LOGS = (".log", ".txt", ".out", ".csv", ".tsv", ".jsonl")


class Snapshots:
    def __init__(self, recorder: Recorder, adapters: Sequence[Any], spool: Path, *, has_loaded: bool) -> None:
        self.pieces = Pieces(recorder.stacks, self._is_tensor)
        self.on_save: list[Callable[[FrameType], None]] = []
        self.on_load: list[Callable[[FrameType], None]] = []
        self._recorder = recorder
        self._adapters = adapters
        self._spool = spool
        self._has_loaded = has_loaded
        self._has_ranks = False
        self._at_first: dict[str, str] = {}  # how each piece was shown after the first step
        self._saved_in: list[int] = []
        self._started, self._spent = time.monotonic(), 0.0
        self._numbers_left = 0
        self._later_looks = 0
        self._due: dict[int, set[int]] = defaultdict(set)  # by step, how far after a save or a load that is
        recorder.steps.on_begin.append(self._step_began)

    def loaded(self, caller: FrameType) -> None:
        """The run loads something, before its first step has ended."""
        self._has_loaded = True
        for callback in self.on_load:
            callback(caller)

    def written(self, file: object, caller: FrameType) -> None:
        """Any file but a log may be a checkpoint. The first of a step counts."""
        step = self._recorder.steps.number
        is_a_log = is_a(file, (str, Path)) and str(file).endswith(_LOGS)
        if not (step and self._recorder.alive) or is_a_log or self._saved_in[-1:] == [step]:
            return
        if len(self._saved_in) >= _FREE_SAVES and not self._has_time():
            return
        self._saved_in.append(step)
        try:
            self._note_save(step, caller)
        except Exception as error:
            self._recorder.fail(error)

    def _has_time(self) -> bool:
        return self._spent <= _SHARE_OF_TIME * (time.monotonic() - self._started)

    def _note_save(self, step: int, caller: FrameType) -> None:
        if self._has_ranks:  # the others may save nothing, and must not be asked through a collective
            (self._spool / f"saved-in-{step}").touch()
        for callback in self.on_save:
            callback(caller)
        held = [each for each in self._take(caller, with_tensors=True) if each.digests or each.shown != each.at_first]
        self._note(held, self._recorder.stacks.at(caller).frames)

    def _step_began(self) -> None:
        step = self._recorder.steps.number
        frame = sys._getframe(1)  # its own frame would make a cycle, which would keep the script's variables alive
        if step == 1:
            self._has_ranks = self._recorder.training.find_rank()[1] > 1
            self._at_first = {}
            held = self._take(frame, with_tensors=self._has_loaded)
            self._at_first = {each.path: each.shown for each in held}
            if self._has_loaded:
                self._note(held)
                self._due[2].add(2)
            return
        distances = self._due.pop(step, set())
        if self._saved_in[-1:] == [step - 1] or (self._has_ranks and (self._spool / f"saved-in-{step - 1}").exists()):
            distances.add(1)
        elif not distances or (self._later_looks >= _FREE_LATER_LOOKS and not self._has_time()):
            return
        self._later_looks += 1 not in distances
        for distance in distances:
            self._due[step + distance].add(2 * distance)
        self._note([each for each in self._take(frame, with_tensors=False) if each.shown != each.at_first])

    def _note(self, held: list[Held], saved_at: Stack | None = None) -> None:
        self._recorder.note(Snapshot(self._recorder.steps.number, held[:_MOST_NOTED], saved_at))

    def _take(self, frame: FrameType, *, with_tensors: bool) -> list[Held]:
        began = time.monotonic()
        held: list[Held] = []
        self._numbers_left = _MOST_NUMBERS if with_tensors else 0
        try:
            for piece in self.pieces.in_scope(frame):
                held += filter(None, [self._held(piece)])
        except Exception as error:  # another thread may change a container. A snapshot only explains a difference
            pass_on_if_theirs(error)
        self._spent += time.monotonic() - began
        return held

    def _held(self, piece: Piece) -> Held | None:
        shown = self.shown(piece.key, piece.value)
        if not shown or piece.is_registered:  # weights and buffers have looks of their own
            return None
        at_first, digests = self._at_first.get(piece.path, ""), self._digests_of(piece.value)
        named_in = _methods_that_name(piece) if self._at_first and shown != at_first else ()
        last_used = self._last_line_with(piece) if digests and not self._at_first else ()
        return Held(piece.path, shown, at_first, digests, named_in, last_used)

    def shown(self, name: object, value: Any) -> str:
        """A number as it is, and else only what kind of thing it is. Empty for what is not to be kept."""
        value = value.item() if is_a(value, (np.number, np.bool_)) else built_in(value)
        if type(value) in (type(None), bool, float) or (type(value) is int and abs(value) < 2**63):
            return "" if is_secret(str(name), repr(value)) else repr(value)
        if self._is_tensor(value):
            return "a tensor"
        length = length_of(value)
        return "" if length is None else f"{type(value).__name__}[{length}]"

    def _is_tensor(self, value: Any) -> bool:
        owners = (adapter for adapter in self._adapters if hasattr(adapter, "result_reading"))
        return is_a(value, (np.ndarray, np.generic)) or any(adapter.owns(value) for adapter in owners)

    def _digests_of(self, value: Any) -> tuple[int, ...]:
        return tuple(islice(self._each_digest(value), _MOST_TENSORS)) if self._numbers_left > 0 else ()

    def _each_digest(self, value: Any) -> Iterator[int]:
        if not (self._is_tensor(value) or 0 < (length_of(value) or 0) <= _LONGEST_READ):
            return
        finder = TensorFinder(self._adapters, is_variable=True)
        for path, tensor in finder.walk(value):
            try:
                size = math.prod(tensor.shape)
                if 1 < size <= self._numbers_left / 4:  # a single number is too like any other
                    self._numbers_left -= size
                    if (reading := finder.reading(path, tensor)) and not reading.slot.note:
                        yield reading.digest
            except Exception as error:  # as for a buffer that JAX has donated
                pass_on_if_theirs(error)

    def _last_line_with(self, piece: Piece) -> Stack:
        """The last line before the running one that reads the piece's variable, in the function that has it."""
        code, now = piece.frame.f_code, piece.frame.f_lineno
        lines = [line for line in lines_that_read(code, [piece.variable]) if line < now]
        return (self._recorder.stacks.frame(code.co_filename, max(lines), code.co_name),) if lines else ()


def _methods_that_name(piece: Piece) -> tuple[str, ...]:
    if piece.holder is None or is_a(piece.holder, (dict, list, tuple)):
        return ()
    methods = methods_of(type(piece.holder))
    return tuple(sorted({method.__name__ for method in methods if piece.key in method.__code__.co_names}))
