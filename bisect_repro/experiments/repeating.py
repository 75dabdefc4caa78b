"""Shows that a run repeats before it becomes a baseline, by a further run that leaves no files."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bisect_repro.analysis.commands import diagnose_commands
from bisect_repro.analysis.outcome import Outcome
from bisect_repro.errors import BisectReproError
from bisect_repro.experiments import clocks
from bisect_repro.experiments.bench import Bench, Extent
from bisect_repro.options import Options
from bisect_repro.protection.guard import Guard
from bisect_repro.protection.store import FOLDER_PREFIX

_MOST_RUNS = 20


class Control:
    """The further run. It comes first, so that it starts from the same files as the real one."""

    def __init__(self, bench: Bench, command: Sequence[str], options: Options) -> None:
        self._bench = bench
        self._command = command
        self._extent = Extent(None, options.level, options.steps, options.inside, digest=options.digest)
        self._capture = bench.run(
            command, self._extent, [], "see that it repeats, in private copies of your files"
        ).capture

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
