"""Keeping an adapter's own faults away from the user's training."""

from collections.abc import Callable
from types import TracebackType

from bisect_repro.recording.core.recorder import Recorder


class Guard:
    """A block of our own work. An error in it stops the recording, and hooks can tell that they are inside one."""

    __slots__ = ("_recorder", "depth")

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self.depth -= 1
        if isinstance(error, Exception):
            self._recorder.fail(error)
        return isinstance(error, Exception)

    def reset(self) -> None:
        """For an outermost hook that an error is leaving.

        A Ctrl-C can strike as `__exit__` begins. If the script caught it and went on, no hook would listen again.
        """
        self.depth = 0

    def repeat(self, count_step: Callable[[], None], times: int = 1) -> None:
        with self:
            for _ in range(times):
                count_step()
