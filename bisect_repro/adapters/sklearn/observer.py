"""What the adapter's hooks share."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import sklearn

from bisect_repro.adapters.sklearn import advice
from bisect_repro.adapters.sklearn.kinds import Kinds
from bisect_repro.recording.context import Context
from bisect_repro.recording.core.stacks import Owner
from bisect_repro.recording.hooking.hooks import Hooks
from bisect_repro.recording.machine.blas import Blas
from bisect_repro.trace.events import Setting, Settings


class _Job(threading.local):
    is_running = False  # this thread works for `n_jobs`


class Observer(Hooks):
    advice = advice.ADVICE

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.forked = False  # in a child process, which records nothing until it fits a model
        self.job = context.shared.get(_Job, _Job)
        self.kinds = context.shared.get(Kinds, lambda: Kinds(context.recorder.stacks))

    def describe(self) -> dict[str, Setting]:
        return {"scikit-learn": sklearn.__version__}

    def note_fork(self) -> None:
        self.forked = True

    def listening(self) -> bool:
        if self.job.is_running:
            return False
        if self.forked:
            return self.attached and not self.muted and self.on_own_thread()
        return super().listening()

    @property
    def is_alone(self) -> bool:
        """Whether the script has imported no other framework. If it has, the steps and the model are that one's."""
        return len(self.context.adapters) == 1

    def is_called_by_user(self) -> bool:
        """Whether the hooked call comes straight from the user's code, as opposed to a library's."""
        stacks = self.recorder.stacks
        frame: FrameType | None = sys._getframe()
        while frame and stacks.owner(frame.f_code.co_filename) is Owner.OURS:
            frame = frame.f_back
        return frame is not None and stacks.owner(frame.f_code.co_filename) is Owner.USER

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run work whose calls and draws are too many to record, or come in an order that depends on threads.

        A poll afterwards shows whether it drew from a global generator.
        """
        self._poll()
        try:
            with self.context.generators.pausing():
                return self.unheard(function, *args, **kwargs)
        finally:
            self._poll()

    def as_a_job(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run work for `n_jobs`, in any thread. Nothing notices it, and the thread gets no recording for it."""
        before, self.job.is_running = self.job.is_running, True
        try:
            with self.context.generators.pausing():
                return function(*args, **kwargs)
        finally:
            self.job.is_running = before

    def _poll(self) -> None:
        with self.guard:
            self.context.generators.poll(self.stack())

    def settings(self) -> Settings:
        """The facts about native libraries that can change how a sum is rounded."""
        threads = max((library.num_threads or 0 for library in self._openmp), default=None)
        return (*self._blas.settings(), (advice.OPENMP, threads))

    @functools.cached_property
    def _blas(self) -> Blas:
        return Blas()

    @functools.cached_property
    def _openmp(self) -> list[Any]:
        import threadpoolctl

        with warnings.catch_warnings(action="ignore"):  # it warns of libraries that the script has loaded
            return list(threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers)
