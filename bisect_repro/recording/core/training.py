"""Whether the recorded thread has a model, and so results of its own, and which rank it belongs to."""

from collections.abc import Callable

from bisect_repro.recording.core.commits import Commits
from bisect_repro.recording.core.open_capture import OpenCapture
from bisect_repro.recording.core.steps import Steps
from bisect_repro.recording.machine.environment import rank_from_environment
from bisect_repro.trace.events import Phase
from bisect_repro.trace.layout import Clock
from bisect_repro.trace.notes import RunNote


class Training:
    def __init__(self, capture: OpenCapture, commits: Commits, steps: Steps) -> None:
        self.has_begun = False
        self.idle_phase = Phase.SETUP  # that of work outside every model and optimizer
        self.backward_seen = False  # updates made by hand count no step, but their gradients show
        self.rank = 0
        self.on_begin: list[Callable[[], object]] = []
        self.rank_finders: list[Callable[[], tuple[int, int] | None]] = [rank_from_environment]
        self._capture = capture
        self._commits = commits
        self._steps = steps

    @property
    def changes_weights(self) -> bool:
        return self._steps.clock is Clock.UPDATES or self.backward_seen

    def begin(self) -> None:
        """Mark this thread as one that trains: it has a model or records tensors, so it is more than a helper."""
        if self.has_begun:
            return
        self.has_begun, self.idle_phase = True, Phase.DATA
        self.rank, ranks = self.find_rank()
        self._capture.note(RunNote(rank=self.rank, ranks=ranks))
        self._commits.now()
        for callback in self.on_begin:
            callback()

    def find_rank(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        for find in reversed(self.rank_finders):
            if found := find():
                return found
        return 0, 1
