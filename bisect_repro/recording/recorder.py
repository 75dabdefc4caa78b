"""The recording in progress: where in the run we are, and when to commit."""

import contextlib
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from bisect_repro.options import Options
from bisect_repro.outputs import say
from bisect_repro.recording.environment import rank_from_environment
from bisect_repro.recording.signals import pass_on_if_theirs
from bisect_repro.recording.stacks import Stacks
from bisect_repro.recording.values import Keep, ValueKeeper
from bisect_repro.recording.weight_shapes import WeightShapes
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import (
    NO_EVENT,
    Frame,
    Holds,
    Look,
    Missing,
    Note,
    Phase,
    Role,
    Settings,
    Site,
    Slot,
    Stack,
    scalar_digest,
    scalar_slot,
)
from bisect_repro.trace.layout import DIGEST, Clock
from bisect_repro.trace.writer import Writer
from bisect_repro.version import VERSION

MAX_PENDING_EVENTS = 20_000
_MAX_PENDING_BYTES = 2**24
_ALWAYS_COMMITTED_STEPS = 32
_WORK_PER_COMMIT = 0.1  # seconds; steps shorter than this share a commit


class Reading(NamedTuple):
    """One operand of an event about to be recorded."""

    slot: Slot
    digest: int
    source: int = NO_EVENT
    array: Callable[[], Array | None] | None = None
    keep: Callable[[int, int, Keep], None] | None = None  # in place of `array`, for values that are fetched later


def scalar_reading(name: str, value: int | float, holds: Holds = Holds.NOTHING) -> Reading:
    return Reading(scalar_slot(name, value, holds), scalar_digest(value))


def _describe(error: Exception) -> str:
    """HDF5 buries the one useful phrase in a line of addresses."""
    phrase = re.search(r"error message = '([^']+)'", str(error))
    return f"{type(error).__name__}: {phrase[1] if phrase else error}"


class Scope(NamedTuple):
    """The part of the program that is running. Outside every part, the phase is None."""

    phase: Phase | None = None
    module: str | None = None
    model: str | None = None
    settings: Settings = ()


