"""Shows that a run repeats before it becomes a baseline, by a further run that leaves no files."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bisect_repro.analysis.commands import diagnose_commands
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.comparison.grafts.rounding import measure_noise
from bisect_repro.comparison.limits import stand_ins_in
from bisect_repro.comparison.noise import Figures
from bisect_repro.diagnosis.remedy import with_fewer_bits
from bisect_repro.errors import BisectReproError, RunError
from bisect_repro.experiments import clocks
from bisect_repro.experiments.bench import Bench, Extent
from bisect_repro.options import Options
from bisect_repro.protection.guard import Guard
from bisect_repro.protection.store import FOLDER_PREFIX
from bisect_repro.trace.events import Kind, Phase
from bisect_repro.trace.precision import TRUSTED_BITS
from bisect_repro.trace.reader import Reader

_MOST_RUNS = 20
_WITH_A_BIT_LESS = "compute with one bit less, to see how far rounding moves each tensor"


class Control:
    """The further run. It comes first, so that it starts from the same files as the real one."""

    def __init__(self, bench: Bench, command: Sequence[str], options: Options) -> None:
        self._bench = bench
        self._command = command
        self._extent = Extent(None, options.level, options.steps, options.inside, digest=options.digest)
        self._capture = bench.run(
            command, self._extent, [], "see that it repeats, in private copies of your files"
        ).capture

    def measure_rounding(self) -> Figures | str:
        """How far rounding moves each tensor, or why that cannot be told. Call this before the real run."""
        with Reader(self._capture) as plain:
            is_compiled = any(site.kind is Kind.CALL and site.phase is Phase.FORWARD for site in plain.sites)
            if is_compiled or not plain.advice.takes_grafts:
                return "that takes PyTorch layers which are not compiled"
            extent = replace(self._extent, level="steps" if self._extent.level == "steps" else "layers")
            most_bits = min(TRUSTED_BITS[kind] for kind in ("float64", *stand_ins_in(plain)))
            try:
                coarse = self._bench.run(self._command, extent, [with_fewer_bits(most_bits)], _WITH_A_BIT_LESS)
            except RunError:
                return "the command failed with one bit less"
            with Reader(coarse.capture) as rounded:
                return measure_noise(plain, rounded)

    @property
    def varying(self) -> set[str]:
        """The spots in the output that were shown to hold times."""
        return self._bench.settled.times

    def compare(self, capture: Path) -> Outcome:
        settled = self._bench.settled
        outcome = diagnose_commands(self._capture, capture, offset=0, settled=settled)
        while clocks.open_doubts(outcome, settled):
            clocks.settle(self._bench, [self._command], self._extent, [], (self._capture, capture), outcome)
            outcome = diagnose_commands(self._capture, capture, offset=0, settled=settled)
        return outcome


@contextlib.contextmanager
def control_run(command: Sequence[str], options: Options, say: Callable[[str], None]) -> Iterator[Control | str]:
    """Gives the control, or why there can be none: the system has no private view, or the command fails in one."""
    with tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX) as folder, contextlib.ExitStack() as held:
        control: Control | str
        try:
            guard = held.enter_context(Guard(Path(folder), say))
            control = Control(Bench(Path(folder), say, math.inf, _MOST_RUNS, guard), command, options)
        except BisectReproError as error:
            control = str(error).partition("\n")[0].partition(". ")[0]
        yield control
