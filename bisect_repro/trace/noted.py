"""The notes of one capture as typed values, and the questions that are asked of them."""

import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from msgspec import UNSET

from bisect_repro.trace import notes
from bisect_repro.trace.declaring import DECLARED, CaptureNote
from bisect_repro.trace.events import Frame, Stack

_Note = TypeVar("_Note", bound=CaptureNote)


class Notes:
    def __init__(self, stored: Mapping[str, list[Any]]) -> None:
        """Raises ValueError for a note that does not fit its declaration. One with no declaration is passed over."""
        self._decoded: dict[type, list[Any]] = {
            kind: list(map(kind.from_stored, stored.get(name, []))) for name, kind in DECLARED.items()
        }
        self.worker_draws = self.of(notes.WorkerDraw)
        self.thread_draws = self.of(notes.ThreadDraw)
        self.listings = self.of(notes.Listing)
        self.finishing_orders = self.of(notes.FinishingOrder)
        self.mode_switches = self.of(notes.ModeSwitch)
        self.missing_results = self.of(notes.MissingResult)
        self.saves = self.of(notes.SavedFile)
        self.reaches = {(reach.file, reach.line): reach for reach in self.of(notes.Reach)}
        self.string_hashes = self._lines(notes.HashesAString)
        self.clocks = self._lines(notes.ReadsAClock)
        self.set_orders = self._lines(notes.OrdersASet)
        self.restorations = [each for each in self.of(notes.Restoration) if each.act is not notes.Act.UNKNOWN]
        self.entropy_uses = list({use.stack: use for use in self.of(notes.EntropyUse)}.values())
        self.estimators = {call.number: call.estimators for call in self.of(notes.Estimators)}
        self.blind_spots = list(dict.fromkeys(spot.text for spot in self.of(notes.BlindSpot)))
        self.unreadable_tensors = max((unseen.tensors for unseen in self.of(notes.Unseen)), default=0)
        self.disturbed_from = min((disturbed.event for disturbed in self.of(notes.Disturbed)), default=None)
        self.thread = next(iter(self.of(notes.ThreadStart)), None)  # None for the first thread of a process
        self.distributions: dict[str, notes.Distribution] = {}
        for imported in self.of(notes.Distributions):
            self.distributions |= imported.by_package

    def of(self, kind: type[_Note]) -> list[_Note]:
        """The notes of one declaration, in the order in which they were written."""
        return self._decoded[kind]

    def _lines(self, kind: type[notes.LineNote]) -> Stack:
        return tuple(note.frame for note in self.of(kind))

    @property
    def loads(self) -> list[Stack]:
        """The lines that read a recent file, and then those that load a state dict before the first step has ended."""
        stacks = [file.stack for file in self.of(notes.FileRead)]
        return list(filter(None, stacks + [each.stack for each in self.restorations if not each.step]))

    def turned_on(self, fact: str) -> tuple[Stack, Frame | None]:
        """The last new line that turned a setting on, and the library's line beneath it."""
        for note in reversed(self.of(notes.TurnedOn)):
            if note.fact == fact:
                return note.stack, note.library
        return (), None

    def files_left_by(self, other: "Notes") -> list[notes.LeftoverFile]:
        """The files that this run read, and that were last written while the other was running."""
        began = ended = math.inf
        for times in other.of(notes.Times):
            if times.started is not UNSET:
                began = times.started
            if times.ended is not UNSET:
                ended = times.ended
        files = [file for file in self.of(notes.FileRead) if began <= file.written <= ended]
        left = [notes.LeftoverFile(file.path, file.stack, file.by_library) for file in files]
        return left + self.of(notes.LeftoverFile)

    def fetch_of(self, digests: Collection[int]) -> notes.Fetch | None:
        """How the batch whose tensors have these digests was made."""
        for fetch in self.of(notes.Fetch):
            if fetch.batch and all(digest in digests for digest in fetch.batch):
                return fetch
        return None

    @property
    def other_processes(self) -> list[str]:
        """The captures of the run's further training processes."""
        for end in reversed(self.of(notes.End)):
            if end.other_processes is not UNSET:
                return end.other_processes
        return []

    def first_states(self, generator: str) -> set[int]:
        """The state of a generator when a stream first named it."""
        return {first.state for first in self.of(notes.FirstState) if first.name == generator}

    def inner_op(self, op: str) -> Stack:
        """Where the user wrote an op that an adapter found inside a graph."""
        return next((inner.stack for inner in self.of(notes.InnerOp) if inner.op == op), ())
