"""One thread's recording in progress: its events, and how it ends."""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bisect_repro.options import Options
from bisect_repro.outputs import say
from bisect_repro.recording.core.commits import Commits
from bisect_repro.recording.core.folds import Folds
from bisect_repro.recording.core.gaps import Gaps, count_unseen
from bisect_repro.recording.core.memo import Memo
from bisect_repro.recording.core.open_capture import OpenCapture
from bisect_repro.recording.core.stacks import Stacks
from bisect_repro.recording.core.steps import Steps
from bisect_repro.recording.core.training import Training
from bisect_repro.recording.core.values import Keep, ValueKeeper
from bisect_repro.recording.hooking.signals import pass_on_if_theirs
from bisect_repro.recording.machine.memory import most_reserved
from bisect_repro.recording.results.weight_shapes import WeightShapes
from bisect_repro.trace.arrays import Array
from bisect_repro.trace.events import (
    NO_EVENT,
    Holds,
    Kind,
    Look,
    Note,
    Phase,
    Role,
    Settings,
    Site,
    Slot,
    scalar_digest,
    scalar_slot,
)
from bisect_repro.trace.fold import stored_fold
from bisect_repro.trace.layout import DIGEST, Form
from bisect_repro.trace.notes import End, Memory, RunNote, Times
from bisect_repro.trace.secrets.scrubber import SecretScrubber
from bisect_repro.trace.sketch import MEASURED_EVERY
from bisect_repro.trace.writer import SiteHandle
from bisect_repro.version import VERSION

_MAX_SITES = 20_000
_UPDATES_MEASURED = 100  # after these, the sketches of inner layers and their gradients thin out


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


@dataclass(slots=True)
class _KnownSite:
    key: tuple[Site, tuple[Slot, ...]]
    handle: SiteHandle
    unseen: int  # how many of its tensors cannot be read
    with_values: list[int]  # the slots whose values can be kept
    next: "_KnownSite | None" = None  # the site that last came after it


