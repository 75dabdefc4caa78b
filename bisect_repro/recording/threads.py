"""Only one thread is recorded. This notices other threads and forks, so that the capture can say so."""

import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bisect_repro.recording.patches import Patches
from bisect_repro.recording.stacks import Owner, Stacks
from bisect_repro.trace.events import Missing

if TYPE_CHECKING:
    from bisect_repro.recording.recorder import Recorder

UNSEEN = "Work in threads other than the one that began the recording was not observed."
_FORKED = "The script forked. What a child process does is not in this capture."

recorded_threads: Counter[int] = Counter()  # how many recordings each thread has begun and not ended


def model_ran_elsewhere(recorder: "Recorder") -> None:
    """Note that the calling thread runs a model that `recorder` does not see, unless a capture of its own does."""
    if not recorded_threads[threading.get_ident()]:
        recorder.gaps.missing(Missing.THREAD, recorder.stacks.at(sys._getframe()).frames)


def watch_for_models(
    recorder: "Recorder", patches: Patches, owner: Any, name: str, runs_a_model: Callable[..., object]
) -> Callable[..., Any]:
    """Watch a function for calls from other threads. `runs_a_model` is given the positional arguments of each."""
    original, own = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != own:
            with contextlib.suppress(Exception):  # arguments that the function itself will refuse
                if runs_a_model(*args):
                    model_ran_elsewhere(recorder)
        return original(*args, **kwargs)

    watched.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]  # Keras reads it
    patches.replace(owner, name, watched)
    return watched


class OthersWatch:
    """Libraries keep threads for progress bars, queues and logs. One counts if the user's code or a pool runs in it."""

    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._noticed: set[str] = set()
        self._declare: Callable[[str], None] = lambda _: None

    def install(self, patches: Patches) -> None:
        own, stacks = threading.get_ident(), self._stacks
        for thread, innermost in sys._current_frames().items():
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(innermost))
            if thread != own and any(stacks.owner(file) is Owner.USER for file in files):
                self._notice()
        original = threading.Thread.start

        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            caller = sys._getframe(1).f_code.co_filename
            if stacks.owner(caller) is Owner.USER or (_is_pool(caller) and _asked_for_by_user(stacks)):
                self._notice()
            original(thread)

        patches.replace(threading.Thread, "start", start)

    def report_to(self, declare: Callable[[str], None]) -> None:
        """A thread can start before there is a recording."""
        self._declare = declare
        for text in sorted(self._noticed):
            declare(text)

    def note_fork(self) -> None:
        if _asked_for_by_user(self._stacks):  # not a loader's workers, which the adapter watches
            self._notice(_FORKED)

    def _notice(self, text: str = UNSEEN) -> None:
        self._noticed.add(text)
        self._declare(text)


def _is_pool(file: str) -> bool:
    return file.replace("\\", "/").endswith(("concurrent/futures/thread.py", "multiprocessing/dummy/__init__.py"))


def _asked_for_by_user(stacks: Stacks) -> bool:
    owners = (stacks.owner(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((owner for owner in owners if owner in (Owner.USER, Owner.LIBRARY)), None) is Owner.USER
