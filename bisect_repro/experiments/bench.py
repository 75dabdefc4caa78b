"""Runs the user's command for an investigation: within its bounds, with logs, and saying why."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bisect_repro.diagnosis.remedy import Paste, Remedy, SeedAt, ZerosAt
from bisect_repro.diagnosis.wording import count
from bisect_repro.errors import BisectReproError, RunError, UsageError
from bisect_repro.experiments.capture import capture_command, describe_status
from bisect_repro.experiments.remedies import variables_of
from bisect_repro.launch.background import end_of_log, run_logged
from bisect_repro.options import Options, StepRanges
from bisect_repro.plan import SPOOL_VARIABLE, OpToSave, Plan
from bisect_repro.trace.ranks import further_processes, rank_files
from bisect_repro.trace.reader import Reader

_TIME_TO_EXIT = 20.0
_VALUE_BUDGET = 32 * 2**20  # an investigation keeps many captures


class BoundReachedError(BisectReproError):
    """The investigation has used its time or its runs."""


@dataclass(frozen=True)
class Scope:
    """How much of a run to make and record."""

    steps: int
    level: str = "ops"
    window: StepRanges = ()
    inside: bool = False

    def __str__(self) -> str:
        detail = (
            f"every op from step {self.window[-1][0]}"
            if self.window
            else "every op"
            if self.level == "ops"
            else "one look at each"
        )
        return f"up to {count(self.steps, 'step')}, {detail}" + (", inside compiled calls too" if self.inside else "")


@dataclass(frozen=True)
class Made:
    capture: Path
    steps: int
    finished: bool  # the script came to its own end
    seconds: float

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
    runs: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds_left(self) -> float:
        return self.seconds - (time.monotonic() - self.started)

    def run(
        self,
        command: Sequence[str],
        scope: Scope,
        remedies: Sequence[Remedy],
        why: str,
        save_op: OpToSave | None = None,
    ) -> Made:
        if self.runs >= self.most_runs:
            raise BoundReachedError(f"the limit of {self.most_runs} runs was reached")
        self.runs += 1
        self.say(f"run {self.runs}: {why} ({scope})")
        capture, log = (self.folder / f"run{self.runs}{suffix}" for suffix in (".h5", ".log"))
        variables = variables_of(remedies)
        began = time.monotonic()

        def start(environment: Mapping[str, str]) -> int:
            stopped = Path(environment[SPOOL_VARIABLE], "stopped")
            return run_logged(
                command, {**environment, **variables}, log, lambda: self.seconds_left <= 0 or _lingers(stopped)
            )

        try:
            captured = capture_command(self._plan(capture, scope, remedies, save_op), start)
        except UsageError as error:  # the folder can take no more captures
            raise BoundReachedError(f"a capture could not be written ({str(error).rstrip('.')})") from error
        ending = _ending_of(captured.files)
        if ending["status"] != "stopped" and captured.status:
            if self.seconds_left <= 0:
                raise BoundReachedError(f"the time limit of {self.seconds:g} seconds was reached")
            raise RunError(
                f"The command failed: {describe_status(captured.status)}. {log} ends with:\n{end_of_log(log)}"
            )
        if not captured.files:
            raise RunError(f"Nothing was recorded. {captured.problem}")
        if ending["status"] == "cut short":
            raise RunError(f"The recording in {capture} was cut short: {ending['reason']}.")
        return Made(captured.files[0], captured.steps, ending["status"] == "complete", time.monotonic() - began)

    def _plan(self, capture: Path, scope: Scope, remedies: Sequence[Remedy], save_op: OpToSave | None) -> Plan:
        changes = [remedy.change for remedy in remedies]
        pastes = [change for change in changes if isinstance(change, Paste)]
        return Plan(
            output=str(capture.absolute()),
            options=Options(level=scope.level, steps=scope.window, budget=_VALUE_BUDGET, inside=scope.inside),
            stop_after=scope.steps,
            snippets=tuple(snippet for paste in pastes for snippet in (paste.snippet, paste.narrowing) if snippet),
            seed_at=tuple(change.line for change in changes if isinstance(change, SeedAt)),
            zero_at=tuple(change.line for change in changes if isinstance(change, ZerosAt)),
            save_op=save_op,
        )


def _ending_of(files: Sequence[Path]) -> dict[str, Any]:
    """How the first process ended. The command has not come to its own end if any process was stopped."""
    endings = []
    for file in files:
        with Reader(file) as run:
            endings.append(run.ending)
    stopped = [ending for ending in endings if ending["status"] == "stopped"]
    return next(iter(stopped + endings), {"status": "", "reason": ""})


def _lingers(stopped: Path) -> bool:
    """A script can catch the request to exit, or hang in its clean-up."""
    try:
        return time.time() - stopped.stat().st_mtime > _TIME_TO_EXIT
    except FileNotFoundError:
        return False
