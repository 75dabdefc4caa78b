"""Runs the user's command for an investigation: within its bounds, from the same files, with logs, and saying why."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bisect_repro.analysis.output import Settled
from bisect_repro.diagnosis.edits import Edit, PinResult
from bisect_repro.diagnosis.remedy import (
    ExtremesAt,
    FewerBits,
    Garbage,
    Grafted,
    Paste,
    PinnedResult,
    PinnedSource,
    PinnedState,
    Remedy,
    Rewrite,
    SeedAt,
    SteadyClock,
    ZerosAt,
)
from bisect_repro.diagnosis.wording import count, listing
from bisect_repro.errors import BisectReproError, RunError, UsageError
from bisect_repro.experiments.capture import capture_command
from bisect_repro.experiments.patching.sources import Sources
from bisect_repro.experiments.pins import GARBAGE, ZEROS, PinnedValues, pinned_sources, variables_for
from bisect_repro.experiments.remedies import variables_of
from bisect_repro.experiments.watch import Watch
from bisect_repro.launch.background import end_of_log, run_logged
from bisect_repro.launch.command import overriding
from bisect_repro.launch.ended import Captured, Ended, describe_status
from bisect_repro.launch.taps import Log, identity
from bisect_repro.options import GraftStep, Grain, Options, StepRanges
from bisect_repro.plan import SPOOL_VARIABLE, Clock, Line, OpToSave, Plan, Snippet, Source, StatePins, UndoneCall
from bisect_repro.protection.guard import Guard
from bisect_repro.protection.originals import Version
from bisect_repro.recording.machine.memory import usable_memory
from bisect_repro.trace.notes import Memory
from bisect_repro.trace.ranks import further_processes, rank_files
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.secrets.scrubber import SecretScrubber

_VALUE_BUDGET = 32 * 2**20  # an investigation keeps many captures
_SLOWEST_EXPERIMENT = 10  # times the longest run
_LEAST_PATIENCE = 20.0  # seconds
_TIME_FOR_A_CLOSE_LOOK = 60.0  # seconds. Each of its statements may take several, however short the run
_APART = 1.1  # seconds
_LEVELS = {"ops": "in full detail", "layers": "layers only", "steps": "whole steps only"}


class BoundReachedError(BisectReproError):
    """The investigation has used its time or its runs, or cannot go on."""


class HangError(RunError):
    """An experiment's run was ended, since it took far longer than any before."""


class NothingRecordedError(RunError):
    """The command ended well, but did no work that is recorded."""


@dataclass(frozen=True)
class Extent:
    """How much of a run to make and record."""

    steps: int | None  # None for all that the script makes
    level: str = "ops"
    window: StepRanges = ()
    inside: bool = False
    kernels: bool = False
    seconds: float | None = None  # of training, after which the run ends early
    counts_updates: bool = False  # `steps` does not apply to model calls before there is an optimizer
    digest: str = "auto"
    lines: Grain | None = None
    graft_step: GraftStep | None = None

    def up_to(self, steps: int) -> "Extent":
        return replace(self, steps=steps if self.steps is None else min(steps, self.steps))

    def __str__(self) -> str:
        limits = []
        if self.steps:
            limits.append(count(self.steps, "step"))
        if self.seconds:
            limits.append(f"{self.seconds:.0f} s of training")
        parts = [f"up to {' or '.join(limits)}" if limits else "to the end"]
        if self.window:
            parts.append(f"in full detail from step {self.window[-1][0]}")
        else:
            parts.append(_LEVELS[self.level])
        if self.inside:
            parts.append("inside compiled calls too")
        if self.kernels:
            parts.append("with the names of kernels")
        if self.lines:
            parts.append("with more of your statements" if self.lines.scale > 1 else "with your statements")
        return ", ".join(parts)


