"""Notes what a recording could not observe, so that no verdict claims more than was seen."""

from typing import TYPE_CHECKING

from bisect_repro.trace.events import Missing, Stack

if TYPE_CHECKING:
    from bisect_repro.recording.recorder import Recorder


class Gaps:
    def __init__(self, recorder: "Recorder") -> None:
        self.unseen_tensors = 0
        self._recorder = recorder
        self._noted_tensors = 0
        self._was_disturbed = False
        self._blind_spots: set[str] = set()
        self._missing: set[Missing] = set()
        recorder.commits.before.append(self._note_unseen_tensors)

    def blind_spot(self, text: str) -> None:
        if text not in self._blind_spots:
            self._blind_spots.add(text)
            self._recorder.note("blind spot", text)

    def missing(self, reason: Missing, stack: Stack = ()) -> None:
        """Note that something which could hold a result was not observed. The run then agrees with no other."""
        if reason not in self._missing:
            self._missing.add(reason)
            self._recorder.note("missing result", {"reason": reason, "stack": stack})

    def disturbed(self) -> None:
        """Note that hooks are off for a while, at a moment that another thread's timing decides."""
        if not self._was_disturbed:
            self._was_disturbed = True
            self._recorder.note("disturbed", {"event": self._recorder.writer.count})

    def _note_unseen_tensors(self) -> None:
        if self.unseen_tensors != self._noted_tensors:
            self._noted_tensors = self.unseen_tensors
            self._recorder.note("unseen", {"tensors": self.unseen_tensors})
