"""Runs the command with no recording at all, to see whether an output that an experiment could change does vary."""

import re
from collections.abc import Sequence
from pathlib import Path

from xxhash import xxh3_64_intdigest

from bisect_repro.experiments.bench import Bench, Made
from bisect_repro.protection.guard import as_named_here

_RUNS = 3
_NUMBER = re.compile(r"\s*[-+]?\d[\d.e+-]*\s*")


def varies_unrecorded(bench: Bench, command: Sequence[str], file: str | None, agreed: Sequence[Made]) -> bool:
    """Whether that file differs among plain runs or, with no file, a line that the runs which `agreed` had alike."""
    first, last = (_lines_of(made.capture.with_suffix(".log")) for made in agreed)
    with_times = {_NUMBER.sub("", line) for line in set(first) ^ set(last)}
    results: set[object] = set()
    for _ in range(_RUNS):
        log = bench.run_plainly(command, "see whether that differs with no recording")
        if file is None:
            results.add(tuple(line for line in _lines_of(log) if _NUMBER.sub("", line) not in with_times))
        else:
            results.add(_digest_of(bench, file))
    return len(results) > 1


def _lines_of(log: Path) -> list[str]:
    return log.read_text(errors="replace").splitlines()


def _digest_of(bench: Bench, file: str) -> int | None:
    written = bench.guard.written_files() if bench.guard else {file: file}
    path = next((Path(real) for name, real in written.items() if as_named_here(name) == file), None)
    return xxh3_64_intdigest(path.read_bytes()) if path and path.is_file() else None