@dataclass(frozen=True)
class Made:
    capture: Path
    lengths: list[int]  # the steps of each rank, process and thread
    finished: bool  # the script came to its own end
    counts_updates: bool
    seconds: float
    watch: Watch
    versions_read: Mapping[str, Version]  # of the user's files

    @property
    def steps(self) -> int:
        return max(self.lengths)

    @property
    def has_stages(self) -> bool:
        """Whether it has further training processes or threads."""
        return bool(further_processes(rank_files(self.capture)))

    def read(self, rank: int, process: int = 1) -> Reader:
        first = rank_files(self.capture)
        processes = [first, *further_processes(first)]
        files = processes[process - 1] if process <= len(processes) else first
        return Reader(files.get(rank, self.capture))


@dataclass
class Bench:
    folder: Path
    say: Callable[[str], None]
    seconds: float
    most_runs: int
    guard: Guard | None = None  # without one, the runs' writes are kept
    runs_to_come: int = 3  # as long as one that chooses its own length
    wants_patch: bool = False  # then a fix is first tried as the edit that the patch would make
    runs: int = 0
    longest: int = 0  # in steps
    slowest: float = 0.0  # in seconds
    last_command: Sequence[str] | None = None
    last_start: float = -math.inf
    most_memory: int = 0  # bytes that the processes of one run have reserved
    varies_memory: bool = False  # every other run gets garbage in new memory, and the rest zeros
    last_noted: Extent | None = None  # the list of experiments gives an extent only where it changes
    started: float = field(default_factory=time.monotonic)
    sources: Sources = field(default_factory=Sources)
    settled: Settled = field(default_factory=lambda: Settled(makes_experiments=True))
    held: ExitStack = field(default_factory=ExitStack)  # the open captures behind findings

    @property
    def seconds_left(self) -> float:
        return self.seconds - (time.monotonic() - self.started)

    @property
    def seconds_for_a_run(self) -> float:
        return self.seconds_left / self.runs_to_come

    def run(
        self,
        command: Sequence[str],
        extent: Extent,
        remedies: Sequence[Remedy],
        why: str,
        *,
        save_op: OpToSave | None = None,
        until_it_departs_from: Made | None = None,
        on_leftovers: bool = False,
    ) -> Made:
        """Capture one run of a command. With `on_leftovers`, it starts from the files as the last one left them."""
        is_another = self.last_command not in (None, command) and not on_leftovers
        left_by_the_other = self.guard.changed_files() if self.guard and is_another else []
        self.last_command = command
        self._prepare(on_leftovers=on_leftovers)
        if pinned_sources(remedies):  # else runs might agree only because they began in the same second
            time.sleep(max(self.last_start + _APART - time.monotonic(), 0))
        self.last_start = time.monotonic()
        self.runs += 1
        self.say(f"run {self.runs}: {why} ({extent})")
        capture, log = (self.folder / f"run{self.runs}{suffix}" for suffix in (".h5", ".log"))
        earlier = until_it_departs_from.capture if until_it_departs_from else None
        watch = Watch(capture, training=extent.seconds, in_all=self.seconds_for_a_run, earlier=earlier)
        plan = self._plan(capture, extent, remedies, save_op, on_leftovers=on_leftovers)
        variables = variables_for(pinned_sources(remedies), self._filling(remedies)) | variables_of(remedies)
        if self.guard:
            self.guard.pins = self.pinned.for_native_code(pinned_sources(remedies))
        hangs_after = self._patience(extent, remedies)
        not_run: list[str] = []

        def start(environment: Mapping[str, str]) -> Ended:
            spool = Path(environment[SPOOL_VARIABLE])

            def give_up() -> bool:
                is_overdue = self.seconds_left <= 0 or watch.seconds > hangs_after
                return is_overdue or (spool.is_dir() and watch.must_be_ended(spool))

            status = run_logged(overriding(command, variables), {**environment, **variables}, log, give_up, self.guard)
            not_run.extend(file for file, copy in plan.edited if not (spool / Path(copy).name).exists())
            written = self.guard.written_files() if self.guard else None
            return Ended(command, status, [Log(str(log), 0, identity(log))], written)

        try:
            captured = capture_command(plan, start)
        except UsageError as error:  # the folder can take no more captures
            raise BoundReachedError(f"a capture could not be written ({str(error).rstrip('.')})") from error
        self._check_sources()
        if watch.seconds > hangs_after:
            raise HangError("The command did not end in time.")
        self.slowest = max(self.slowest, watch.seconds)
        made = self._made(captured, watch, log, left_by_the_other)
        if not_run:
            raise RunError(f"The command does not run {not_run[0]} in a way that lets an edited copy take its place.")
        return made

    def run_plainly(self, command: Sequence[str], why: str) -> Path:
        """Run a command with nothing of ours in its process. Returns its log."""
        self._prepare(on_leftovers=False)
        self.runs += 1
        self.say(f"run {self.runs}: {why}")
        if self.guard:
            self.guard.pins = self.pinned.for_native_code(set())
        log = self.folder / f"run{self.runs}.log"
        run_logged(command, os.environ, log, lambda: self.seconds_left <= 0, self.guard)
        self._check_time()
        return log

    def _prepare(self, *, on_leftovers: bool) -> None:
        self._check_time()
        if self.runs >= self.most_runs:
            raise BoundReachedError(f"the limit of {self.most_runs} runs was reached")
        if self.guard and not on_leftovers:
            self.guard.start_afresh()

    def can_apply(self, remedy: Remedy) -> bool:
        if isinstance(remedy.change, Rewrite | PinnedResult):
            return self.sources.can_make(remedy.change.edit)
        if remedy.change in (Garbage(), PinnedSource(Source.UNFILLED)):  # reserved memory is then really taken
            return 0 < self.most_memory < usable_memory() / 2
        return self.guard is not None or not isinstance(remedy.change, PinnedSource)

    def _filling(self, remedies: Sequence[Remedy]) -> int | None:
        if any(isinstance(remedy.change, Garbage) for remedy in remedies):
            return GARBAGE
        return (ZEROS, GARBAGE)[self.runs % 2] if self.varies_memory else None

    @cached_property
    def pinned(self) -> PinnedValues:
        return PinnedValues(self.folder, self.held)

    def _patience(self, extent: Extent, remedies: Sequence[Remedy]) -> float:
        """The seconds after which a run counts as hung. It may wait for a pinned clock, or crawl under a close look."""
        if extent.lines and extent.lines.scale > 1:
            return _SLOWEST_EXPERIMENT * self.slowest + _TIME_FOR_A_CLOSE_LOOK
        return max(_SLOWEST_EXPERIMENT * self.slowest, _LEAST_PATIENCE) if pinned_sources(remedies) else math.inf

    def _check_time(self) -> None:
        if self.seconds_left <= 0:
            raise BoundReachedError(f"the time limit of {self.seconds:g} seconds was reached")

    def _check_sources(self) -> None:
        """Stop if the user edited the code. Runs of different code prove nothing, and a patch would undo the edit."""
        for path in self.sources.changed():
            raise BoundReachedError(f"{path.name} was edited while the check ran")

    def _made(self, captured: Captured, watch: Watch, log: Path, left_by_the_other: list[str]) -> Made:
        endings, lengths, counts_updates, reserved = [], [], False, 0
        for file in captured.files:
            with Reader(file) as run:
                endings.append(run.ending)
                lengths.append(run.last_step)
                reserved += sum(memory.reserved for memory in run.noted.of(Memory))
                counts_updates |= run.counts_updates
                self.sources.learn(run.folder, _lines_of(run))
        self.longest = max(self.longest, *lengths, 0)
        self.most_memory = max(self.most_memory, reserved)
        ending = _ending_of(endings)
        if ending["status"] != "stopped" and captured.status and not watch.was_ended:
            self._check_time()
            tail = SecretScrubber().error_text(end_of_log(log))
            if left_by_the_other:
                tail += (
                    f"\nIt started without what the other command wrote ({listing(left_by_the_other)}). "
                    "If it needs that, run that command once by yourself, or add --keep-writes."
                )
            raise RunError(f"The command failed: {describe_status(captured.status)}. {log} ends with:\n{tail}")
        if not captured.files:
            raise NothingRecordedError(f"Nothing was recorded. {captured.problem}")
        if ending["status"] == "cut short" and not watch.was_ended:
            self._check_time()
            raise RunError(f"The recording in {captured.files[0]} was cut short: {ending['reason']}.")
        finished = ending["status"] == "complete"
        versions_read = self.guard.versions_read if self.guard else {}
        return Made(captured.files[0], lengths, finished, counts_updates, watch.seconds, watch, versions_read)

    def _plan(
        self, capture: Path, extent: Extent, remedies: Sequence[Remedy], save_op: OpToSave | None, *, on_leftovers: bool
    ) -> Plan:
        """What the user's process is to record, and how it is to apply the remedies."""
        seed_at, zero_at, undone_calls = [], [], []
        edits: list[Edit] = []
        snippets: list[Snippet] = []
        extremes, steady_clock, state_pins = ExtremesAt(), None, None
        grafts, most_bits = None, None
        for remedy in remedies:
            match remedy.change:
                case Paste() as paste:
                    snippets += filter(None, [paste.snippet, paste.narrowing])
                case Rewrite(edit, _, narrowing):
                    edits.append(edit)
                    snippets += filter(None, [narrowing])
                case PinnedResult(edit):
                    edits.append(edit)
                case PinnedSource(Source.CLOCK):
                    steady_clock = Clock(self.pinned.time_of_day)
                case PinnedState(step, paths, asking, with_settings):
                    folder = str(self.pinned.folder)
                    state_pins = StatePins(folder, step, on_leftovers, paths, with_settings, asking is None)
                    edits += filter(None, [asking])
                case UndoneCall():
                    undone_calls.append(remedy.change)
                case SeedAt(line):
                    seed_at.append(line)
                case ZerosAt(line):
                    zero_at.append(line)
                case ExtremesAt():
                    extremes = remedy.change
                case SteadyClock(clock):
                    steady_clock = clock
                case Grafted(folder):
                    grafts = folder
                case FewerBits(bits):
                    most_bits = bits
        return Plan(
            output=str(capture.absolute()),
            options=Options(
                level=extent.level,
                steps=extent.window,
                budget=_VALUE_BUDGET,
                inside=extent.inside,
                kernels=extent.kernels,
                digest=extent.digest,
                lines=extent.lines,
                graft_step=extent.graft_step,
            ),
            stop_after=extent.steps,
            stop_at_updates=extent.counts_updates,
            may_be_stopped=True,
            edited=self._write_copies(edits),
            snippets=tuple(snippets),
            seed_at=tuple(seed_at),
            zero_at=tuple(zero_at),
            save_op=save_op,
            low_at=extremes.low,
            high_at=extremes.high,
            state_pins=state_pins,
            undone_calls=tuple(undone_calls),
            steady_names=Source.NAMES in pinned_sources(remedies),
            steady_clock=steady_clock,
            grafts=grafts,
            most_bits=most_bits,
            pinned_results=str(self.pinned.folder) if any(isinstance(edit, PinResult) for edit in edits) else None,
        )

    def _write_copies(self, edits: list[Edit]) -> tuple[tuple[str, str], ...]:
        """Write edited copies of the source. Returns the path of each edited file, with that of its copy."""
        edited = self.sources.edited(edits) if edits else {}
        copies = []
        for number, (path, contents) in enumerate(edited.items(), 1):
            copy = self.folder.absolute() / f"run{self.runs}.edit{number}.{path.stem}.txt"
            copy.write_bytes(contents)
            copies.append((str(path), str(copy)))
        return tuple(copies)


def _lines_of(run: Reader) -> Iterator[Line]:
    yield from (frame[:2] for site in run.sites for frame in site.stack)
    if log := run.statements():
        yield from (statement.frame[:2] for batch in log.batches for statement in batch.statements.values())


def _ending_of(endings: list[dict[str, Any]]) -> dict[str, Any]:
    """How the first process ended. The command has not come to its own end if any process was stopped."""
    stopped = [ending for ending in endings if ending["status"] == "stopped"]
    return next(iter(stopped + endings), {"status": "", "reason": ""})
