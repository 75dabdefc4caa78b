"""Notes what a recording could not observe, so that no verdict claims more than was seen."""

from collections.abc import Iterable

from bisect_repro.recording.core.commits import Commits
from bisect_repro.recording.core.open_capture import OpenCapture
from bisect_repro.trace.events import Missing, Note, Slot, Stack
from bisect_repro.trace.notes import BlindSpot, Disturbed, MissingResult, Unseen


def count_unseen(slots: Iterable[Slot]) -> int:
    """A tensor on the meta device has no values that could be missed."""
    return sum(slot.note is Note.UNSEEN and slot.device != "meta" for slot in slots)


class Gaps:
    def __init__(self, capture: OpenCapture, commits: Commits) -> None:
        self.unseen_tensors = 0
        self._capture = capture
        self._noted_tensors = 0
        self._was_disturbed = False
        self._blind_spots: set[str] = set()
        self._missing: set[Missing] = set()
        commits.before.append(self._note_unseen_tensors)

    def blind_spot(self, text: str) -> None:
        if text not in self._blind_spots:
            self._blind_spots.add(text)
            self._capture.note(BlindSpot(text))

    def missing(self, reason: Missing, stack: Stack = ()) -> None:
        """Note that something which could hold a result was not observed. The run then agrees with no other."""
        if reason not in self._missing:
            self._missing.add(reason)
            self._capture.note(MissingResult(reason, stack))

    def disturbed(self) -> None:
        """Note that hooks are off for a while, at a moment that another thread's timing decides."""
        if not self._was_disturbed:
            self._was_disturbed = True
            self._capture.note(Disturbed(self._capture.writer.count))

    def _note_unseen_tensors(self) -> None:
        if self.unseen_tensors != self._noted_tensors:
            self._noted_tensors = self.unseen_tensors
            self._capture.note(Unseen(self.unseen_tensors))