class Recorder:
    def __init__(self, path: Path, options: Options, stacks: Stacks) -> None:
        self.options = options
        self.stacks = stacks
        self.writer = Writer(path)
        self.lock = threading.RLock()
        self.scope = Scope()
        self.idle_phase = Phase.SETUP
        self.step = 0
        self.clock = Clock.MODEL_CALLS
        self.alive = True
        self.active = options.wants_step(0)
        self.training_seen = False
        self.backward_seen = False  # updates made by hand count no step, but their gradients show
        self.steps_held = False  # set by an adapter that counts the step itself, while the one beneath it runs
        self.unseen_tensors = 0
        self.lines_to_follow: list[Frame] = []
        self.on_step: list[Callable[[], None]] = []
        self.on_commit: list[Callable[[], None]] = []
        self.on_training: list[Callable[[], None]] = []
        self.on_failure: list[Callable[[str], object]] = []
        self.commit_blockers: list[Callable[[], bool]] = []
        self.rank_finders: list[Callable[[], tuple[int, int] | None]] = [rank_from_environment]
        self.rank = 0
        self.values = ValueKeeper(self.writer, options.budget)
        self.weight_shapes = WeightShapes()
        self._blind_spots: set[str] = set()
        self._missing: set[Missing] = set()
        self._counts: Counter[str] = Counter()
        self._updated_since_mark = False
        self._last_commit = time.monotonic()
        self._committed = self.step, self.clock
        self.writer.note("run", asdict(options) | {"tool": VERSION, "digest": DIGEST, "looks at results": True})

    @property
    def phase(self) -> Phase:
        return self.scope.phase or self.idle_phase

    def emit(self, site: Site, readings: Sequence[Reading], link: int = NO_EVENT, keep: Keep = Keep.NOTHING) -> int:
        slots, digests, sources, _, _ = zip(*readings, strict=True) if readings else ((),) * 5
        with self.lock:
            handle = self.writer.define(Site(site[0], site[1], site[2], slots, *site[4:]))
            index = self.writer.add(handle, digests, sources, link)
            if site[1] is Look.MODEL or site[1] is Look.UPDATE:
                self.weight_shapes.learn(handle[0], slots)
            if 0 in digests:
                self.unseen_tensors += sum(slot.note is Note.UNSEEN for slot in slots)
            if keep is not Keep.NOTHING:
                self._keep(index, readings, keep)
            self.commit_if_full()
        return index

    def _keep(self, event: int, readings: Sequence[Reading], what: Keep) -> None:
        for position, (slot, _, _, read, keep_later) in enumerate(readings):
            if slot.role is not Role.OUTPUT or slot.note is not Note.NONE:
                continue
            if keep_later:
                keep_later(event, position, what)
            elif read and (array := read()) is not None:
                self.values.keep(event, position, array, what)

    def blind_spot(self, text: str) -> None:
        if text not in self._blind_spots and self.alive:
            self._blind_spots.add(text)
            with self.lock:
                self.writer.note("blind spot", text)

    def missing(self, reason: Missing, stack: Stack = ()) -> None:
        """Note that something which could hold a result was not observed. The run then agrees with no other."""
        if reason not in self._missing and self.alive:
            self._missing.add(reason)
            with self.lock:
                self.writer.note("missing result", {"reason": reason, "stack": stack})

    def training_began(self) -> None:
        """The process has a model or records tensors, so it is more than a helper."""
        self.idle_phase = Phase.DATA
        if not self.training_seen:
            self.training_seen = True
            self.rank, ranks = self.find_rank()
            self.writer.note("run", {"rank": self.rank, "ranks": ranks})
            self.commit()
            for callback in self.on_training:
                callback()

    def find_rank(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return next(filter(None, (find() for find in reversed(self.rank_finders))), (0, 1))

    def optimizer_found(self) -> None:
        if self.clock is Clock.MODEL_CALLS:
            self.clock = Clock.UPDATES
            self._begin_step(0)

    def update_finished(self) -> None:
        if self.steps_held:
            return
        self.optimizer_found()
        self._updated_since_mark = True
        self._begin_step(self.step + 1)

    def model_call_finished(self) -> None:
        if self.clock is Clock.MODEL_CALLS and not self.steps_held:
            self._begin_step(self.step + 1)

    def mark_step(self) -> None:
        """The user's own mark. It does not count again a step that an optimizer has just ended."""
        if not self._updated_since_mark:
            self.update_finished()
        self._updated_since_mark = False

    def advance(self, count_step: Callable[[], None]) -> None:
        """Count a step outside any guard: its callbacks may change the framework's state, or end the run."""
        try:
            count_step()
        except Exception as error:
            self.fail(error)

    def _begin_step(self, step: int) -> None:
        if not self.alive:
            return
        with self.lock:
            self.writer.begin_step(step, self.clock)
            self.step = step
            self.active = self.options.wants_step(step)
            self._counts["boundaries"] += bool(self.writer.pending)
            due = time.monotonic() - self._last_commit > _WORK_PER_COMMIT
            if self.writer.pending and (due or self._counts["boundaries"] <= _ALWAYS_COMMITTED_STEPS):
                self.commit()
        for callback in self.on_step:
            callback()

    def commit_if_full(self) -> None:
        if len(self.writer.pending) > MAX_PENDING_EVENTS or self.writer.pending_bytes > _MAX_PENDING_BYTES:
            self.commit()

    def commit(self) -> None:
        if not self.alive or any(blocks() for blocks in self.commit_blockers):
            return
        with self.lock:
            for callback in self.on_commit:
                callback()
            if self.unseen_tensors != self._counts["unseen"]:
                self._counts["unseen"] = self.unseen_tensors
                self.writer.note("unseen", {"tensors": self.unseen_tensors})
            self.writer.commit()
            self._last_commit, self._committed = time.monotonic(), (self.step, self.clock)

    def close(self, status: str, reason: str = "") -> None:
        if not self.alive:
            return
        try:
            self._write_ending(status, reason)
        except Exception as error:
            self.fail(error)
        self.alive = self.active = False

    def fail(self, error: Exception) -> None:
        """Stop recording and let the training go on."""
        if self.alive:
            self._stop(_describe(error))
        pass_on_if_theirs(error)

    def _stop(self, reason: str) -> None:
        ending = "cut short", f"recording failed with {reason}"
        try:
            self._write_ending(*ending)
        except Exception:
            self.step, self.clock = self._committed
            self.writer.give_up("end", self._ending(*ending))
        self.alive = self.active = False
        self.warn(f"recording stopped at step {self.step} ({reason}). The run goes on.", reason)

    def warn(self, text: str, reason: str) -> None:
        """The launcher gives `reason` if nothing at all gets recorded."""
        say(text)
        with contextlib.suppress(OSError, ValueError):
            for callback in self.on_failure:
                callback(reason)

    def _ending(self, status: str, reason: str) -> dict[str, object]:
        return {"status": status, "reason": reason, "step": self.step, "clock": self.clock}

    def _write_ending(self, status: str, reason: str) -> None:
        self.writer.note("end", self._ending(status, reason))
        self.commit()
        self.writer.close()
        self.alive = False

    def abandon(self) -> None:
        """For a forked child, which must leave its parent's file alone."""
        self.lock = threading.RLock()
        if self.alive:
            self.writer.disown()
        self.alive = self.active = False
