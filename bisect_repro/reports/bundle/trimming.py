"""Writes the two captures of a bundle, and confirms that comparing them gives the finding again."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bisect_repro.analysis.lining_up import line_up
from bisect_repro.analysis.outcome import Outcome, diagnose
from bisect_repro.comparison.scan import Scanner
from bisect_repro.comparison.tolerance import Tolerance
from bisect_repro.errors import NotComparableError
from bisect_repro.reports.bundle.excerpts import Excerpt, propose
from bisect_repro.reports.bundle.masking import Masked, Values
from bisect_repro.reports.privacy import Scrubber
from bisect_repro.trace.notes import (
    AttributesChanged,
    BlindSpot,
    End,
    Fetch,
    FileRead,
    MadeNotFinite,
    OutputNote,
    Overwritten,
    RunNote,
    Snapshot,
    StatementsNote,
)
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.trim import write_trimmed

NAMES = {"A": "a.h5", "B": "b.h5"}


class Trimmed(NamedTuple):
    files: list[Path]
    whole_steps: list[int]
    options: list[str]  # for `compare`
    shortfall: str  # how a comparison of the files differs from that of the full captures, if it does


def trim_captures(
    paths: Sequence[Path], outcome: Outcome, folder: Path, scrubber: Scrubber, include_values: bool
) -> Trimmed:
    """Write the smallest excerpts that give the same findings or, if none does, those that come closest."""
    tolerance = _tolerance_of(outcome)
    absolute = bool(tolerance and tolerance.atol)
    with Reader(paths[0]) as a, Reader(paths[1]) as b:
        runs, inheritance = line_up(a, b, outcome.compared.get("step_offset", 0), tolerance)
        offset_found_unasked = inheritance.offset if inheritance else 0
        offset = None if runs.offset == offset_found_unasked else runs.offset
        compare = partial(diagnose, offset=offset, tolerance=tolerance)
        # The findings of `check` may come from other captures than these two.
        full = compare(a, b)
        wanted = _identity(full, scrubber)
        blamed = {finding.subject for finding in full.findings}
        attempts: list[tuple[int, Trimmed]] = []
        for excerpt in propose(runs, Scanner(runs).run(), inheritance, full):
            kept = Values(runs, excerpt) if include_values else Masked(runs, excerpt, absolute)
            place = folder / str(len(attempts))
            place.mkdir()
            files = [
                _write(runs.side(side), side, excerpt, kept, place / NAMES[side], scrubber, blamed) for side in "AB"
            ]
            matching = _matching_parts(wanted, _identity_of_files(files, compare, scrubber))
            shortfall = "" if matching == len(wanted) else _SHORTFALLS[matching]
            attempts.append((matching, Trimmed(files, excerpt.whole_steps, _options(offset, tolerance), shortfall)))
            if not shortfall:
                break
    return max(attempts, key=lambda attempt: attempt[0])[1]


def _tolerance_of(outcome: Outcome) -> Tolerance | None:
    if not outcome.tolerance:
        return None
    return Tolerance(outcome.tolerance["rtol"], outcome.tolerance["atol"], outcome.tolerance["names"])


def _identity_of_files(
    files: list[Path], compare: Callable[[Reader, Reader], Outcome], scrubber: Scrubber
) -> list[Any]:
    try:
        with Reader(files[0]) as a, Reader(files[1]) as b:
            return _identity(compare(a, b), scrubber)
    except NotComparableError:
        return []


# One for each part of an outcome's identity, from coarse to fine.
_SHORTFALLS = (
    "does not give the same verdict",
    "gives the same verdict, and another finding",
    "gives the same first finding, with less detail",
)


def _identity(outcome: Outcome, scrubber: Scrubber) -> list[Any]:
    findings = [scrubber.json(finding.to_dict()) for finding in outcome.findings]
    where = ("cause", "step", "op", "stack", "origin")
    return [
        outcome.verdict,
        [[finding[name] for name in where] for finding in findings[:1]],
        [[finding[name] for name in (*where, "confidence", "summary")] for finding in findings],
    ]


def _matching_parts(wanted: list[Any], got: list[Any]) -> int:
    return next((number for number, part in enumerate(wanted) if got[number : number + 1] != [part]), len(wanted))


def _options(offset: int | None, tolerance: Tolerance | None) -> list[str]:
    """The options with which `compare` makes the same comparison."""
    options = ["--tolerant"] if tolerance else []
    if offset is not None:
        options.append(f"--step-offset={offset}")
    if tolerance is None:
        return options
    if tolerance.rtol is not None:
        options.append(f"--rtol={tolerance.rtol}")
    if tolerance.atol is not None:
        options.append(f"--atol={tolerance.atol}")
    for own, other in (tolerance.names or {}).items():
        options.append(f"--map={own}={other}")
    return options


def _is_about_the_data(name: str, note: Any, blamed: set[str]) -> bool:
    """Output, variables, the indices of samples and the names of files stay out, but for a file that is the cause."""
    if name == FileRead.stored_name:
        return note["path"] not in blamed
    return name in (
        kind.stored_name
        for kind in (AttributesChanged, Fetch, MadeNotFinite, OutputNote, Overwritten, Snapshot, StatementsNote)
    )


def _write(
    run: Reader, side: str, excerpt: Excerpt, kept: Values, path: Path, scrubber: Scrubber, blamed: set[str]
) -> Path:
    notes = [
        (name, scrubber.note(name, note))
        for name, note in run.all_notes()
        if not _is_about_the_data(name, note, blamed)
    ]
    notes += [
        RunNote(trimmed=True, masked=kept.label or run.mask).stored(),
        End(step=run.last_step).stored(),
        BlindSpot("The captures were trimmed for a bundle, and hold only the events that show the result.").stored(),
    ]
    write_trimmed(
        path,
        (kept.event(side, run.event(index)) for index in sorted(excerpt.events[side])),
        step_digests={step: kept.digest(span.digest) for step, span in run.steps.items()},
        stored=kept.stored(side),
        notes=notes,
        rewrite=scrubber.site,
    )
    return path
