"""Notes from loader workers. A worker cannot share the capture file, so it appends lines to a file beside it."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from bisect_repro.recording.chance.draws import Draw, Seed, Stream
from bisect_repro.trace.declaring import DECLARED, CaptureNote
from bisect_repro.trace.events import Stack
from bisect_repro.trace.notes import LastSeed, WorkerDraw

_MAX_PLACES = 64


class WorkerLog:
    """Keeps the first draw at each place. Workers run ahead by chance, so later ones would differ in equal runs."""

    def __init__(self, path: Path, worker: str) -> None:
        self._path = path
        self._worker = worker
        self._places: set[tuple[object, ...]] = set()

    def seeded(self, stream: Stream, seed: Seed) -> None:
        pass

    def drew(self, stream: Stream, draw: Draw) -> None:
        place = stream.name, draw.stack, draw.method
        if place in self._places:
            return
        self._places.add(place)
        seed = LastSeed(**stream.seed._asdict())
        self.note(WorkerDraw(self._worker, stream.name, **draw._asdict(), seed=seed))

    def size(self) -> int:
        """How many bytes all workers have written."""
        try:
            return self._path.stat().st_size
        except OSError:
            return 0

    def note(self, note: CaptureNote) -> None:
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError:
            return  # the capture has ended, and a persistent worker outlives it
        try:
            os.write(descriptor, json.dumps(note.stored()).encode() + b"\n")
        except OSError:
            return  # the disk is full, which the recording will find out for itself
        finally:
            os.close(descriptor)

    def progress(self) -> int | None:
        return 0 if len(self._places) < _MAX_PLACES else None

    def has_seen(self, stream: Stream) -> bool:
        return False

    def forget(self, stream: Stream) -> None:
        pass

    def used_by_other_thread(self, stream: Stream, stack: Stack, thread: int, *, recorded: bool) -> None:
        pass


class WorkerLogReader:
    def __init__(self, path: Path, note: Callable[[CaptureNote], None]) -> None:
        self._path = path
        self._note = note
        self._position = 0

    def copy(self) -> None:
        try:
            with open(self._path, "rb") as log:
                log.seek(self._position)
                whole_lines = log.read().rpartition(b"\n")[0]
        except FileNotFoundError:
            return
        self._position += len(whole_lines) + bool(whole_lines)
        for line in whole_lines.splitlines():
            name, value = json.loads(line)
            self._note(DECLARED[name].from_stored(value))
