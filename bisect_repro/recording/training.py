"""Whether the recorded thread has a model, and so results of its own, and which rank it belongs to."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from bisect_repro.recording.environment import rank_from_environment
from bisect_repro.trace.events import Phase
from bisect_repro.trace.layout import Clock

if TYPE_CHECKING:
    from bisect_repro.recording.recorder import Recorder


class Training:
    def __init__(self, recorder: "Recorder") -> None:
        self.has_begun = False
        self.idle_phase = Phase.SETUP  # that of work outside every model and optimizer
        self.backward_seen = False  # updates made by hand count no step, but their gradients show
        self.rank = 0
        self.on_begin: list[Callable[[], None]] = []
        self.rank_finders: list[Callable[[], tuple[int, int] | None]] = [rank_from_environment]
        self._recorder = recorder

    @property
    def changes_weights(self) -> bool:
        return self._recorder.steps.clock is Clock.UPDATES or self.backward_seen

    def begin(self) -> None:
        """Mark this thread as one that trains: it has a model or records tensors, so it is more than a helper."""
        if self.has_begun:
            return
        self.has_begun, self.idle_phase = True, Phase.DATA
        self.rank, ranks = self.find_rank()
        self._recorder.note("run", {"rank": self.rank, "ranks": ranks})
        self._recorder.commits.now()
        for callback in self.on_begin:
            callback()

    def find_rank(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        for find in reversed(self.rank_finders):
            if found := find():
                return found
        return 0, 1