class Recorder(OpenCapture):
    def __init__(self, path: Path, options: Options, stacks: Stacks) -> None:
        super().__init__(path, options)
        self.stacks = stacks
        self.scope = Scope()
        self.on_failure: list[Callable[[str], object]] = []
        self.before_ending: list[Callable[[], None]] = []
        self._sites = Memo(self._define, _MAX_SITES)
        self._latest_site: _KnownSite | None = None
        self.values = ValueKeeper(self.writer, options.budget, options.graft_step.budget if options.graft_step else 0)
        self.commits = Commits(self, self.values.sketches)
        self.steps = Steps(self, self.commits)
        self.folds = Folds(self.steps, options.budget)
        self.training = Training(self, self.commits, self.steps)
        self.gaps = Gaps(self, self.commits)
        self.weight_shapes = WeightShapes()
        chosen: dict[str, Any] = asdict(options) | {"digest": DIGEST}
        del chosen["lines"]  # the note that holds the statements says so
        del chosen["graft_step"]  # it adds values, and no events
        self.writer.note(RunNote(**chosen, tool=VERSION, looks_at_results=True))

    @property
    def phase(self) -> Phase:
        return self.scope.phase or self.training.idle_phase

    def emit(self, site: Site, readings: Sequence[Reading], link: int = NO_EVENT, keep: Keep = Keep.NOTHING) -> int:
        slots, digests, sources, _, _ = zip(*readings, strict=True) if readings else ((),) * 5
        with self.lock:
            known = self._known_site((site, slots))
            index = self.writer.add(known.handle, digests, sources, link)
            self.gaps.unseen_tensors += known.unseen
            if keep is Keep.INNER:
                keep = Keep.VALUES if self._measures_inside() else Keep.NOTHING
            if keep is not Keep.NOTHING:
                for position in known.with_values:
                    is_wanted = self.options.graft_step and self.is_for_a_graft(site, slots[position])
                    self._keep(index, position, readings[position], Keep.GRAFT if is_wanted else keep)
            self.commits.if_full()
        return index

    def _known_site(self, key: tuple[Site, tuple[Slot, ...]]) -> _KnownSite:
        """Comparing with the site that came next last time is several times quicker than hashing."""
        latest = self._latest_site
        known = latest and latest.next
        if known is None or known.key != key:
            known = self._sites[key]
        if latest:
            latest.next = known
        self._latest_site = known
        return known

    def _measures_inside(self) -> bool:
        """Whether this step keeps something of the tensors inside a model, beyond their digests."""
        steps, options = self.steps, self.options
        if steps.updates_recorded < _UPDATES_MEASURED or not steps.number % MEASURED_EVERY:
            return True
        return bool(not self.values.is_spent or options.layers or options.graft_step)

    def is_for_a_graft(self, site: Site, output: Slot | None = None) -> bool:
        """The whole numbers that a layer gives, such as a router's picks, may be grafted in any step."""
        wanted = self.options.graft_step
        if wanted is None or site.kind not in (Kind.LAYER, Kind.GRADIENT):
            return False
        return wanted.covers(self.steps.number, site.module) or (output is not None and "int" in output.dtype)

    def _define(self, key: tuple[Site, tuple[Slot, ...]]) -> _KnownSite:
        site, slots = key
        handle = self.writer.define(site._replace(slots=slots))
        if site.op is Look.MODEL or site.op is Look.UPDATE:
            self.weight_shapes.learn(slots)
        unseen = count_unseen(slots)
        outputs = [place for place, slot in enumerate(slots) if slot.role is Role.OUTPUT and slot.note is Note.NONE]
        return _KnownSite(key, handle, unseen, outputs)

    def _keep(self, event: int, position: int, reading: Reading, what: Keep) -> None:
        if reading.keep:
            reading.keep(event, position, what)
        elif reading.array and (array := reading.array()) is not None:
            forms = self.values.keep(event, position, array, what, reading.digest)
            if Form.SKETCH in forms and self.folds.wants(reading.slot, what):
                self.writer.keep(event, position, Form.FOLD, stored_fold(array, reading.slot))

    def close(self, status: str, reason: str = "") -> None:
        if not self.alive:
            return
        try:
            for callback in self.before_ending:
                callback()
            if self.alive:
                self._write_ending(status, reason)
        except Exception as error:
            self.fail(error)
        self.alive = self.active = False

    def fail(self, error: Exception) -> None:
        if self.alive:
            self._stop(SecretScrubber().error_text(_describe(error)))
        pass_on_if_theirs(error)

    def _stop(self, reason: str) -> None:
        ending = "cut short", f"recording failed with {reason}"
        try:
            self._write_ending(*ending)
        except Exception:
            self.steps.number, self.steps.clock = self.commits.last_step
            self.writer.give_up(self._ending(*ending))
        self.alive = self.active = False
        self.warn(f"recording stopped at step {self.steps.number} ({reason}). The run goes on.", reason)

    def warn(self, text: str, reason: str) -> None:
        """The launcher gives `reason` if nothing at all gets recorded."""
        say(text)
        with contextlib.suppress(OSError, ValueError):
            for callback in self.on_failure:
                callback(reason)

    def _ending(self, status: str, reason: str) -> End:
        return End(status, reason, self.steps.number, self.steps.clock)

    def _write_ending(self, status: str, reason: str) -> None:
        with self.lock:  # the recorded thread may still be running
            self.writer.note(Times(ended=time.time()))
            self.writer.note(Memory(most_reserved()))
            self.writer.note(self._ending(status, reason))
            self.commits.now()
            self.writer.close()
            self.alive = False

    def abandon(self) -> None:
        """For a forked child, which must leave its parent's file alone."""
        self.lock = threading.RLock()
        if self.alive:
            self.writer.disown()
        self.alive = self.active = False
