"""The capture that one thread is writing, as the parts of its recorder see it."""

import threading
from abc import ABC, abstractmethod
from pathlib import Path

from bisect_repro.options import Options
from bisect_repro.trace.declaring import CaptureNote
from bisect_repro.trace.writer import Writer


class OpenCapture(ABC):
    def __init__(self, path: Path, options: Options) -> None:
        self.options = options
        self.writer = Writer(path)
        self.lock = threading.RLock()
        self.alive = True
        self.active = options.wants_step(0)  # alive, and in a chosen step

    def note(self, note: CaptureNote) -> None:
        """Add a note. Any thread may."""
        with self.lock:
            if self.alive:
                self.writer.note(note)

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """Stop recording and let the training go on."""
